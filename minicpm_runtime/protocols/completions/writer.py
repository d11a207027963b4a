"""Writes events as a Completions reply."""

from itertools import accumulate

from msgspec.structs import replace

from minicpm_runtime.core.conversation import JsonObject, RawPrompt
from minicpm_runtime.core.events import Event, Finished, PromptLogprobs, TextDelta, TokenLogprob
from minicpm_runtime.protocols.choices import ChoicesWriter, finish_fields
from minicpm_runtime.protocols.codec import DecodedRequest
from minicpm_runtime.protocols.ids import RelayedIds
from minicpm_runtime.protocols.openai_common import LOWEST_LOGPROB
from minicpm_runtime.protocols.reply import Reply


class CompletionsWriter(ChoicesWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, decoded: DecodedRequest, ids: RelayedIds) -> None:
        super().__init__(decoded, ids)
        self._prompts = [request.raw for request in (decoded.request, *decoded.other_prompts) if request.raw]
        self._offsets: dict[int, int] = {}  # of each choice that has begun: the characters so far, with its prompt's

    def _whole_choice(self, index: int, reply: Reply) -> JsonObject:
        text, logprobs = self._opening(index, reply.prompt_logprobs)
        if not self.decoded.warms_cache:
            text, logprobs = text + reply.text, logprobs + reply.logprobs
        return self._choice(index, text, logprobs) | self._ending(reply.finished)

    def _streamed_choices(self, index: int, event: Event) -> list[JsonObject]:
        if not isinstance(event, PromptLogprobs | TextDelta | Finished):
            return []
        choices = []
        if index not in self._offsets:
            text, logprobs = self._opening(index, event.logprobs if isinstance(event, PromptLogprobs) else [])
            choices += [self._choice(index, text, logprobs)] if text else []
        if isinstance(event, Finished):
            choices.append(self._choice(index, "", []) | self._ending(event))
        elif isinstance(event, TextDelta) and not self.decoded.warms_cache:
            choices.append(self._choice(index, event.text, event.logprobs or []))
        return choices

    def _prompt(self, index: int) -> RawPrompt:
        return self._prompts[index // self.decoded.n]

    def _opening(self, index: int, scores: list[TokenLogprob]) -> tuple[str, list[TokenLogprob]]:
        """Begins a choice, and returns its echo of the prompt, if it has one."""
        raw = self._prompt(index)
        text = raw.prompt if isinstance(raw.prompt, str) else _text(b"".join(each.token for each in scores))
        self._offsets[index] = 0 if raw.echo else len(text)
        return (text, scores) if raw.echo else ("", [])

    def _ending(self, end: Finished) -> JsonObject:
        return finish_fields(replace(end, reason="max_tokens") if self.decoded.warms_cache else end)

    def _choice(self, index: int, text: str, logprobs: list[TokenLogprob]) -> JsonObject:
        start, self._offsets[index] = self._offsets[index], self._offsets[index] + len(text)
        wanted = self.decoded.request.top_logprobs is not None
        encoded = _logprobs(logprobs, start) if wanted else None
        return {"index": index, "text": text, "logprobs": encoded, "finish_reason": None}


def _text(token: bytes) -> str:
    return token.decode(errors="replace")


def _logprobs(logprobs: list[TokenLogprob], start: int) -> JsonObject:
    """Writes the columns of this protocol. A log-probability that is not known is NaN, which is written as null."""

    def likeliest(each: TokenLogprob) -> dict[str, float] | None:
        known = [pair for pair in (*each.top, (each.token, each.logprob)) if pair[1] <= 0]
        return {_token_name(token): max(value, LOWEST_LOGPROB) for token, value in known} or None

    # A token counts the characters that begin in it, and UTF-8's continuation bytes begin none.
    lengths = (sum(byte & 0xC0 != 0x80 for byte in each.token) for each in logprobs)
    return {
        "tokens": [_token_name(each.token) for each in logprobs],
        "token_logprobs": [max(each.logprob, LOWEST_LOGPROB) for each in logprobs],
        "top_logprobs": [likeliest(each) for each in logprobs],
        "text_offset": [*accumulate(lengths, initial=start)][:-1],
    }


def _token_name(token: bytes) -> str:
    """Spells out a token that is only part of a character, as OpenAI does."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
