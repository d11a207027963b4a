"""Decodes a Completions request into a neutral request for each of its prompts."""

from typing import cast

import msgspec

from minicpm_runtime.core.conversation import Message, RawPrompt, Request, Sampling, Text
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.protocols.chat.body import MAX_CHOICES, GenerationSettings
from minicpm_runtime.protocols.codec import DecodedRequest
from minicpm_runtime.protocols.parsing import FIELDS, Count, TopLogprobs, parse
from minicpm_runtime.protocols.unsupported import unread_fields

CONTINUE = (
    "You are a text completion engine. Reply with only the text that comes next after the user's text. "
    "If that text is a question, an instruction or a dialogue, what comes next is the answer."
)
FILL_IN = (
    "You are a text completion engine. The user gives the text before a gap, and then the text after it. "
    "Reply with only the text that fills the gap, with no code fence."
)


class Body(GenerationSettings, kw_only=True):
    prompt: str | list[str | Count | list[Count]]
    suffix: str | None = None
    echo: bool | None = None
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool | None = None


BODY = msgspec.json.Decoder(Body)
KNOWN = frozenset(Body.__struct_fields__)


def decode_request(data: bytes) -> DecodedRequest:
    body, fields = parse(BODY, data), parse(FIELDS, data)
    if body.echo and body.suffix:
        raise InvalidRequestError("echo: cannot go with a suffix", "echo")
    prompts, n = _prompts(body.prompt), body.n or 1
    if len(prompts) * n > MAX_CHOICES:
        raise InvalidRequestError(f"prompt: the prompts times n must be at most {MAX_CHOICES}", "prompt")
    first, *others = (_request(body, prompt) for prompt in prompts)
    return DecodedRequest(
        first,
        fields,
        unread_fields(fields, KNOWN),
        stream_usage=body.wants_usage,
        warms_cache=body.max_tokens == 0,
        n=n,
        other_prompts=others,
    )


def raw_request(model: str, raw: RawPrompt) -> Request:
    """Builds a request whose messages ask a chat model for what our own worker does with `raw`."""
    text = raw.prompt if isinstance(raw.prompt, str) else ""
    if raw.suffix:
        text = around_gap(text, raw.suffix)
    instructions = Message("system", [Text(FILL_IN if raw.suffix else CONTINUE)])
    return Request(model, [instructions, Message("user", [Text(text)])], raw=raw)


def around_gap(before: str, after: str) -> str:
    return f"<before>{before}</before>\n<after>{after}</after>"


def _prompts(given: str | list[str | int | list[int]]) -> list[str | list[int]]:
    if isinstance(given, str):
        return [given]
    if given and all(isinstance(each, int) for each in given):
        return [cast("list[int]", given)]
    if not given or any(isinstance(each, int) for each in given):
        raise InvalidRequestError("prompt: give a text, a list of token ids, or a list of either", "prompt")
    return cast("list[str | list[int]]", given)


def _request(body: Body, prompt: str | list[int]) -> Request:
    # Only the model can turn ids back into text, so their echo comes with the scores.
    scored = bool(body.echo) and (body.logprobs is not None or not isinstance(prompt, str))
    raw = RawPrompt(prompt, body.suffix or None, body.add_special_tokens is not False, bool(body.echo), scored)
    return msgspec.structs.replace(
        raw_request(body.model, raw),
        max_tokens=None if body.max_tokens in (None, -1) else body.max_tokens or 1,
        stop=body.stop_strings,
        sampling=msgspec.convert(body, Sampling, from_attributes=True),
        top_logprobs=body.logprobs,
        ignore_eos=bool(body.ignore_eos),
        loop_guard=body.loop_guard is not False,
        stream=bool(body.stream),
    )
