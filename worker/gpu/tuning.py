"""How work is shared out among threads. These choices change speed, and results only by rounding."""

import math
from dataclasses import asdict, dataclass, replace

from minicpm_runtime.worker.gpu.device import Limits


@dataclass(frozen=True)
class Shape:
    def constants(self) -> dict[str, int]:
        return {name.upper(): value for name, value in asdict(self).items()}


@dataclass(frozen=True)
class MatvecShape(Shape):
    """See wgsl/matvec.wgsl."""

    tokens: int
    quads: int
    teams: int
    lanes: int
    unroll: int = 1

    def fitted(self, width: int, limits: Limits) -> "MatvecShape":
        octets = width // 8
        sums = self.tokens * self.quads + (self.tokens + 3) // 4
        threads = min(limits.workgroup_threads, limits.workgroup_bytes // (16 * sums) - self.teams)
        lanes = largest_divisor(octets, min(self.lanes, threads // self.teams))
        if lanes < self.tokens * self.quads:  # too few to finish a product each
            return replace(self, teams=32, lanes=1, unroll=1)
        return replace(self, lanes=lanes, unroll=largest_divisor(octets // lanes, self.unroll))

    def constants(self) -> dict[str, int]:
        sums = self.tokens * self.quads
        fan = (
            self.lanes
            if self.lanes <= 16
            else largest_divisor(self.lanes, min(self.lanes // sums, math.isqrt(self.lanes)))
        )
        return super().constants() | {"FAN": fan}


@dataclass(frozen=True)
class GemmShape(Shape):
    """See wgsl/gemm.wgsl."""

    tokens: int
    quads: int
    row_threads: int
    token_threads: int
    depth: int

    def fitted(self, blocks: int, limits: Limits) -> "GemmShape":
        block_bytes = 144 * self.quads * self.row_threads + 40 * self.tokens * self.token_threads + 96
        return replace(self, depth=largest_divisor(blocks, min(self.depth, limits.workgroup_bytes // block_bytes)))


@dataclass(frozen=True)
class AttentionShape(Shape):
    """See wgsl/attention.wgsl."""

    rows: int
    bands: int
    slices: int
    keys: int
    unroll: int

    def fitted(self, head_size: int, limits: Limits) -> "AttentionShape":
        lanes = head_size // 8
        keys = max(16, lanes, min(self.keys, 4 * lanes))
        team_bytes = 4 * (self.rows * (keys + lanes) + head_size + 34)
        teams = min(limits.workgroup_threads // lanes, limits.workgroup_bytes // team_bytes)
        bands = largest_divisor(self.bands, teams)
        slices = largest_divisor(self.slices, teams // bands)
        return AttentionShape(self.rows, bands, slices, keys, min(self.unroll, lanes))


@dataclass(frozen=True)
class Split:
    """One way to run attention: its shape, how many tokens attend together, and how many keys a workgroup takes."""

    shape: AttentionShape
    tile_tokens: int
    workgroups: int  # the context is split until there are about this many


class Tuning:
    """For GPUs."""

    max_tokens = 1024
    steps_in_flight = 3
    max_split_rows = 2048  # tokens times splits

    def matvec(self, tokens: int, quads: int, width: int) -> MatvecShape:
        if tokens == 1:
            return MatvecShape(1, 2 if quads > 1024 else 1, 1, 128, 2)
        if tokens <= 4:
            return MatvecShape(2 if tokens == 2 else 4, 2, 1, 128, 1)
        return MatvecShape(8, 2, 1, 64, 1)

    def gemm(self, tokens: int, quads: int, quantised: bool) -> GemmShape | None:
        """None where the mat-vec is quicker."""
        if tokens <= 32:
            return None
        if tokens * quads < 1024 * 256:
            return GemmShape(4, 1, 16, 8, 4)
        return GemmShape(8, 2, 16, 16, 2)

    def attention(self, tokens: int, spans: int, context: int, group: int) -> Split:
        if tokens > 8 * spans:
            return Split(AttentionShape(8, 8, 1, 64, 2), max(1, 64 // group), 512)
        if tokens * context <= 4096:
            return Split(AttentionShape(1, 1, 16, 16, 16), 1, 128)
        return Split(AttentionShape(min(group, 4), 1, 8, 32, 4), 1, 512)


class SoftwareTuning(Tuning):
    """For an adapter that runs on the CPU, where barriers are dear and loads are cheap only if all threads agree."""

    max_tokens = 128
    steps_in_flight = 1

    def matvec(self, tokens: int, quads: int, width: int) -> MatvecShape:
        return MatvecShape(1 if tokens <= 2 else 8, 1, 16, 1)

    def gemm(self, tokens: int, quads: int, quantised: bool) -> GemmShape | None:
        return None

    def attention(self, tokens: int, spans: int, context: int, group: int) -> Split:
        return Split(AttentionShape(largest_divisor(group, 4), 1, 1, 32, 1), 1, 1)


def largest_divisor(number: int, at_most: int) -> int:
    return next(divisor for divisor in range(max(at_most, 1), 0, -1) if number % divisor == 0)
