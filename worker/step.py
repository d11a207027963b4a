"""One pass through the model, as the scheduler asks for it and the GPU answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.worker.job import Embedding, Logprobs, TokenMask

PAGE_TOKENS = 16
SLOTS = 32  # sequences that run at once, and choices in one step or burst
LONGEST_BURST = 4  # steps
LAST_SAMPLED = 0xFFFFFFFF  # stands for the token that the slot's previous step chose, still on the GPU
EMBEDDED = 0xFFFFFFFE  # stands for a row of an Embedding


@dataclass(slots=True)
class Choice:
    """How to choose the token after a span."""

    sampling: Sampling
    seed: int
    allowed: TokenMask | None = None
    top_logprobs: int | None = None
    reply: Sequence[int] | None = None  # given when the GPU's count of the reply's tokens must be set afresh


@dataclass(slots=True)
class Span:
    """The next tokens of one sequence."""

    slot: int
    position: int
    tokens: Sequence[int]
    pages: Sequence[int]  # the whole sequence's
    known_pages: int  # how many of them the GPU has been told of
    choice: Choice | None = None
    embeddings: Sequence[Embedding] = ()  # those that reach into it
    # For a recurrent model, by position: the cell of the state to start from, and those to leave later states in.
    cells: Mapping[int, int] = field(default_factory=dict)
    drafted: int = 0  # so many of the last tokens are guesses, and the choice is made before each of them too

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)

    @property
    def chosen_positions(self) -> range:
        return range(self.end - self.drafted, self.end + 1) if self.choice else range(0)


@dataclass(slots=True)
class Step:
    spans: list[Span] = field(default_factory=list)
    # Further decoding steps of the same sequences. They go to the GPU with this one, as a burst, and return with it.
    sequels: list["Step"] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(len(span.tokens) for span in self.spans)

    @property
    def choices(self) -> list[Choice]:
        return [span.choice for span in self.spans if span.choice for _ in range(1 + span.drafted)]


@dataclass(frozen=True, slots=True)
class Outcome:
    token: int
    logprobs: Logprobs | None = None
    fault: str | None = None


def is_penalised(sampling: Sampling) -> bool:
    return bool(sampling.presence_penalty or sampling.frequency_penalty or (sampling.repetition_penalty or 1) != 1)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
