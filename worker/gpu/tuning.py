"""The kernel shapes that are worth trying for each kind of work, and which of them an adapter has picked."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeVar

from minicpm_runtime.core.engine_options import AdapterInfo
from minicpm_runtime.worker.gpu.matrix import Matrix
from minicpm_runtime.worker.gpu.shapes import (
    AnyAttentionShape,
    AttentionShape,
    DeltaShape,
    GemmShape,
    LongAttentionShape,
    MatvecShape,
    ProductShape,
    PromptAttentionShape,
    largest_divisor,
)

SHORT_CONTEXT = 512  # up to here, splitting it costs more than it gains

T = TypeVar("T")
Picks = dict[str, int]  # for each kind of work, the place of a candidate in its list
Offers = dict[str, Sequence[object]]

_trial: ContextVar[tuple[Picks, Offers] | None] = ContextVar("trial", default=None)


@contextmanager
def trying(picks: Picks) -> Iterator[Offers]:
    """Within the block, this thread takes these picks. It is given the candidates that were on offer."""
    offered: Offers = {}
    token = _trial.set((picks, offered))
    try:
        yield offered
    finally:
        _trial.reset(token)


@dataclass(frozen=True)
class Split:
    """One way to run attention."""

    shape: AnyAttentionShape
    workgroups: int  # the context is split until there are about this many


class Tuning:
    """For GPUs. The first candidate of each list serves until the Tuner has measured them."""

    max_tokens = 2048
    steps_in_flight = 3
    max_split_rows = 2048  # tokens times splits

    def __init__(self, integer_dots: bool = True) -> None:
        self._integer_dots = integer_dots
        self.picks: Picks = {}

    def product(self, tokens: int, matrix: Matrix) -> ProductShape:
        size, integer = _rounded_up(tokens, 2), matrix.quantised and self._integer_dots
        candidates = (integer_products if integer else float_products)(size, matrix.quads)
        return self._pick(f"{size} x {matrix.description}", candidates)

    def attention(self, tokens: int, spans: int, context: int, group: int) -> Split:
        kind = "prompt" if tokens > 8 * spans else "draft" if tokens > 3 * spans else "decoding"
        size = _rounded_up(tokens, 4)
        reach = SHORT_CONTEXT if context <= SHORT_CONTEXT else min(_rounded_up(context, 4), 65_536)
        return self._pick(f"{size} x {kind} attention of {group} to {reach}", attentions(kind, size, reach, group))

    def delta(self, tokens: int, spans: int) -> DeltaShape:
        if tokens <= 4 * spans:
            return self._pick("short delta", [DeltaShape(128, lanes, 1) for lanes in (4, 2, 1)])
        return self._pick("long delta", [DeltaShape(16, 8, 16), DeltaShape(32, 4, 8), DeltaShape(128, 2, 4)])

    def _pick(self, work: str, candidates: Sequence[T]) -> T:
        trial, offered = _trial.get() or ({}, {})
        offered[work] = candidates
        return candidates[trial.get(work, self.picks.get(work, 0)) % len(candidates)]


class SoftwareTuning(Tuning):
    """For an adapter that runs on the CPU, where barriers are dear and loads are cheap only if all threads agree."""

    max_tokens = 128
    steps_in_flight = 1

    def product(self, tokens: int, matrix: Matrix) -> ProductShape:
        return MatvecShape("float", 1, 2, 8, 1, 1) if tokens <= 2 else MatvecShape("float", 8, 4, 8, 1, 1)

    def attention(self, tokens: int, spans: int, context: int, group: int) -> Split:
        return Split(AttentionShape(largest_divisor(group, 4), 1, 1, 64, 1), 1)

    def delta(self, tokens: int, spans: int) -> DeltaShape:
        return DeltaShape(128, 1, 1)


def tuning_for(adapter: AdapterInfo) -> Tuning:
    # Metal has no instruction for packed dot products.
    return SoftwareTuning() if adapter.software else Tuning(integer_dots=adapter.backend != "Metal")


def _rounded_up(number: int, base: int) -> int:
    power = 1
    while power < number:
        power *= base
    return power


def _led_by(first: T, *others: T) -> list[T]:
    return list(dict.fromkeys([first, *others]))


@cache
def float_products(tokens: int, quads: int) -> Sequence[ProductShape]:
    matvec, gemm = partial(MatvecShape, "float"), partial(GemmShape, "float")
    tall = quads > 1024
    if tokens <= 2:
        wide, narrow = matvec(tokens, 1, 1, 288, 1), matvec(tokens, 2, 1, 96, 1)
        return _led_by(narrow if tall else wide, wide, narrow, matvec(tokens, 1, 1, 96, 2), matvec(tokens, 2, 4, 32, 1))
    few = matvec(4, 2 if tall else 1, 2, 32, 2)
    if tokens <= 32:
        return _led_by(few, matvec(4, 1, 1, 96, 2), matvec(4, 1, 2, 32, 2), matvec(4, 2, 2, 32, 2))
    small, medium, large = gemm(4, 1, 16, 8, 4), gemm(8, 1, 16, 8, 2), gemm(8, 2, 16, 8, 1)
    if tokens * quads < 256 * 1024:
        return _led_by(few if tokens <= (64 if tall else 128) else small, few, small, medium)
    return _led_by(large if tokens * quads >= 512 * 1024 else medium, medium, large, gemm(16, 2, 16, 8, 1))


@cache
def integer_products(tokens: int, quads: int) -> Sequence[ProductShape]:
    """Each list ends with floats, for a GPU that only emulates packed dot products."""
    rounded, staged = partial(MatvecShape, "rounded", tokens), partial(MatvecShape, "staged")
    tall, floats = quads > 1024, float_products(tokens, quads)[0]
    if tokens <= 2:
        narrow = rounded(2, 1, 64, 2), rounded(2, 4, 32, 2)
        wide = rounded(1, 1, 384, 2), rounded(2, 1, 384, 2), rounded(2, 1, 384, 1)
        return [*narrow, rounded(2, 1, 128, 1), floats] if tall else [*wide, narrow[1], floats]
    wide_four, four, eight = staged(4, 1, 2, 64, 1), staged(4, 1, 2, 32, 1), staged(8, 1, 2, 32, 2)
    if tokens <= 32:
        first = eight if tall and tokens > 4 else wide_four if tokens <= 8 else four
        return _led_by(first, wide_four, four, eight, floats)
    gemm = partial(GemmShape, "staged")
    small, medium = gemm(4, 1, 16, 8, 4), gemm(8, 1, 16, 8, 2)
    if tokens * quads < 256 * 1024:
        return _led_by(four if tokens <= 128 and not tall else small, staged(8, 1, 2, 32, 1), small, medium, floats)
    return [medium, small, gemm(16, 1, 32, 4, 2), floats]


@cache
def attentions(kind: str, tokens: int, context: int, group: int) -> Sequence[Split]:
    """`group` is how many query heads share a KV head."""
    small, large = Split(PromptAttentionShape(4, 8), 264), Split(PromptAttentionShape(8, 16), 132)
    if kind == "prompt" and (tokens > 16 or context > 1024):
        direct = Split(AttentionShape(4, 8, 1, 128, 1), 264)
        return _led_by(large if tokens > 256 else small, small, large, direct, Split(small.shape, 32))
    pair = largest_divisor(group, 2)
    single, paired = Split(AttentionShape(1, 1, 32, 16, 2), 1), Split(AttentionShape(1, pair, 16, 16, 4), 1)
    if context <= SHORT_CONTEXT:
        return _led_by(single if tokens <= 4 else paired, single, paired, Split(AttentionShape(1, 1, 16, 16, 16), 1))
    long, narrow = Split(LongAttentionShape(4, 4), 264), Split(LongAttentionShape(4, 2), 512)
    lean = Split(AttentionShape(pair, 1, 16, 16, 8), 264)  # for a GPU with fewer registers
    return _led_by(small if kind == "draft" and tokens > 4 else long, long, narrow, Split(long.shape, 64), lean)
