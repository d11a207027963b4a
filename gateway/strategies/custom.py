"""`llm_classifier` in custom mode: the operator's own prompt and schema pick a group of targets."""

import json
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import msgspec

from minicpm_runtime.core.conversation import Message, Request, Text
from minicpm_runtime.gateway.settings import Mistakes, Name, Table, TargetName
from minicpm_runtime.gateway.strategies.affinity import Affinity, ClassifierSettings
from minicpm_runtime.gateway.strategies.base import Decision, Route, RoutingInput, Strategy, with_fallbacks
from minicpm_runtime.gateway.strategies.effects import Effects
from minicpm_runtime.gateway.strategies.history import text_of, user_messages
from minicpm_runtime.gateway.strategies.judge import Judge, JudgeFailure, task_view


class Selector(Table):
    """The `policy` table, whose JSON Pointer finds the group's name in a verdict."""

    type: Literal["target_selector"]
    selector: str

    def mistakes(self) -> Mistakes:
        if not self.selector.startswith("/") or "~" in self.selector.replace("~0", "").replace("~1", ""):
            yield "selector", 'must be a JSON Pointer to a field of the verdict, such as "/group"'

    def select(self, verdict: Any) -> Any:
        try:
            for token in self.selector.split("/")[1:]:
                key = token.replace("~1", "/").replace("~0", "~")
                verdict = verdict[int(key) if isinstance(verdict, list) and key.isdecimal() else key]
        except (LookupError, TypeError):
            return None
        return verdict


class CustomRoute(ClassifierSettings, Route):
    algorithm: ClassVar[str] = "llm_task_classifier"

    models: dict[str, list[TargetName]]
    default_target: Name
    response_schema: str
    policy: Selector

    def mistakes(self) -> Mistakes:
        yield from super().mistakes()
        if self.prompt is None:
            yield "prompt", "is required in custom mode; say how the judge should choose"
        if self.response_format_type != "json_schema":
            yield "response_format_type", "custom mode always sends its schema; remove this key"
        for group in ("any", "judge"):
            if not self.models.get(group):
                yield f"models.{group}", "is required; list at least one target"
        for group, members in self._groups.items():
            if not group.isprintable():
                yield "models", "a group's name holds a control character; rename it"
            if self.models.get("any") and (outside := [name for name in members if name not in self.models["any"]]):
                yield f"models.{group}", f"add {', '.join(outside)} to models.any too"
        if self.default_target not in self._groups:
            yield "default_target", f"must name a group with targets, one of: {', '.join(self._groups)}"
        try:
            _validator(self.response_schema)
        except ValueError as error:
            yield "response_schema", str(error)

    @property
    def answer_targets(self) -> Sequence[str]:
        return self.models.get("any", ())

    @property
    def judge_targets(self) -> Sequence[str]:
        return self.models.get("judge", ())

    @property
    def serialises_sessions(self) -> bool:
        return self.sticky

    def strategy(self) -> Strategy:
        affinity, groups, fits = Affinity[str](self), self._groups, _validator(self.response_schema)
        judge = Judge(self, self.judge_targets, "", json.loads(self.response_schema))

        def read(text: str) -> str:
            verdict = msgspec.json.decode(text)
            group = self.policy.select(verdict)
            if not (fits(verdict) and isinstance(group, str) and group in groups):
                raise ValueError("the verdict names no group")
            return group

        def classify(inputs: RoutingInput) -> Effects[tuple[str, str]]:
            group = yield from judge.ask(inputs, self._view(inputs.request), read)
            if isinstance(group, JudgeFailure):
                return self.default_target, f"default group {self.default_target}: {group.value}"
            return group, f"the judge chose {group}"

        def decide(inputs: RoutingInput) -> Effects[Decision]:
            group, why = yield from affinity.choose(inputs, lambda _: classify(inputs))
            return Decision(with_fallbacks(groups[group], self.answer_targets), why, inputs.request)

        return decide

    @property
    def _groups(self) -> dict[str, list[TargetName]]:
        return {group: members for group, members in self.models.items() if members and group != "judge"}

    def _view(self, request: Request) -> list[Message]:
        return task_view(request, self.recent_turn_window)


class SubagentClassifier(CustomRoute):
    def mistakes(self) -> Mistakes:
        yield from super().mistakes()
        if self.classify_trigger == "user_turn":
            yield "classify_trigger", 'a sub-agent has no user turns; use "new_session" or "every_request"'
        if self.message_hash_fallback:
            yield "message_hash_fallback", "sub-agents are told apart by their headers; remove this key"

    def _view(self, request: Request) -> list[Message]:
        return [Message("user", [Text(text_of(message))]) for message in user_messages(request)[-1:]]


def _validator(schema_text: str) -> Callable[[Any], bool]:
    """Returns a test of whether a verdict fits the schema. Raises ValueError if the schema is unusable."""
    import jsonschema  # slow to load, and only custom mode needs it
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        schema = json.loads(schema_text)
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError("must hold a JSON Schema object")
    if "json_schema" in schema or ("schema" in schema and "properties" not in schema):
        raise ValueError("holds a provider's wrapper; give the inner schema alone")
    kind = jsonschema.validators.validator_for(schema)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"is not a valid JSON Schema at {error.json_path}: {error.message}") from None
    validator = kind(schema, registry=Registry())  # an empty registry, so that no $ref is ever fetched

    def fits(verdict: Any) -> bool:
        try:
            return bool(validator.is_valid(verdict))
        except Unresolvable:
            return False

    return fits
