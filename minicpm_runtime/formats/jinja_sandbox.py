"""Extends Jinja's sandbox with limits on time and text size, since by itself it only hides Python's internals."""

import json
import threading
import time
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, ValuesView
from datetime import datetime
from functools import wraps
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

MAX_SOURCE_CHARACTERS = 100_000
_ITEM_COST = 16  # characters charged for each item of a collection and each pass of a loop
_MAX_INDENT = 16
_TOO_MUCH = "it loops too long or builds too much text"

_FILTERS = {
    *("abs", "capitalize", "count", "d", "default", "dictsort", "first", "float", "indent", "int", "items", "join"),
    *("last", "length", "list", "lower", "map", "max", "min", "reject", "rejectattr", "replace", "reverse", "safe"),
    *("select", "selectattr", "sort", "string", "title", "trim", "unique", "upper"),
}
_STRING_METHODS = {
    *("capitalize", "count", "endswith", "find", "index", "join", "lower", "lstrip", "partition", "removeprefix"),
    *("removesuffix", "replace", "rfind", "rpartition", "rsplit", "rstrip", "split", "splitlines", "startswith"),
    *("strip", "title", "upper"),
}
_COLLECTIONS = (list, tuple, KeysView, ValuesView, ItemsView)
_NEVER_GROWING = {"count", "length"}
_DICT_METHODS = {"get", "items", "keys", "values"}
_DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_ATTRIBUTES = {str: _STRING_METHODS, dict: _DICT_METHODS, LoopContext: {"first", "last", "index0"}}


class RenderBudget(NamedTuple):
    characters: int  # built in all, intermediate values included
    cpu_seconds: float


class TemplateRefusalError(TemplateError):
    """The template called raise_exception, because it does not accept this conversation."""


class SandboxedTemplate:
    """A compiled template that raises SecurityError for what is forbidden or too costly.

    `rewrite` is applied to each string in the source.
    """

    def __init__(self, source: str, rewrite: Callable[[str], str]) -> None:
        if len(source) > MAX_SOURCE_CHARACTERS:
            raise SecurityError(f"it is longer than {MAX_SOURCE_CHARACTERS} characters")
        self._environment = _MeteredEnvironment()
        tree = _Instrumenter(rewrite).visit(self._environment.parse(source))
        self._template = self._environment.from_string(tree.set_environment(self._environment))
        self._lock = threading.Lock()

    def render(self, variables: dict[str, Any], budget: RenderBudget) -> str:
        with self._lock:
            self._environment.reset_budget(budget)
            return self._template.render(variables)


class _Instrumenter(NodeTransformer):
    """Refuses what cannot be metered, and sends each value that can grow through the meter."""

    def __init__(self, rewrite: Callable[[str], str]) -> None:
        self._rewrite = rewrite

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        match node:
            case nodes.Extends() | nodes.Include() | nodes.Import() | nodes.FromImport() | nodes.Block():
                raise SecurityError("it refers to other templates")
            case nodes.Getattr(attr=name) if name.startswith("__"):
                raise SecurityError(f"it reads the attribute {name}")
            case nodes.Name(name="varargs" | "kwargs") | nodes.For(recursive=True) | nodes.Pow():
                raise SecurityError("it uses variadic macros, recursive loops or powers")
            case nodes.Const(value=str(text)):
                node.value = self._rewrite(text)
            case nodes.TemplateData():
                return nodes.Const(self._rewrite(node.data), lineno=node.lineno)
            case nodes.For():
                node.iter = _wrap_in_filter("_charge_items", node.iter)
            case nodes.Output() | nodes.Concat():
                node.nodes = [_wrap_in_filter("_charge_value", child) for child in node.nodes]
            case nodes.Add() | nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _wrap_in_filter("_charge_value", node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _wrap_in_filter("_charge_copy", node)
        return node


def _wrap_in_filter(name: str, node: nodes.Node) -> nodes.Filter:
    if isinstance(node, nodes.Filter) and node.name == name:
        return node
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Namespace(Namespace):
    def __repr__(self) -> str:  # namespaces that hold each other would print exponentially
        return "namespace"


class _MeteredEnvironment(ImmutableSandboxedEnvironment):
    """A sandbox that charges every operation which can grow text against a RenderBudget."""

    intercepted_binops = frozenset("*%")

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=["jinja2.ext.loopcontrols"])
        filters = {name: self.filters[name] for name in _FILTERS} | {"tojson": _to_json, "safe": str}
        self.filters = {name: self._metered(name, function) for name, function in filters.items()}
        self.filters |= dict.fromkeys(_NEVER_GROWING, len)
        # Taking the context keeps Jinja from running these at compile time, where they would count only once.
        self.filters["_charge_value"] = self._charge_value
        self.filters["_charge_copy"] = pass_context(lambda _, value: self._charge_copy(value))
        self.filters["_charge_items"] = pass_context(lambda _, values: self._charge_items(values))
        del self.tests["divisibleby"], self.tests["odd"], self.tests["even"]  # their % formats a string
        self.globals = {
            "range": self.globals["range"],
            "namespace": _Namespace,
            "raise_exception": _raise_exception,
            "strftime_now": lambda form: datetime.now().strftime(form[:40]),
        }
        self.reset_budget(RenderBudget(MAX_SOURCE_CHARACTERS, cpu_seconds=1.0))  # for compiling

    def reset_budget(self, budget: RenderBudget) -> None:
        self._characters = budget.characters
        self._deadline = time.thread_time() + budget.cpu_seconds
        self._earliest_deadline = time.monotonic() + budget.cpu_seconds  # this clock is far cheaper to read

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Messages, strings and loop counters make up most look-ups, and the general path is far slower.
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is _Namespace and not attribute.startswith("_") and hasattr(obj, attribute):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, str | int | float):
            return attr in _STRING_METHODS
        if isinstance(obj, dict):
            return attr in _DICT_METHODS
        return super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> None:
        """Leaves str.format to is_safe_attribute, which refuses it."""

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it reads the attribute {attribute}")

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int | float) and isinstance(right, int | float):
            if max(abs(left), abs(right)) > 1 << 64:
                raise SecurityError("it computes huge numbers")
        elif operator == "%":
            raise SecurityError("it formats strings with %")
        else:
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            self._charge(max(count, 0) * self._printed_size(repeated))
        return self.binop_table[operator](left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._check_clock()
        receiver = getattr(function, "__self__", None)
        if type(receiver) is dict:
            return self._charge_copy(function(*args))
        if not isinstance(receiver, str):
            return self._charge_copy(super().call(context, function, *args, **kwargs))
        if function.__name__ == "join":
            args = (list(args[0]),)
            self._charge_growth(args[0], receiver)
        elif function.__name__ == "replace":
            self._charge(receiver.count(args[0]) * len(args[1]))
        elif function.__name__.endswith("strip"):
            self._charge(len(receiver) * sum(map(len, filter(None, args))))
        return self._charge_value(None, function(*args))

    def _metered(self, name: str, function: Any) -> Callable[..., Any]:
        first = int(hasattr(function, "jinja_pass_arg"))  # such a filter's value comes after its context

        @wraps(function)
        def metered(*args: Any, **kwargs: Any) -> Any:
            if name in ("join", "replace", "indent", "trim"):
                value, *options = args[first:]
                value = list(value) if name == "join" else str(value)
                self._charge_growth(value, *options, *kwargs.values())
                args = (*args[:first], value, *options)
            result = function(*args, **kwargs)
            return self._charge_value(
                None, list(self._charge_items(result)) if isinstance(result, Iterator) else result
            )

        return metered

    def _charge_growth(self, value: str | list[Any], *options: Any) -> None:
        """Pays beforehand for an operation that may apply one of its options at each place in the value."""
        widths = [option if isinstance(option, int) else len(str(option)) for option in options]
        self._charge(self._printed_size(value) + (len(value) + 1) * max([0, *widths]))

    def _charge_items(self, values: Iterable[Any]) -> Iterator[Any]:
        for value in values:
            self._check_clock()
            self._charge(_ITEM_COST)
            yield value

    @pass_context
    def _charge_value(self, context: Context | None, value: Any) -> Any:
        self._characters -= len(value) if type(value) is str else self._printed_size(value)
        if self._characters < 0:
            raise SecurityError(_TOO_MUCH)
        return value

    def _charge_copy(self, value: Any) -> Any:
        if isinstance(value, str | list | tuple):
            self._charge(len(value))
        return value

    def _printed_size(self, value: Any) -> int:
        """Estimates a value's printed length. A string that a list holds many times counts each time."""
        if isinstance(value, str):
            return len(value)
        if isinstance(value, dict):
            value = [*value, *value.values()]
        if type(value) in (int, bool) or not isinstance(value, _COLLECTIONS):
            return _ITEM_COST
        self._charge(_ITEM_COST * len(value))
        return _ITEM_COST + sum(map(self._printed_size, value))

    def _charge(self, characters: int) -> None:
        self._characters -= characters
        if self._characters < 0:
            raise SecurityError(_TOO_MUCH)

    def _check_clock(self) -> None:
        if time.monotonic() > self._earliest_deadline and time.thread_time() > self._deadline:
            raise SecurityError("it runs too long")


def _raise_exception(message: str) -> NoReturn:
    raise TemplateRefusalError(str(message)[:500])


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Implements `tojson` as transformers does. Jinja's own filter escapes HTML and sorts keys."""
    if (indent or 0) > _MAX_INDENT or len("".join(separators or ())) > _MAX_INDENT:
        raise SecurityError(_TOO_MUCH)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
