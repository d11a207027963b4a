"""What a request demands of its reply: the tools it may or must call, and the JSON it must be."""

import json
import re
from functools import cached_property, lru_cache
from itertools import takewhile

from minicpm_runtime.core.conversation import JsonObject, OutputFormat, Request, Tool, ToolCall
from minicpm_runtime.core.errors import InvalidOutputError, InvalidRequestError
from minicpm_runtime.core.validation import is_malformed, violation
from minicpm_runtime.worker.chat.call_format import CallFormat
from minicpm_runtime.worker.chat.constraint import Constraint, Grammars
from minicpm_runtime.worker.chat.json_prefix import Breach, breach
from minicpm_runtime.worker.chat.lark import fault_in, json_rule
from minicpm_runtime.worker.chat.schemas import enforceable, scan_json
from minicpm_runtime.worker.chat.toolbox import FREEFORM_PARAMETER, Toolbox, parameters_of

# Keywords that a call format's grammar may not enforce in full: on a string, and across a tool's parameters.
_HARD_ON_STRINGS = re.compile(r'"m..Length": \d{3}|"pattern":')
_ACROSS_PARAMETERS = {"anyOf", "oneOf", "allOf", "$ref", "minProperties", "maxProperties", "patternProperties"}


class ReplyRules:
    def __init__(self, request: Request, format: CallFormat, grammars: Grammars, check_calls: bool) -> None:
        self.toolbox = Toolbox(request)
        self.format = format
        self._grammars = grammars
        self._check_calls = check_calls
        self._output = None if self.toolbox.call_required else request.output_format
        self.binds_whole_answer = self.toolbox.call_required or self._output is not None
        self._eager = {name for name, tool in self.toolbox.callable.items() if tool.eager and not tool.freeform}
        self.streams_calls = request.stream and bool(self._eager)
        self.skips_forced = request.top_logprobs is None  # a token that is not sampled has no log-probability
        if request.ignore_eos and self.binds_whole_answer:
            raise InvalidRequestError("ignore_eos cannot go with a required call or an output format.", "ignore_eos")
        for index, (name, tool) in enumerate(self.toolbox.tools.items()):
            if tool.strict and (dropped := enforceable(_object_schema(tool)).dropped):
                message = f"The strict tool {name!r} has a schema that cannot be enforced: {'; '.join(dropped)}."
                raise InvalidRequestError(message, f"tools[{index}].parameters")
        if self._output is not None:
            _check_output_format(self._output)

    def start(self) -> Constraint:
        """The constraint on the whole answer, or else on what follows the opener of its first call."""
        return self._grammars.start(self._grammar)

    def prepare(self) -> None:
        """Compiles what `start` needs, which can take long. Safe from any thread."""
        self._grammars.prepare(self._grammar)

    @cached_property
    def _grammar(self) -> str:
        starts, rules = [], []
        if self._output is not None:
            starts.append(json_rule(enforceable(_output_schema(self._output)).schema))
        if self.toolbox.callable:
            starts.append("calls")
            rules.append(_calls_grammar(self.format, json.dumps(self._schemas), self.toolbox.several_calls))
        if any(tag in json.dumps([self._schemas, self._output and self._output.schema]) for tag in self.format.tags):
            rules.append('%llguidance {"no_forcing": true}')  # forced text from a schema must not become a tag
        return "\n".join([f"start: {' | '.join(starts)}", *rules])

    @cached_property
    def needs_watching(self) -> bool:
        """Whether the grammar leaves some rule to `output_breach` or `call_breach`."""
        return bool(self._watched_output or self._watched_tools)

    def output_breach(self, text: str, number_ended: bool) -> Breach | None:
        return breach(self._watched_output, text, number_ended) if self._watched_output else None

    def call_breach(self, text: str, number_ended: bool) -> Breach | None:
        for call in self.format.parse(text, self._schemas)[-1:]:
            if schema := self._watched_tools.get(call.name):
                return breach(schema, call.arguments, number_ended or not call.ends_in_value)
        return None

    def begun_calls(self, text: str) -> list[ToolCall]:
        """Those that the caller takes before they are complete."""
        calls = takewhile(lambda call: call.name in self._eager, self.format.parse(text, self._schemas))
        return list(map(self.toolbox.to_tool_call, calls))

    def read_calls(self, text: str) -> list[ToolCall]:
        calls = self.format.parse(text, self._schemas)
        for call in calls if self._check_calls else ():
            if broken := self._broken_rule(self.toolbox.tools[call.name], scan_json(call.arguments)[0]):
                raise InvalidOutputError(f"The model's call to {call.name!r} breaks {broken}. Try again.")
        return [self.toolbox.to_tool_call(call) for call in calls]

    def check_output(self, text: str) -> None:
        if self._watched_output and (broken := violation(self._watched_output, scan_json(text)[0])):
            raise InvalidOutputError(f"The model's JSON breaks {broken}. Try again.")

    def _broken_rule(self, tool: Tool, arguments: JsonObject) -> str | None:
        match tool.grammar:
            case {"syntax": "lark", "definition": str(grammar)} if tool.freeform and not fault_in(grammar):
                constraint = self._grammars.start(grammar)
                if not (constraint.accept_text(arguments[FREEFORM_PARAMETER]) and constraint.may_end):
                    return "the tool's grammar"
        return violation(parameters_of(tool), arguments)

    @cached_property
    def _schemas(self) -> dict[str, JsonObject]:
        return {name: enforceable(_object_schema(tool)).schema for name, tool in self.toolbox.callable.items()}

    @cached_property
    def _watched_output(self) -> JsonObject | None:
        schema = self._output and _output_schema(self._output)
        return schema if schema and enforceable(schema).dropped else None

    @cached_property
    def _watched_tools(self) -> dict[str, JsonObject]:
        schemas = {name: _object_schema(tool) for name, tool in self.toolbox.callable.items()}
        return {name: schema for name, schema in schemas.items() if _outruns_grammar(schema)}


def _outruns_grammar(schema: JsonObject) -> bool:
    kept = enforceable(schema)
    return bool(kept.dropped or _ACROSS_PARAMETERS & schema.keys() or _HARD_ON_STRINGS.search(json.dumps(kept.schema)))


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
def _calls_grammar(format: CallFormat, schemas: str, several: bool) -> str:
    return format.grammar(json.loads(schemas), several)
