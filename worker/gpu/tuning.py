"""The candidate kernel configs for each workload, and which of them this adapter uses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

from minicpm_runtime.core.engine_options import AdapterInfo
from minicpm_runtime.worker.gpu.kernel_configs import (
    AttentionConfig,
    DecodeAttentionConfig,
    DeltaNetConfig,
    GemmConfig,
    LinearConfig,
    MatvecConfig,
    MmaAttentionConfig,
    MmaGemmConfig,
    PagedAttentionConfig,
    PrefillAttentionConfig,
    largest_divisor,
)
from minicpm_runtime.worker.gpu.matrix import FORMATS, Matrix
from minicpm_runtime.worker.gpu.webgpu.implementation import MatrixCores

SHORT_CONTEXT = 512  # up to this many keys, split-K costs more than it gains
LONGEST_CONTEXT_BUCKET = 65_536
TALL_QUADS = 1024  # a matrix with more has enough rows to fill the GPU without a wide split of K
SMALL_GEMM = 256 * 1024  # in tokens times quads
LARGE_GEMM = 512 * 1024
MIN_MMA_TOKENS = 8  # half a fragment
FULL_WAVE = 132  # workgroups: one for each core of an H100

T = TypeVar("T")
Picks = dict[str, int]  # for each workload, the index of the chosen candidate
Candidates = dict[str, Sequence[object]]

_override: ContextVar[tuple[Picks, Candidates] | None] = ContextVar("override", default=None)


@contextmanager
def override_picks(picks: Picks) -> Iterator[Candidates]:
    """Makes this thread use `picks` within the block, and yields the candidates of each workload that it meets."""
    seen: Candidates = {}
    token = _override.set((picks, seen))
    try:
        yield seen
    finally:
        _override.reset(token)


@dataclass(frozen=True)
class AttentionCandidate:
    """One way to run attention: a kernel config, and how far to split the keys."""

    config: AttentionConfig
    workgroups: int  # the keys are split until there are about this many


class Tuning:
    """Chooses kernel configs for a GPU. Each workload uses its first candidate until the Tuner has measured them."""

    max_tokens = 2048
    steps_in_flight = 3
    uses_matrix_cores = True  # where the adapter has them
    max_thread_heads = 1  # query heads in one thread of an encoder's attention; a second would spill registers
    max_split_rows = 2048  # tokens times splits

    def __init__(self, int8_dots: bool = True) -> None:
        self._int8_dots = int8_dots
        self.picks: Picks = {}

    def linear(self, tokens: int, matrix: Matrix, cores: MatrixCores | None) -> LinearConfig:
        size, integer = _next_power(tokens, 2), matrix.quantised and self._int8_dots
        candidates = (int8_linear_candidates if integer else f32_linear_candidates)(size, matrix.quads)
        if cores and matrix.shards[0].format != FORMATS["F32"]:  # which is chosen for a precision that f16 lacks
            candidates = with_mma_linear(candidates, size, matrix.quads, cores)
        return self._pick(f"{size} x {matrix.description}", candidates)

    def experts(self, cores: MatrixCores | None) -> LinearConfig:
        """Returns the config for experts. Its tile is short, since each expert's rows are padded to whole tiles."""
        if cores:
            return MmaGemmConfig(cores=cores, tile_tokens=32, tile_rows=64, depth=64, token_subgroups=2)
        return GemmConfig(arithmetic="int8_block" if self._int8_dots else "f32", tokens=4, quads=1, stage_blocks=4)

    def attention(
        self, tokens: int, spans: int, context: int, group: int, cores: MatrixCores | None
    ) -> AttentionCandidate:
        kind = "prefill" if tokens > 8 * spans else "draft" if tokens > 3 * spans else "decode"
        size = _next_power(tokens, 4)
        context_bucket = (
            SHORT_CONTEXT if context <= SHORT_CONTEXT else min(_next_power(context, 4), LONGEST_CONTEXT_BUCKET)
        )
        candidates = attention_candidates(kind, size, context_bucket, group)
        if cores:
            candidates = with_mma_attention(candidates, kind, size, context_bucket, cores)
        return self._pick(f"{size} x {kind} attention of {group} to {context_bucket}", candidates)

    def vision_submission_multiplications(self, cores: MatrixCores | None) -> float:
        """The work of one submission of the vision tower: 1 to 2 ms on an H100, and some 60 ms on a laptop."""
        return 150e9 if cores else 30e9

    def delta(self, tokens: int, spans: int) -> DeltaNetConfig:
        if tokens <= 4 * spans:
            return self._pick("short delta", [DeltaNetConfig(columns=128, lanes=lanes, chunk=1) for lanes in (4, 2, 1)])
        candidates = [
            DeltaNetConfig(columns=16, lanes=8, chunk=16),
            DeltaNetConfig(columns=32, lanes=4, chunk=8),
            DeltaNetConfig(columns=128, lanes=2, chunk=4),
        ]
        return self._pick("long delta", candidates)

    def _pick(self, workload: str, candidates: Sequence[T]) -> T:
        override, seen = _override.get() or ({}, {})
        seen[workload] = candidates
        return candidates[override.get(workload, self.picks.get(workload, 0)) % len(candidates)]


class SoftwareTuning(Tuning):
    """Fixed configs for an adapter that runs on the CPU, where barriers and divergent loads are slow."""

    max_tokens = 128
    steps_in_flight = 1
    uses_matrix_cores = False  # they would only be emulated
    max_thread_heads = 8  # since a load costs as much as dozens of multiplications

    def linear(self, tokens: int, matrix: Matrix, cores: MatrixCores | None) -> LinearConfig:
        if tokens <= 2:
            return MatvecConfig(arithmetic="f32", tokens=1, quads=2, teams=8, lanes=1, unroll=1)
        return MatvecConfig(arithmetic="f32", tokens=8, quads=4, teams=8, lanes=1, unroll=1)

    def experts(self, cores: MatrixCores | None) -> LinearConfig:
        return MatvecConfig(arithmetic="int8_block", tokens=8, quads=4, teams=8, lanes=1, unroll=1)

    def attention(
        self, tokens: int, spans: int, context: int, group: int, cores: MatrixCores | None
    ) -> AttentionCandidate:
        return AttentionCandidate(
            PagedAttentionConfig(rows=largest_divisor(group, 4), row_teams=1, key_teams=1, keys=64, unroll=1), 1
        )

    def delta(self, tokens: int, spans: int) -> DeltaNetConfig:
        return DeltaNetConfig(columns=128, lanes=1, chunk=1)

    def vision_submission_multiplications(self, cores: MatrixCores | None) -> float:
        return 0.5e9


def tuning_for(adapter: AdapterInfo) -> Tuning:
    """Returns the tuning for an adapter. Metal gets f32 arithmetic, since it has no DP4A instruction."""
    return SoftwareTuning() if adapter.software else Tuning(int8_dots=adapter.backend != "Metal")


def _next_power(number: int, base: int) -> int:
    power = 1
    while power < number:
        power *= base
    return power


def _with_default(first: T, *others: T) -> list[T]:
    return list(dict.fromkeys([first, *others]))


@cache
def f32_linear_candidates(tokens: int, quads: int) -> Sequence[LinearConfig]:
    """Returns the configs to try for a matrix of `quads` in f32 arithmetic, the default first."""
    matvec, gemm = partial(MatvecConfig, arithmetic="f32"), partial(GemmConfig, arithmetic="f32")
    tall = quads > TALL_QUADS
    if tokens <= 2:
        wide = matvec(tokens=tokens, quads=1, teams=1, lanes=288, unroll=1)
        narrow = matvec(tokens=tokens, quads=2, teams=1, lanes=96, unroll=1)
        unrolled = matvec(tokens=tokens, quads=1, teams=1, lanes=96, unroll=2)
        four_teams = matvec(tokens=tokens, quads=2, teams=4, lanes=32, unroll=1)
        return _with_default(narrow if tall else wide, wide, narrow, unrolled, four_teams)
    one_quad, two_quads = (matvec(tokens=4, quads=count, teams=2, lanes=32, unroll=2) for count in (1, 2))
    batched = two_quads if tall else one_quad
    if tokens <= 32:
        return _with_default(batched, matvec(tokens=4, quads=1, teams=1, lanes=96, unroll=2), one_quad, two_quads)
    small = gemm(tokens=4, quads=1, stage_blocks=4)
    medium = gemm(tokens=8, quads=1, stage_blocks=2)
    large = gemm(tokens=8, quads=2, stage_blocks=1)
    if tokens * quads < SMALL_GEMM:
        return _with_default(batched if tokens <= (64 if tall else 128) else small, batched, small, medium)
    largest = gemm(tokens=16, quads=2, stage_blocks=1)
    return _with_default(large if tokens * quads >= LARGE_GEMM else medium, medium, large, largest)


@cache
def int8_linear_candidates(tokens: int, quads: int) -> Sequence[LinearConfig]:
    """Returns the configs to try for a quantised matrix. The last is f32, for a GPU that only emulates DP4A."""
    tall, f32 = quads > TALL_QUADS, f32_linear_candidates(tokens, quads)[0]
    if tokens <= 2:
        inline = partial(MatvecConfig, arithmetic="int8_inline", tokens=tokens, quads=2, teams=1)
        four_teams = inline(teams=4, lanes=32, unroll=2)
        if tall:
            return [inline(lanes=64, unroll=2), four_teams, inline(lanes=128, unroll=1), f32]
        wide = partial(inline, lanes=384)
        return [wide(quads=1, unroll=2), wide(unroll=2), wide(unroll=1), four_teams, f32]
    matvec = partial(MatvecConfig, arithmetic="int8_block", quads=1, teams=2, lanes=32, unroll=1)
    wide_four, four, eight = matvec(tokens=4, lanes=64), matvec(tokens=4), matvec(tokens=8, unroll=2)
    if tokens <= 32:
        default = eight if tall and tokens > 4 else wide_four if tokens <= 8 else four
        return _with_default(default, wide_four, four, eight, f32)
    gemm = partial(GemmConfig, arithmetic="int8_block", quads=1)
    small, medium = gemm(tokens=4, stage_blocks=4), gemm(tokens=8, stage_blocks=2)
    if tokens * quads < SMALL_GEMM:
        return _with_default(four if tokens <= 128 and not tall else small, matvec(tokens=8), small, medium, f32)
    return [medium, small, gemm(tokens=16, row_threads=32, token_threads=4, stage_blocks=2), f32]


@cache
def attention_candidates(kind: str, tokens: int, context: int, group: int) -> Sequence[AttentionCandidate]:
    """Returns the ways to try for attention, the default first. `group` is how many query heads share a KV head."""

    def paged(workgroups: int, **fields: int) -> AttentionCandidate:
        return AttentionCandidate(PagedAttentionConfig(**fields), workgroups=workgroups)

    small = AttentionCandidate(PrefillAttentionConfig(rows=4, teams=8), workgroups=2 * FULL_WAVE)
    if kind == "prefill" and (tokens > 16 or context > 1024):
        large = AttentionCandidate(PrefillAttentionConfig(rows=8, teams=16), workgroups=FULL_WAVE)
        untiled = paged(2 * FULL_WAVE, rows=4, row_teams=8, key_teams=1, keys=128, unroll=1)
        return _with_default(large if tokens > 256 else small, small, large, untiled, replace(small, workgroups=32))
    pair = largest_divisor(group, 2)
    if context <= SHORT_CONTEXT:
        single = paged(1, rows=1, row_teams=1, key_teams=32, keys=16, unroll=2)
        paired = paged(1, rows=1, row_teams=pair, key_teams=16, keys=16, unroll=4)
        unrolled = paged(1, rows=1, row_teams=1, key_teams=16, keys=16, unroll=16)
        return _with_default(single if tokens <= 4 else paired, single, paired, unrolled)
    decode = AttentionCandidate(DecodeAttentionConfig(rows=4, teams=4), workgroups=2 * FULL_WAVE)
    narrow = AttentionCandidate(DecodeAttentionConfig(rows=4, teams=2), workgroups=512)
    few_registers = paged(2 * FULL_WAVE, rows=pair, row_teams=1, key_teams=16, keys=16, unroll=8)
    default = small if kind == "draft" and tokens > 4 else decode
    return _with_default(default, decode, narrow, replace(decode, workgroups=64), few_registers)


def with_mma_linear(
    plain: Sequence[LinearConfig], tokens: int, quads: int, cores: MatrixCores
) -> Sequence[LinearConfig]:
    """Adds the configs for matrix cores. They lead from 16 tokens on, and one plain config stays as a check."""
    if tokens < MIN_MMA_TOKENS:
        return plain
    mma, tall = partial(MmaGemmConfig, cores=cores), quads > TALL_QUADS
    if tokens <= 64:
        tile = partial(mma, tile_tokens=max(16, min(tokens, 64 if tall else 32)))
        if tall:
            first = tile(tile_rows=32, depth=128, split_k=4)
            others = tile(tile_rows=16, depth=256, split_k=4), tile(tile_rows=32, depth=256, split_k=8)
        else:
            first = tile(tile_rows=16, depth=1024, split_k=16)
            others = tile(tile_rows=32, depth=512, split_k=16), tile(tile_rows=16, depth=512, split_k=8)
        return [first, *others, plain[0]] if tokens > MIN_MMA_TOKENS else [*plain, first]
    if tokens * quads < LARGE_GEMM:
        return [
            mma(tile_tokens=64, tile_rows=32, depth=256, split_k=8),
            mma(tile_tokens=64, tile_rows=32, depth=128, split_k=4),
            mma(tile_tokens=128, tile_rows=64, depth=128, token_subgroups=2, split_k=2),
            plain[0],
        ]
    return [
        mma(tile_tokens=256, tile_rows=64, depth=64, token_subgroups=4),
        mma(tile_tokens=128, tile_rows=64, depth=64, token_subgroups=2),
        mma(tile_tokens=256, tile_rows=80, depth=64, token_subgroups=4),  # may need one wave fewer
        plain[0],
    ]


def with_mma_attention(
    plain: Sequence[AttentionCandidate], kind: str, tokens: int, context: int, cores: MatrixCores
) -> Sequence[AttentionCandidate]:
    """Adds the ways to run attention on matrix cores. They lead in prefill, and one plain way stays as a check."""
    large, small = (MmaAttentionConfig(cores=cores, row_subgroups=count, column_subgroups=2) for count in (4, 2))
    if kind == "prefill" and (tokens > 16 or context > 1024):
        ways = [(large, FULL_WAVE), (small, FULL_WAVE), (large, 2 * FULL_WAVE)]
        return [*(AttentionCandidate(*way) for way in ways), plain[0]]
    if kind == "draft" and context > 1024:
        return [*plain, AttentionCandidate(small, FULL_WAVE)]
    return plain
