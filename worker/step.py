"""One forward pass, as the scheduler describes it and the GPU answers it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.worker.job import Logprobs, PromptEmbedding, TokenMask

PAGE_TOKENS = 16
# A slot is a running sequence's row in the batch (vLLM's max_num_seqs), and no place in the KV cache. The sampler has
# as many rows, so this is also the most tokens sampled in one submission.
SLOTS = 32
MAX_MULTI_STEPS = 4  # the most decode steps in one submission
# Two placeholders for token ids.
LAST_SAMPLED = 0xFFFFFFFF  # the token that the slot's previous step sampled, which is still on the GPU
EMBEDDED = 0xFFFFFFFE  # a row of a PromptEmbedding


@dataclass(slots=True)
class SamplingParams:
    """How to sample the token after a span."""

    sampling: Sampling
    seed: int
    allowed: TokenMask | None = None
    top_logprobs: int | None = None
    output_tokens: Sequence[int] | None = None  # the reply so far, given when the GPU's penalty counts are stale


@dataclass(slots=True)
class Span:
    """The consecutive tokens that one sequence adds to a step."""

    slot: int
    position: int  # of the first token
    tokens: Sequence[int]
    pages: Sequence[int]  # the whole sequence's page table
    num_uploaded_pages: int  # how many of its entries the GPU has already
    sampling_params: SamplingParams | None = None  # None until the last chunk of a prompt
    embeddings: Sequence[PromptEmbedding] = ()  # those that overlap the span
    # For a recurrent model, by position: the state slot to start from, and those to write later states to.
    state_slots: Mapping[int, int] = field(default_factory=dict)
    num_draft_tokens: int = 0  # among the last of `tokens`; a token is sampled at each, to verify it

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)

    @property
    def sample_positions(self) -> range:
        return range(self.end - self.num_draft_tokens, self.end + 1) if self.sampling_params else range(0)


@dataclass(slots=True)
class Step:
    """The batch of one forward pass."""

    spans: list[Span] = field(default_factory=list)
    # Multi-step decode: further steps of the same sequences, which are submitted with this one and return with it.
    extra_steps: list["Step"] = field(default_factory=list)

    @property
    def num_tokens(self) -> int:
        return sum(len(span.tokens) for span in self.spans)

    @property
    def samples(self) -> list[SamplingParams]:
        """The parameters of each token that the step samples, in order."""
        return [
            span.sampling_params
            for span in self.spans
            if span.sampling_params
            for _ in range(1 + span.num_draft_tokens)
        ]


@dataclass(frozen=True, slots=True)
class SampledToken:
    """The result of sampling at one position. With an `error`, the token means nothing."""

    token: int
    logprobs: Logprobs | None = None
    error: str | None = None


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
