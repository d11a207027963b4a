"""How a kernel shares out its work among threads. Each kernel's source explains its fields."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Literal, Self

from minicpm_runtime.worker.gpu.device import Limits
from minicpm_runtime.worker.step import PAGE_TOKENS

Arithmetic = Literal["float", "rounded", "staged"]  # names a wgsl/arithmetic_*.wgsl file
MAX_ATTENTION_THREADS = 512  # with more, each has too few registers for a page of values


@dataclass(frozen=True)
class Shape:
    def parameters(self) -> dict[str, object]:
        return {name.upper() if isinstance(value, int) else name: value for name, value in asdict(self).items()}


@dataclass(frozen=True)
class MatvecShape(Shape):
    arithmetic: Arithmetic
    tokens: int
    quads: int
    teams: int
    lanes: int
    unroll: int

    def fitted(self, width: int, limits: Limits) -> Self:
        parts = width // (32 if self.arithmetic == "staged" else 8)
        sums = self.tokens * self.quads + (self.tokens + 3) // 4
        threads = min(limits.workgroup_threads, limits.workgroup_bytes // (16 * sums) - self.teams)
        lanes = largest_divisor(parts, min(self.lanes, threads // self.teams))
        return replace(self, lanes=lanes, unroll=largest_divisor(parts // lanes, self.unroll))

    def parameters(self) -> dict[str, object]:
        # Many lanes are summed in two rounds of about equal length.
        fan = min(self.lanes // (self.tokens * self.quads), math.isqrt(self.lanes))
        return super().parameters() | {"FAN": self.lanes if self.lanes <= 16 else largest_divisor(self.lanes, fan)}


@dataclass(frozen=True)
class GemmShape(Shape):
    arithmetic: Arithmetic
    tokens: int
    quads: int
    row_threads: int
    token_threads: int
    depth: int

    def fitted(self, width: int, limits: Limits) -> Self:
        blocks = width // (32 if self.arithmetic == "staged" else 8)
        block_bytes = 160 * self.quads * self.row_threads + 40 * self.tokens * self.token_threads + 96
        return replace(self, depth=largest_divisor(blocks, min(self.depth, limits.workgroup_bytes // block_bytes)))


ProductShape = MatvecShape | GemmShape


@dataclass(frozen=True)
class AttentionShape(Shape):
    rows: int
    bands: int
    slices: int
    keys: int
    unroll: int

    kernel = "attention"

    @property
    def workgroup_rows(self) -> int:
        return self.bands * self.rows

    def round_keys(self, head_size: int) -> int:
        return self.slices * self.keys

    def fitted(self, head_size: int, limits: Limits) -> Self:
        lanes = head_size // 8
        keys = max(16, lanes, min(self.keys, 8 * lanes))
        team_bytes = 4 * (self.rows * (keys + lanes + head_size + 2) + 32)
        teams = min(min(limits.workgroup_threads, MAX_ATTENTION_THREADS) // lanes, limits.workgroup_bytes // team_bytes)
        bands = largest_divisor(self.bands, teams)
        slices = largest_divisor(self.slices, teams // bands)
        return replace(self, bands=bands, slices=slices, keys=keys, unroll=min(self.unroll, lanes))


@dataclass(frozen=True)
class PromptAttentionShape(Shape):
    rows: int
    teams: int

    kernel = "prompt_attention"

    @property
    def workgroup_rows(self) -> int:
        return self.teams * self.rows

    def round_keys(self, head_size: int) -> int:
        return head_size

    def fitted(self, head_size: int, limits: Limits) -> Self | AttentionShape:
        lanes = head_size // 8
        fitting = (limits.workgroup_bytes // (8 * lanes) - 8 - head_size) // self.rows
        teams = largest_divisor(lanes, min(self.teams, fitting, limits.workgroup_threads // lanes))
        if lanes < 8 or teams < 4:
            return AttentionShape(4, self.workgroup_rows // 4, 1, 128, 1).fitted(head_size, limits)
        return replace(self, teams=teams)


@dataclass(frozen=True)
class LongAttentionShape(Shape):
    rows: int
    teams: int

    kernel = "long_attention"

    @property
    def workgroup_rows(self) -> int:
        return self.rows

    def round_keys(self, head_size: int) -> int:
        return PAGE_TOKENS

    def fitted(self, head_size: int, limits: Limits) -> Self:
        lanes, rows = head_size // 4, min(self.rows, head_size // 16)
        fitting = (limits.workgroup_bytes // (16 * rows) - lanes) // (lanes + 10)
        return replace(self, rows=rows, teams=min(self.teams, fitting, limits.workgroup_threads // lanes))


AnyAttentionShape = AttentionShape | PromptAttentionShape | LongAttentionShape


@dataclass(frozen=True)
class DeltaShape(Shape):
    columns: int
    lanes: int  # with the columns, 128 threads or more
    chunk: int

    def fitted(self, limits: Limits) -> Self:
        lanes = largest_divisor(self.lanes, limits.workgroup_threads // self.columns)
        threads = self.columns * lanes
        token_bytes = 1064 + 5 * self.columns + 4 * threads
        chunk = min(self.chunk, 4 * lanes, (limits.workgroup_bytes - 8 * threads - 64) // token_bytes)
        return replace(self, lanes=lanes, chunk=chunk)


def largest_divisor(number: int, at_most: int) -> int:
    return next(divisor for divisor in range(max(at_most, 1), 0, -1) if number % divisor == 0)
