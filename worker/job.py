"""What an engine takes and reports for one generation: tokens in, tokens out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from minicpm_runtime.core.conversation import CachePool, Sampling
from minicpm_runtime.core.errors import MiniCPMError

MAX_TOP_LOGPROBS = 20
GREEDY = Sampling()

Ending = Literal["stopped", "max_tokens", "context", "cancelled"]
TokenMask = NDArray[np.uint32]  # bit t % 32 of word t // 32 allows token t


def token_mask(tokens: Sequence[int], vocabulary_size: int) -> TokenMask:
    """Returns the mask that allows these tokens and no others."""
    bits = np.zeros(-(-vocabulary_size // 32) * 32, np.uint8)
    bits[list(tokens)] = 1
    return np.packbits(bits, bitorder="little").view(np.uint32)


@dataclass(frozen=True, slots=True)
class Logprobs:
    """Log-probabilities from the model's own distribution, before penalties, masks and temperature."""

    chosen: float
    top: list[tuple[int, float]]


@dataclass(frozen=True, slots=True)
class Steer:
    """A listener's answer to a token, which changes what comes next. The engine drops what it had computed ahead."""

    stop: bool = False
    retract: bool = False  # takes back the token just reported
    forced: Sequence[int] = ()  # appended without sampling or being reported back; they count toward max_tokens
    allowed: TokenMask | None = None  # holds for the next sampled token only, unless `keep_mask`
    keep_mask: bool = False  # lets the engine run ahead under `allowed`, until the next Steer
    sampling: Sampling | None = None  # holds from now on


class Listener(Protocol):
    """Receives a job's progress, inside the engine's `step` or `cancel`. One on_end or on_error always comes last."""

    def on_start(self, cached_tokens: int) -> None: ...

    def on_prefill(self, done: int, total: int) -> None: ...

    def on_token(self, token: int, logprobs: Logprobs | None) -> Steer | None: ...

    def on_end(self, ending: Ending) -> None: ...

    def on_error(self, error: MiniCPMError) -> None: ...


@dataclass(frozen=True, slots=True, eq=False)
class PromptEmbedding:
    """Rows that take the place of the prompt's tokens from `position` on, such as those of one view of an image."""

    position: int
    digest: bytes  # of all that the rows depend on: prompts share cached work only where it is equal
    rows: NDArray[np.float32]  # as wide as the model

    @property
    def end(self) -> int:
        return self.position + len(self.rows)


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    """A request to generate from a tokenised prompt."""

    prompt: Sequence[int]
    listener: Listener
    sampling: Sampling = GREEDY  # an unset field is off; penalties count the reply alone
    max_tokens: int | None = None
    top_logprobs: int | None = None
    allowed: TokenMask | None = None  # the mask for the first token
    embeddings: Sequence[PromptEmbedding] = ()  # in order, and not overlapping
    cache_pool: CachePool = "main"

    def length_limit(self, context_window: int) -> tuple[int, Ending]:
        """Returns the length, prompt included, at which the job must end, and the ending to report there."""
        if self.max_tokens is None or len(self.prompt) + self.max_tokens > context_window:
            return context_window, "context"
        return len(self.prompt) + self.max_tokens, "max_tokens"
