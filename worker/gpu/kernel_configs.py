"""Launch configurations of the kernels: tile sizes and thread counts.

Each config's `fitted` shrinks it to the operands' sizes and the adapter's limits.
"""

import math
from dataclasses import asdict, dataclass, replace
from typing import Literal, Self

from minicpm_runtime.worker.gpu.device import Limits
from minicpm_runtime.worker.gpu.webgpu.implementation import MatrixCores
from minicpm_runtime.worker.step import PAGE_TOKENS

Arithmetic = Literal["f32", "int8_inline", "int8_block"]  # names a wgsl/arithmetic_*.wgsl file
MAX_ATTENTION_THREADS = 512  # with more, each has too few registers for a page of values
MMA_MIN_DEPTH = 64  # widths are padded to a multiple of this, so that a stage along K can be this deep
MMA_MAX_PADDING = 256  # a multiple of every tile's tokens, and of every padding of K
MMA_SHARED_HEAD_SIZE = 128  # with larger heads, a subgroup has registers for only one fragment of rows

# The sizes of the kernels' `var<workgroup>` arrays. Padding is against bank conflicts.
F16_BYTES = 2
F32_BYTES = 4
VEC4_BYTES = 16
GEMM_PADDING_BYTES = 6 * VEC4_BYTES  # for each block of K
PAGED_PADDING_FLOATS = 32  # for each team
PREFILL_PADDING_FLOATS = 8  # for each lane and bank
DECODE_STATE_WORDS = 10  # for each team and row: padding, softmax weights and statistics
DELTA_TOKEN_BYTES = 1064  # for each token of a chunk: its query and key, padding, gates and L2 scales
DELTA_ALIGNMENT_BYTES = 64


@dataclass(frozen=True, kw_only=True)
class KernelConfig:
    """A config's integer fields become WGSL constants of the same names, in capitals."""

    def parameters(self) -> dict[str, object]:
        return {name.upper() if isinstance(value, int) else name: value for name, value in asdict(self).items()}


@dataclass(frozen=True, kw_only=True)
class MatvecConfig(KernelConfig):
    """The config of wgsl/matvec.wgsl."""

    arithmetic: Arithmetic
    tokens: int  # for each team
    quads: int  # for each team
    teams: int  # in a workgroup
    lanes: int  # threads in a team, which divide K
    unroll: int  # of the loop over K

    @property
    def tile_tokens(self) -> int:
        return self.tokens

    def fitted(self, width: int, limits: Limits) -> Self:
        k_steps = width // (32 if self.arithmetic == "int8_block" else 8)
        sums = self.tokens * self.quads + (self.tokens + 3) // 4
        threads = min(limits.workgroup_threads, limits.workgroup_bytes // (VEC4_BYTES * sums) - self.teams)
        lanes = largest_divisor(k_steps, min(self.lanes, threads // self.teams))
        return replace(self, lanes=lanes, unroll=largest_divisor(k_steps // lanes, self.unroll))

    def parameters(self) -> dict[str, object]:
        # More than 16 lanes are reduced in two rounds of about equal length.
        fan = min(self.lanes // (self.tokens * self.quads), math.isqrt(self.lanes))
        partial_sums = self.lanes if self.lanes <= 16 else largest_divisor(self.lanes, fan)
        return super().parameters() | {"PARTIAL_SUMS": partial_sums}


@dataclass(frozen=True, kw_only=True)
class GemmConfig(KernelConfig):
    """The config of wgsl/gemm.wgsl."""

    arithmetic: Arithmetic
    tokens: int  # for each thread
    quads: int  # for each thread
    row_threads: int = 16
    token_threads: int = 8
    stage_blocks: int  # blocks of K in one pipeline stage

    @property
    def tile_tokens(self) -> int:
        return self.tokens * self.token_threads

    def fitted(self, width: int, limits: Limits) -> Self:
        blocks = width // (32 if self.arithmetic == "int8_block" else 8)
        weight_bytes = (8 + 2) * VEC4_BYTES * self.quads * self.row_threads  # a block's eight words, and two of scales
        input_bytes = (2 * VEC4_BYTES + 2 * F32_BYTES) * self.tokens * self.token_threads  # a block, and its scales
        block_bytes = weight_bytes + input_bytes + GEMM_PADDING_BYTES
        return replace(
            self, stage_blocks=largest_divisor(blocks, min(self.stage_blocks, limits.workgroup_bytes // block_bytes))
        )


@dataclass(frozen=True, kw_only=True)
class MmaConfig(KernelConfig):
    """The config of a kernel for matrix cores."""

    cores: MatrixCores

    def parameters(self) -> dict[str, object]:
        return {
            name: value for name, value in super().parameters().items() if name != "cores"
        } | self.cores.parameters()


@dataclass(frozen=True, kw_only=True)
class MmaGemmConfig(MmaConfig):
    """The config of wgsl/gemm_mma.wgsl."""

    tile_tokens: int
    tile_rows: int
    depth: int  # columns in one stage along K
    token_subgroups: int = 1
    split_k: int = 1  # subgroups that divide each stage

    def padded_width(self, width: int) -> int:
        return round_up(width, max(MMA_MIN_DEPTH, self.split_k * self.cores.fragment))

    def fitted(self, width: int, limits: Limits) -> Self:
        fragment = self.cores.fragment
        strip_bytes = VEC4_BYTES * fragment * (self.tile_rows // 4 + 2)  # one subgroup's sums
        subgroups = min(limits.workgroup_threads // self.cores.subgroup_size, limits.workgroup_bytes // strip_bytes)
        token_subgroups = largest_divisor(self.token_subgroups, subgroups)
        max_depth = min(self.depth, 8 * (limits.workgroup_bytes // (VEC4_BYTES * self.tile_rows) - 1))
        split_k = largest_divisor(self.split_k, min(subgroups // token_subgroups, max_depth // fragment))
        fitted = replace(self, token_subgroups=token_subgroups, split_k=split_k)
        slice_depth = split_k * fragment  # one fragment for each subgroup
        slices = largest_divisor(fitted.padded_width(width) // slice_depth, max_depth // slice_depth)
        return replace(fitted, depth=slices * slice_depth)


def mma_activation_bytes(tokens: int, width: int) -> int:
    """Returns the room that any config of wgsl/gemm_mma.wgsl needs for its f16 activations."""
    return F16_BYTES * round_up(tokens, MMA_MAX_PADDING) * round_up(width, MMA_MAX_PADDING)


LinearConfig = MatvecConfig | GemmConfig | MmaGemmConfig


@dataclass(frozen=True, kw_only=True)
class PagedAttentionConfig(KernelConfig):
    """The config of wgsl/attention_paged.wgsl."""

    rows: int  # for each team
    row_teams: int
    key_teams: int
    keys: int  # for each team in a round
    unroll: int  # of the loop over a head's dimensions

    kernel = "attention_paged"

    @property
    def workgroup_rows(self) -> int:
        return self.row_teams * self.rows

    def keys_per_round(self, head_size: int) -> int:
        return self.key_teams * self.keys

    def fitted(self, head_size: int, limits: Limits) -> Self:
        lanes = head_size // 8
        keys = max(PAGE_TOKENS, lanes, min(self.keys, 8 * lanes))
        row_floats = keys + lanes + head_size + 2  # softmax weights, lane maxima, output sums, and the max and sum
        team_bytes = F32_BYTES * (self.rows * row_floats + PAGED_PADDING_FLOATS)
        teams = min(min(limits.workgroup_threads, MAX_ATTENTION_THREADS) // lanes, limits.workgroup_bytes // team_bytes)
        row_teams = largest_divisor(self.row_teams, teams)
        key_teams = largest_divisor(self.key_teams, teams // row_teams)
        return replace(self, row_teams=row_teams, key_teams=key_teams, keys=keys, unroll=min(self.unroll, lanes))


@dataclass(frozen=True, kw_only=True)
class PrefillAttentionConfig(KernelConfig):
    """The config of wgsl/attention_prefill.wgsl. Where it does not fit, the paged kernel runs instead."""

    rows: int
    teams: int

    kernel = "attention_prefill"

    @property
    def workgroup_rows(self) -> int:
        return self.teams * self.rows

    def keys_per_round(self, head_size: int) -> int:
        return head_size

    def fitted(self, head_size: int, limits: Limits) -> Self | PagedAttentionConfig:
        lanes = head_size // 8
        # Each lane has two banks of floats: one for each row of the tile, a head, and padding.
        bank_floats = limits.workgroup_bytes // (2 * F32_BYTES * lanes)
        max_teams = (bank_floats - PREFILL_PADDING_FLOATS - head_size) // self.rows
        teams = largest_divisor(lanes, min(self.teams, max_teams, limits.workgroup_threads // lanes))
        if lanes < 8 or teams < 4:
            paged = PagedAttentionConfig(rows=4, row_teams=self.workgroup_rows // 4, key_teams=1, keys=128, unroll=1)
            return paged.fitted(head_size, limits)
        return replace(self, teams=teams)


@dataclass(frozen=True, kw_only=True)
class DecodeAttentionConfig(KernelConfig):
    """The config of wgsl/attention_decode.wgsl."""

    rows: int
    teams: int

    kernel = "attention_decode"

    @property
    def workgroup_rows(self) -> int:
        return self.rows

    def keys_per_round(self, head_size: int) -> int:
        return PAGE_TOKENS

    def fitted(self, head_size: int, limits: Limits) -> Self:
        lanes, rows = head_size // 4, min(self.rows, head_size // 16)
        row_words = limits.workgroup_bytes // (VEC4_BYTES * rows) - lanes  # beside the row's query
        max_teams = row_words // (lanes + DECODE_STATE_WORDS)
        return replace(self, rows=rows, teams=min(self.teams, max_teams, limits.workgroup_threads // lanes))


@dataclass(frozen=True, kw_only=True)
class MmaAttentionConfig(MmaConfig):
    """The config of wgsl/flash_attention.wgsl, which both attention kernels for matrix cores include."""

    row_subgroups: int
    column_subgroups: int  # that share their rows. Two read workgroup memory less often, and need more registers
    keys: int = 32  # in one stage
    padded_head_size: int = 0  # set by `fitted`

    kernel = "attention_mma"

    @property
    def workgroup_rows(self) -> int:
        return self.row_subgroups * self.column_subgroups * self.cores.fragment

    def keys_per_round(self, head_size: int) -> int:
        return self.keys

    def fitted(self, head_size: int, limits: Limits) -> Self | PrefillAttentionConfig | PagedAttentionConfig:
        padded = round_up(head_size, self.keys)
        columns = self.column_subgroups if padded <= MMA_SHARED_HEAD_SIZE else 1
        key_value_words = 2 * self.keys * (padded // 8 + 1)
        row_words = self.keys // 4 + 1 + self.keys // 8 + 1  # scores and softmax weights
        max_rows = (limits.workgroup_bytes // VEC4_BYTES - key_value_words - 1) // row_words
        subgroups = min(max_rows // self.cores.fragment, limits.workgroup_threads // self.cores.subgroup_size)
        if subgroups < columns:
            return PrefillAttentionConfig(rows=4, teams=8).fitted(head_size, limits)
        rows = largest_divisor(self.row_subgroups * self.column_subgroups // columns, subgroups // columns)
        return replace(self, row_subgroups=rows, column_subgroups=columns, padded_head_size=padded)


AttentionConfig = PagedAttentionConfig | PrefillAttentionConfig | DecodeAttentionConfig | MmaAttentionConfig


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig(KernelConfig):
    """The config of wgsl/delta_net.wgsl."""

    columns: int  # of the state, for one workgroup
    lanes: int  # threads for each column; columns * lanes must be at least 128
    chunk: int  # tokens whose inputs are prepared together

    def fitted(self, limits: Limits) -> Self:
        lanes = largest_divisor(self.lanes, limits.workgroup_threads // self.columns)
        threads = self.columns * lanes
        token_bytes = DELTA_TOKEN_BYTES + (F32_BYTES + 1) * self.columns + F32_BYTES * threads
        fixed_bytes = 2 * F32_BYTES * threads + DELTA_ALIGNMENT_BYTES
        chunk = min(self.chunk, 4 * lanes, (limits.workgroup_bytes - fixed_bytes) // token_bytes)
        return replace(self, lanes=lanes, chunk=chunk)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def largest_divisor(number: int, at_most: int) -> int:
    return next(divisor for divisor in range(max(at_most, 1), 0, -1) if number % divisor == 0)
