"""What a request requires of its reply: the tools that it may or must call, and the JSON Schema that it must fit."""

import json
import re
from functools import cached_property, lru_cache
from itertools import takewhile

from minicpm_runtime.core.conversation import JsonObject, OutputFormat, Request, Tool, ToolCall
from minicpm_runtime.core.errors import InvalidOutputError, InvalidRequestError
from minicpm_runtime.core.validation import is_malformed, violation
from minicpm_runtime.worker.chat.grammar import GrammarCompiler, GrammarMatcher
from minicpm_runtime.worker.chat.lark import grammar_error, json_rule
from minicpm_runtime.worker.chat.partial_json import PrefixViolation, prefix_violation
from minicpm_runtime.worker.chat.schemas import enforceable, scan_json
from minicpm_runtime.worker.chat.tools import FREEFORM_PARAMETER, ToolCallFormat, ToolSet, parameters_of

# Keywords that a call format's grammar may not enforce in full: on a string, and across a tool's parameters.
_COSTLY_STRING_KEYWORDS = re.compile(r'"m..Length": \d{3}|"pattern":')
_CROSS_PARAMETER_KEYWORDS = {"anyOf", "oneOf", "allOf", "$ref", "minProperties", "maxProperties", "patternProperties"}


class OutputConstraints:
    """Builds a request's grammar, and validates the output against the keywords that no grammar can enforce."""

    def __init__(self, request: Request, format: ToolCallFormat, grammars: GrammarCompiler, check_calls: bool) -> None:
        self.tool_set = ToolSet(request)
        self.format = format
        self._grammars = grammars
        self._check_calls = check_calls
        self._output = None if self.tool_set.call_required else request.output_format
        self.constrains_whole_answer = self.tool_set.call_required or self._output is not None
        self._eager = {name for name, tool in self.tool_set.callable.items() if tool.eager and not tool.freeform}
        self.streams_calls = request.stream and bool(self._eager)
        self.jump_forward = request.top_logprobs is None  # a token that is not sampled has no log-probability
        if request.ignore_eos and self.constrains_whole_answer:
            raise InvalidRequestError("ignore_eos cannot go with a required call or an output format.", "ignore_eos")
        for index, (name, tool) in enumerate(self.tool_set.tools.items()):
            if tool.strict and (dropped := enforceable(_object_schema(tool)).dropped):
                message = f"The strict tool {name!r} has a schema that cannot be enforced: {'; '.join(dropped)}."
                raise InvalidRequestError(message, f"tools[{index}].parameters")
        if self._output is not None:
            _check_output_format(self._output)

    def new_matcher(self) -> GrammarMatcher:
        """Returns a matcher for the whole answer, or else for the text from the first tool call on."""
        return self._grammars.new_matcher(self._grammar)

    def compile(self) -> None:
        """Compiles the grammar ahead of `new_matcher`, which can take long. Safe from any thread."""
        self._grammars.compile(self._grammar)

    @cached_property
    def _grammar(self) -> str:
        starts, rules = [], []
        if self._output is not None:
            starts.append(json_rule(enforceable(_output_schema(self._output)).schema))
        if self.tool_set.callable:
            starts.append("calls")
            rules.append(_calls_grammar(self.format, json.dumps(self._schemas), self.tool_set.parallel_calls))
        if any(tag in json.dumps([self._schemas, self._output and self._output.schema]) for tag in self.format.tags):
            rules.append('%llguidance {"no_forcing": true}')  # forced text from a schema must not become a tag
        return "\n".join([f"start: {' | '.join(starts)}", *rules])

    @cached_property
    def validates_incrementally(self) -> bool:
        """Whether each token must also pass `output_violation` or `call_violation`."""
        return bool(self._validated_output or self._validated_tools)

    def output_violation(self, text: str, number_ended: bool) -> PrefixViolation | None:
        return prefix_violation(self._validated_output, text, number_ended) if self._validated_output else None

    def call_violation(self, text: str, number_ended: bool) -> PrefixViolation | None:
        for call in self.format.parse(text, self._schemas)[-1:]:
            if schema := self._validated_tools.get(call.name):
                return prefix_violation(schema, call.arguments, number_ended or not call.ends_in_value)
        return None

    def partial_calls(self, text: str) -> list[ToolCall]:
        """Parses the unfinished calls whose tools stream their arguments eagerly."""
        calls = takewhile(lambda call: call.name in self._eager, self.format.parse(text, self._schemas))
        return list(map(self.tool_set.to_tool_call, calls))

    def complete_calls(self, text: str) -> list[ToolCall]:
        """Parses finished calls. Raises InvalidOutputError if one breaks its tool's schema."""
        calls = self.format.parse(text, self._schemas)
        for call in calls if self._check_calls else ():
            if broken := self._broken_rule(self.tool_set.tools[call.name], scan_json(call.arguments)[0]):
                raise InvalidOutputError(f"The model's call to {call.name!r} breaks {broken}. Try again.")
        return [self.tool_set.to_tool_call(call) for call in calls]

    def check_output(self, text: str) -> None:
        if self._validated_output and (broken := violation(self._validated_output, scan_json(text)[0])):
            raise InvalidOutputError(f"The model's JSON breaks {broken}. Try again.")

    def _broken_rule(self, tool: Tool, arguments: JsonObject) -> str | None:
        match tool.grammar:
            case {"syntax": "lark", "definition": str(grammar)} if tool.freeform and not grammar_error(grammar):
                matcher = self._grammars.new_matcher(grammar)
                if not (matcher.accept_text(arguments[FREEFORM_PARAMETER]) and matcher.is_accepting):
                    return "the tool's grammar"
        return violation(parameters_of(tool), arguments)

    @cached_property
    def _schemas(self) -> dict[str, JsonObject]:
        return {name: enforceable(_object_schema(tool)).schema for name, tool in self.tool_set.callable.items()}

    @cached_property
    def _validated_output(self) -> JsonObject | None:
        schema = self._output and _output_schema(self._output)
        return schema if schema and enforceable(schema).dropped else None

    @cached_property
    def _validated_tools(self) -> dict[str, JsonObject]:
        schemas = {name: _object_schema(tool) for name, tool in self.tool_set.callable.items()}
        return {name: schema for name, schema in schemas.items() if _exceeds_grammar(schema)}


def _exceeds_grammar(schema: JsonObject) -> bool:
    """Says whether a tool's schema has keywords that the call grammar does not enforce in full."""
    kept = enforceable(schema)
    return bool(
        kept.dropped
        or _CROSS_PARAMETER_KEYWORDS & schema.keys()
        or _COSTLY_STRING_KEYWORDS.search(json.dumps(kept.schema))
    )


def _object_schema(tool: Tool) -> JsonObject:
    return parameters_of(tool) | {"type": "object"}


def _output_schema(output: OutputFormat) -> JsonObject:
    return {"type": "object"} if output.schema is None else output.schema


def _check_output_format(output: OutputFormat) -> None:
    schema = _output_schema(output)
    found = enforceable(schema)
    if found.dropped and (output.strict or not found.schema or is_malformed(schema)):
        message = f"The output schema cannot be enforced: {'; '.join(found.dropped)}."
        raise InvalidRequestError(message, "response_format")


@lru_cache(maxsize=16)
def _calls_grammar(format: ToolCallFormat, schemas: str, parallel: bool) -> str:
    return format.grammar(json.loads(schemas), parallel)
