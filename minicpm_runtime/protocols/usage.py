"""Token counts from an upstream. The two OpenAI protocols differ only in their names."""

from msgspec import Struct
from msgspec.structs import astuple

from minicpm_runtime.core.events import Usage


class TokenDetails(Struct, frozen=True):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class ChatUsage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None

    def neutral(self) -> Usage:
        prompt, completion = self.prompt_tokens_details or NO_DETAILS, self.completion_tokens_details or NO_DETAILS
        return Usage(
            self.prompt_tokens or 0,
            prompt.cached_tokens or 0,
            self.completion_tokens or 0,
            completion.reasoning_tokens or 0,
            prompt.cache_write_tokens or 0,
        )


class ResponsesUsage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None

    def neutral(self) -> Usage:
        return ChatUsage(*astuple(self)).neutral()


NO_DETAILS = TokenDetails()
