"""What OpenAI's two protocols share: headers, errors, attachments, log-probabilities and token counts."""

import re

from msgspec import Struct, field

from minicpm_runtime.core.conversation import JsonObject, Media, MediaKind
from minicpm_runtime.core.events import Failed, TokenLogprob, Usage
from minicpm_runtime.protocols.content import OPENAI_FILE
from minicpm_runtime.protocols.failures import error_type
from minicpm_runtime.protocols.family import ApiFamily

LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks

OPENAI = ApiFamily(
    base_prefix="/v1",
    base_suffix=re.compile(r"(/chat/completions|/responses)?/*$"),
    key_header="authorization",
    key_prefix="Bearer ",
    returned_header_prefix="x-ratelimit-",
    credential_headers=(
        "authorization",
        "api-key",
        "chatgpt-account-id",
        "x-openai-fedramp",
        "openai-organization",
        "openai-project",
    ),
    client_headers=("openai-beta", "originator", "session-id", "user-agent"),
    reserved_headers=("chatgpt-account-id", "x-openai-fedramp"),
)


def openai_error(failure: Failed) -> JsonObject:
    kind = error_type(failure.status)
    return {"error": {"message": failure.message, "type": kind, "param": failure.field, "code": failure.code}}


def openai_media(
    kind: MediaKind, url: str | None, file_id: str | None, detail: str | None = None, filename: str | None = None
) -> Media:
    return Media(kind, url or f"{OPENAI_FILE}{file_id}", detail, filename)


class WireLogprob(Struct, omit_defaults=True):
    token: str
    logprob: float | None
    token_bytes: list[int] | None = field(default=None, name="bytes")
    top_logprobs: "list[WireLogprob] | None" = None

    def pair(self) -> tuple[bytes, float]:
        token = self.token.encode() if self.token_bytes is None else bytes(self.token_bytes)
        return token, LOWEST_LOGPROB if self.logprob is None else self.logprob


def encode_logprobs(logprobs: list[TokenLogprob]) -> list[WireLogprob]:
    def entry(token: bytes, logprob: float, top: list[WireLogprob] | None = None) -> WireLogprob:
        return WireLogprob(token.decode(errors="replace"), max(logprob, LOWEST_LOGPROB), list(token), top)

    return [entry(item.token, item.logprob, [entry(*other) for other in item.top]) for item in logprobs]


def decode_logprobs(logprobs: list[WireLogprob] | None) -> list[TokenLogprob] | None:
    if not logprobs:
        return None
    return [TokenLogprob(*item.pair(), [other.pair() for other in item.top_logprobs or ()]) for item in logprobs]


class TokenDetails(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class ChatUsage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None

    def neutral(self) -> Usage:
        prompt = self.prompt_tokens_details or TokenDetails()
        completion = self.completion_tokens_details or TokenDetails()
        return Usage(
            prompt_tokens=self.prompt_tokens or 0,
            cached_tokens=prompt.cached_tokens or 0,
            completion_tokens=self.completion_tokens or 0,
            reasoning_tokens=completion.reasoning_tokens or 0,
            cache_creation_tokens=prompt.cache_write_tokens or 0,
        )


class ResponsesUsage(ChatUsage):
    """The same counts, under the names that Responses gives them."""

    prompt_tokens: int | None = field(default=None, name="input_tokens")
    completion_tokens: int | None = field(default=None, name="output_tokens")
    prompt_tokens_details: TokenDetails | None = field(default=None, name="input_tokens_details")
    completion_tokens_details: TokenDetails | None = field(default=None, name="output_tokens_details")
