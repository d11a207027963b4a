"""Which kernel shapes to use for which work. `benchmarks/operations.py --sweep` measures the alternatives."""

from dataclasses import dataclass

from minicpm_runtime.worker.gpu.shapes import AttentionShape, DeltaShape, GemmShape, MatvecShape, largest_divisor
from minicpm_runtime.worker.options import AdapterInfo


@dataclass(frozen=True)
class Split:
    """One way to run attention."""

    shape: AttentionShape
    tile_tokens: int
    workgroups: int  # the context is split until there are about this many


class Tuning:
    """For GPUs. Measured on an H100, where short kernels win: each dispatch loads its code afresh."""

    max_tokens = 1024
    steps_in_flight = 3
    compact_sampler = False
    max_split_rows = 2048  # tokens times splits

    def __init__(self, integer_dots: bool = True) -> None:
        self._integer_dots = integer_dots

    def delta(self, tokens: int, spans: int) -> DeltaShape:
        return DeltaShape(128, 4, 1) if tokens <= 4 * spans else DeltaShape(16, 8, 16)

    def product(self, tokens: int, quads: int, quantised: bool) -> GemmShape | MatvecShape:
        if quantised and self._integer_dots:
            return self._integer_product(tokens, quads)
        tall = quads > 1024
        if tokens <= 2:
            return MatvecShape("float", tokens, 2, 1, 96, 1) if tall else MatvecShape("float", tokens, 1, 1, 288, 1)
        if tokens <= 8 and not tall:
            return MatvecShape("float", 4, 1, 1, 96, 2)
        if tokens <= (64 if tall else 128):
            return MatvecShape("float", 4, 2 if tall else 1, 2, 32, 2)
        if tokens * quads < 256 * 1024:
            return GemmShape("float", 4, 1, 16, 8, 4)
        return GemmShape("float", 8, 2, 16, 8, 1) if tall else GemmShape("float", 8, 1, 16, 8, 2)

    def _integer_product(self, tokens: int, quads: int) -> GemmShape | MatvecShape:
        tall = quads > 1024
        if tokens == 1 and tall:
            return MatvecShape("rounded", 1, 2, 1, 128 if quads > 8192 else 64, 2)
        if tokens == 1:
            return MatvecShape("rounded", 1, 1, 1, 384, 2)
        if tokens == 2:
            return MatvecShape("rounded", 2, 2, 4, 32, 2) if tall else MatvecShape("rounded", 2, 2, 1, 256, 1)
        if tokens > 4 and quads > 8192:
            return MatvecShape("staged", 8, 1, 2, 32, 2)
        if tokens <= 8:
            return MatvecShape("staged", 4, 1, 2, 64, 1)
        if tokens <= (48 if tall else 128):
            return MatvecShape("staged", 4, 1, 2, 32, 2 if tall else 1)
        if tokens * quads < 256 * 1024:
            return GemmShape("staged", 4, 1, 16, 8, 4)
        if quads * tokens >= 512 * 1024 and quads % 512 == 0:
            return GemmShape("staged", 8, 1, 32, 8, 2)
        return GemmShape("staged", 8, 1, 16, 8, 1)

    def attention(self, tokens: int, spans: int, context: int, group: int) -> Split:
        if tokens > 8 * spans:
            return Split(AttentionShape(4, 8, 1, 128, 1), max(1, 32 // group), 264)
        if context <= 512 and tokens <= 4:
            return Split(AttentionShape(1, 1, 32, 16, 2), 1, 1)
        if context <= 256:
            return Split(AttentionShape(1, largest_divisor(group, 2), 16, 16, 4), 1, 1)
        if context <= 1024 and tokens <= 8:
            return Split(AttentionShape(1, 1, 32, 32, 8), 1, 1)
        if tokens * context <= 12_288:
            return Split(AttentionShape(1, largest_divisor(group, 2), 16, 32, 16), 1, 256)
        return Split(AttentionShape(largest_divisor(group, 2), 1, 16, 64, 4), 1, 512)


class SoftwareTuning(Tuning):
    """For an adapter that runs on the CPU, where barriers are dear and loads are cheap only if all threads agree."""

    max_tokens = 128
    steps_in_flight = 1
    compact_sampler = True  # the unrolled one takes it 20 s to compile

    def delta(self, tokens: int, spans: int) -> DeltaShape:
        return DeltaShape(128, 1, 1)

    def product(self, tokens: int, quads: int, quantised: bool) -> GemmShape | MatvecShape:
        return MatvecShape("float", 1 if tokens <= 2 else 8, 2, 8, 1, 1)

    def attention(self, tokens: int, spans: int, context: int, group: int) -> Split:
        return Split(AttentionShape(largest_divisor(group, 4), 1, 1, 64, 1), 1, 1)


def tuning_for(adapter: AdapterInfo) -> Tuning:
    # Metal has no instruction for packed dot products.
    return SoftwareTuning() if adapter.software else Tuning(integer_dots=adapter.backend != "Metal")
