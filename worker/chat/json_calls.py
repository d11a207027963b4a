"""The tool call format for chat templates with no tool support: JSON between tags, taught in the system prompt."""

import json
import re
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import ClassVar

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.worker.chat.lark import json_rule, literal
from minicpm_runtime.worker.chat.schemas import arguments_schema, scan_json
from minicpm_runtime.worker.chat.tools import ParsedCall

# The wording suits SmolLM2, which was trained to put its calls in a list. That model copies any tag around a result,
# calls a tool for every question unless given another opening, and repeats its call unless asked for an answer.
_INSTRUCTIONS = """You can call these functions:
<tools>{tools}</tools>

To call one, reply with only this:
<tool_call>[{"name": "function_name", "arguments": {"argument_name": "value"}}]</tool_call>
If the question is not about what these functions do, do not call any. \
Say "No function is needed." and answer it from your own knowledge."""
_AFTER_RESULTS = "Tell me what this result says, in plain words."
_HEAD = re.compile(r'\{"name": ("(?:[^"\\]|\\.)*"), "arguments": ')


class JsonCallFormat:
    openers: ClassVar[tuple[str, ...]] = ("<tool_call>",)
    tags: ClassVar[tuple[str, ...]] = (*openers, "</tool_call>")

    def __init__(self, mark: Callable[[str], str]) -> None:
        self._instructions = mark(_INSTRUCTIONS)
        self._call = mark("<tool_call>[{}]</tool_call>")

    def adapt_prompt(
        self, messages: list[JsonObject], tools: list[JsonObject]
    ) -> tuple[list[JsonObject], list[JsonObject]]:
        plain: list[JsonObject] = []
        for role, run in groupby(messages, key=lambda message: message["role"]):
            if role == "tool":
                results = (f"Result: {message['content']}" for message in run)
                plain.append({"role": "user", "content": "\n\n".join([*results, _AFTER_RESULTS])})
            else:
                plain += map(self._with_calls_as_text, run)
        if tools:
            listing = "\n".join(_dumps(tool["function"]) for tool in tools)
            system = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
            plain.insert(0, {"role": "system", "content": system + self._instructions.replace("{tools}", listing)})
        return plain, []

    def _with_calls_as_text(self, message: JsonObject) -> JsonObject:
        message = dict(message)
        calls = [self._call.format(_dumps(call["function"])) for call in message.pop("tool_calls", ())]
        return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}

    def grammar(self, schemas: Mapping[str, JsonObject], parallel: bool) -> str:
        heads = {name: literal(f'{{"name": {_dumps(name)}, "arguments": ') for name in schemas}
        calls = [f'{heads[name]} {json_rule(arguments_schema(schema))} "}}"' for name, schema in schemas.items()]
        listed = '"[" call (", " call)* "]"' if parallel else '"[" call "]"'
        return "\n".join(
            [
                'calls: block ("\\n"? block)* "\\n"?' if parallel else "calls: block",
                f'block: "<tool_call>" "\\n"? (call | {listed}) "\\n"? "</tool_call>"',
                f"call: {' | '.join(calls)}",
            ]
        )

    def parse(self, text: str, schemas: Mapping[str, JsonObject]) -> list[ParsedCall]:
        calls: list[ParsedCall] = []
        end = 0
        while head := _HEAD.search(text, end):
            try:
                _, end = scan_json(text, head.end())
            except ValueError:
                return [*calls, ParsedCall(json.loads(head[1]), text[head.end() :], ends_in_value=True)]
            calls.append(ParsedCall(json.loads(head[1]), text[head.end() : end]))
        return calls


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
