"""Builds a request from a turn's history and options. The Chat decoder reads them, so they get the same checks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, Literal, TypedDict

import msgspec

from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.library.signals import SignalLike
from minicpm_runtime.library.tools import ToolLike, as_tool
from minicpm_runtime.library.typed_function import schema_of
from minicpm_runtime.protocols.chat.decode import decode_request

DEFAULT_MAX_NEW_TOKENS = 1024

_CHAT_NAMES = {"max_new_tokens": "max_tokens", "stop_strings": "stop"}
_ASKS_TO_SAMPLE = ("temperature", "top_k", "top_p", "min_p")


class ReplyOptions(TypedDict, total=False):
    max_new_tokens: int | None
    enable_thinking: bool | None
    thinking_budget: int | None
    stop_strings: str | Sequence[str] | None
    signal: SignalLike | None
    tool_choice: Literal["auto", "none", "required"] | str | JsonObject | None
    parallel_tool_calls: bool | None
    response_format: JsonObject | type | None
    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    top_logprobs: int | None
    loop_guard: bool | None
    ignore_eos: bool | None


class TurnOptions(ReplyOptions, total=False):
    tools: Iterable[ToolLike] | None


def refuse_unknown(options: Mapping[str, object], known: type) -> None:
    for name in options.keys() - known.__annotations__.keys():
        near = get_close_matches(name, known.__annotations__, n=1)
        raise TypeError(f"unknown option {name!r}" + (f"; did you mean {near[0]!r}?" if near else ""))


def tool_definitions(tools: Iterable[ToolLike] | None) -> list[JsonObject]:
    return [_definition(tool) for tool in tools or ()]


def build_request(history: Sequence[JsonObject], definitions: list[JsonObject], options: TurnOptions) -> Request:
    if isinstance(history, str | Mapping):
        raise InvalidRequestError('the history is a list of messages, like [{"role": "user", "content": "Hi"}]')
    given: dict[str, Any] = {"max_new_tokens": DEFAULT_MAX_NEW_TOKENS, **options, "tools": definitions}
    given.pop("signal", None)
    for name, value in given.items():
        if isinstance(value, float) and not math.isfinite(value):  # as JSON it would be null, and so unset
            raise InvalidRequestError(f"{name} must be a finite number, not {value}", name)
    body = {_CHAT_NAMES.get(name, name): value for name, value in given.items() if value is not None}
    if not body.pop("do_sample", any(name in body for name in _ASKS_TO_SAMPLE)):
        body["temperature"] = 0
    if isinstance(choice := body.get("tool_choice"), str) and choice not in ("auto", "none", "required"):
        body["tool_choice"] = {"type": "function", "function": {"name": choice}}
    if "response_format" in body:
        body["response_format"] = _response_format(body["response_format"])
    body |= {"model": "", "messages": _with_call_ids(history), "logprobs": "top_logprobs" in body, "stream": True}
    try:
        decoded = decode_request(msgspec.json.encode(body))
    except (TypeError, UnicodeEncodeError, RecursionError) as error:
        raise InvalidRequestError(f"messages and options must have a JSON form in UTF-8: {error}") from None
    except InvalidRequestError as error:
        raise _with_option_names(error) from None
    if unread := [name for name in decoded.dropped if name.startswith(("content.", "tools."))]:
        raise InvalidRequestError(f"the model cannot take {unread[0].replace('.', ' of type ')}")
    if "tool_choice" in decoded.dropped:
        raise InvalidRequestError(
            f"tool_choice {options.get('tool_choice')!r} matches none of the tools", "tool_choice"
        )
    if refusal := decoded.passthrough_only:
        raise refusal
    return decoded.request


def _definition(tool: ToolLike) -> JsonObject:
    if isinstance(tool, Mapping) and "function" in tool:
        return dict(tool)
    if isinstance(tool, Mapping):
        return {"type": "function", "function": {name: tool[name] for name in tool if name != "execute"}}
    return as_tool(tool).definition


def _response_format(wanted: object) -> object:
    """Converts OpenAI's forms, a bare JSON Schema or a Python type to Chat's `response_format`."""
    if isinstance(wanted, Mapping) and wanted.get("type") in ("text", "json_object", "json_schema"):
        return wanted
    schema = wanted if isinstance(wanted, Mapping) else schema_of(wanted)
    return {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}


def _with_call_ids(history: Sequence[Any]) -> list[Any]:
    """Adds ids to calls and results that have none, as in histories for chat templates, pairing them in order."""
    messages, unanswered = [], []
    for index, message in enumerate(history):
        match message:
            case {"tool_calls": [*calls]} if all(isinstance(call, Mapping) for call in calls):
                calls = [{"id": f"call_{index}_{position}", **call} for position, call in enumerate(calls)]
                unanswered = [call["id"] for call in calls]
                message = {**message, "tool_calls": calls}
            case {"role": "tool"} if unanswered:
                message = {"tool_call_id": unanswered.pop(0), **message}
        messages.append(message)
    return messages


def _with_option_names(error: InvalidRequestError) -> InvalidRequestError:
    """Rewrites a Chat error so that it names the library's option."""
    for ours, theirs in _CHAT_NAMES.items():
        if error.field and error.field.startswith(theirs):
            return InvalidRequestError(str(error).replace(theirs, ours, 1), ours)
    return error
