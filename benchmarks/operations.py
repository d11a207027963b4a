"""Times each operation of a model on the GPU, and whole steps on the host. With --sweep, tries other shapes too.

    python benchmarks/operations.py MODEL.gguf [--tokens 1 8 1024] [--context 128 8192] [--sweep products delta ...]

An operation is timed as a chain through all the layers, so that its weights come from memory and not from a cache.
"""

import argparse
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from minicpm_runtime.conversation import Sampling
from minicpm_runtime.worker.engine import Engine
from minicpm_runtime.worker.files.gguf_file import GgufFile
from minicpm_runtime.worker.gpu import native
from minicpm_runtime.worker.gpu.attention import tile
from minicpm_runtime.worker.gpu.layer import Extent
from minicpm_runtime.worker.gpu.product import Product
from minicpm_runtime.worker.gpu.shapes import AttentionShape, DeltaShape, GemmShape, MatvecShape
from minicpm_runtime.worker.gpu.tuning import Split
from minicpm_runtime.worker.options import EngineOptions
from minicpm_runtime.worker.step import SLOTS, Choice, Span, Step, pages_for

PRODUCTS = ("qkv", "out", "gate_up", "down")
SAMPLED = Sampling(temperature=1.0, top_k=40, top_p=0.95)


def matvec_shapes(tokens, quantised):
    if tokens == 1:
        teams = [(1, 32), (1, 64), (1, 128), (1, 256), (1, 384), (2, 32), (2, 64), (2, 128), (4, 32)]
        sizes = [(1, q, *team, u) for q in (1, 2, 4) for team in teams for u in (1, 2, 3) if q * u <= 4]
    else:
        teams = [(1, 64), (1, 128), (1, 256), (2, 32), (2, 64), (4, 16), (4, 32), (4, 64)]
        tiles = [(t, q) for t in (2, 4, 8) for q in (1, 2) if min(tokens, 8) // 2 <= t <= tokens]
        sizes = [(*tile, *team, u) for tile in tiles for team in teams for u in (1, 2)]
    kinds = ["rounded"] * (tokens <= 4) + ["staged"] * (tokens > 1) if quantised else ["float"]
    return [MatvecShape(kind, *size) for kind in kinds for size in sizes]


def gemm_shapes(tokens, quantised):
    if tokens <= 256:
        tiles = [(t, 1, r, c) for t in (2, 4, 8) for r in (8, 16) for c in (8, 16) if t * c <= tokens]
    else:
        tiles = [(8, 2, 16, 16), (8, 2, 16, 8), (8, 2, 8, 16), (8, 1, 32, 8), (8, 1, 16, 8), (8, 1, 16, 16)]
        tiles += [(16, 1, 32, 8), (16, 1, 32, 4), (16, 1, 16, 8), (4, 2, 16, 16), (4, 1, 16, 16), (8, 2, 8, 8)]
    return [GemmShape("staged" if quantised else "float", *each, depth) for each in tiles for depth in (1, 2, 4)]


def attention_ways(tokens, group):
    if tokens > SLOTS:
        shapes = [(8, b, 1, k, u) for b in (4, 8, 16) for k in (32, 64, 128) for u in (1, 2)] + [
            (4, 16, 1, 64, 2),
            (4, 8, 1, 128, 1),
            (4, 16, 1, 128, 2),
        ]
        counts = (256, 512, 1024, 2048)
        return [Split(AttentionShape(*s), max(1, s[0] * s[1] // group), n) for s in shapes for n in counts]
    rows = [(1, 1), (1, 2), (1, 8), (2, 1), (2, 4), (4, 1), (4, 2)]
    shapes = [(r, b, t // b, k, u) for r, b in rows for t in (16, 32) for k in (16, 32, 64) for u in (2, 4, 16 // r)]
    return [Split(AttentionShape(*s), 1, n) for s in shapes for n in (1, 128, 256, 512)]


def delta_shapes(tokens):
    if tokens <= SLOTS:
        return [DeltaShape(128, lanes, 1) for lanes in (1, 2, 4, 8)] + [DeltaShape(16, 8, 1), DeltaShape(32, 8, 1)]
    sizes = [(8, 16), (16, 8), (16, 16), (32, 4), (32, 8), (64, 2), (64, 4), (128, 2), (128, 4)]
    return [DeltaShape(*size, chunk) for size in sizes for chunk in (4, 8, 16)]


class Profiler:
    def __init__(self, engine, shown):
        self.shown = shown
        self.runner = engine.runner
        self.workspace = engine.runner.workspace
        self.layers = engine.runner.model.layers
        self.attending = [layer for layer in self.layers if not layer.recurrent]
        self.recurring = [layer for layer in self.layers if layer.recurrent]
        self.device = self.workspace.memory.device.wgpu

    def step(self, tokens, context):
        """One token for each of a few sequences, or one chunk of a prompt. It is run, so that its buffers are set."""
        sequences, length = (tokens, 1) if tokens <= SLOTS else (1, tokens)
        self.chain = 200 if tokens <= SLOTS else 8  # dispatches in a submission
        pages = pages_for(context + length)
        self.runner.grow_cache(sequences * pages)
        own_pages = [list(range(slot * pages, (slot + 1) * pages)) for slot in range(sequences)]
        ids = list(range(300, 300 + length))
        step = Step([Span(slot, context, ids, own_pages[slot], 0, Choice(SAMPLED, slot)) for slot in range(sequences)])
        if self.recurring:
            self.runner.grow_cache(2 * sequences, recurrent=True)
            for span in step.spans:
                span.cells = {span.position: 2 * span.slot, span.end: 2 * span.slot + 1}
        self.runner.launch(step)
        self.runner.collect()
        for span in step.spans:
            span.known_pages = pages
        return step

    def extent(self, step):
        return Extent(step.tokens, len(step.spans), len(step.spans), tile(self.workspace, step)[0])

    def seconds(self, commands):
        """From one submission's end to a later one's, which leaves out the host's part."""
        commands = commands * max(1, self.chain // len(commands))
        buffers = [native.finish(native.record(self.device, commands)) for _ in range(4)]
        first, *_, last = [native.submit(self.device, each) for each in buffers]
        native.wait(self.device, first)
        start = time.perf_counter()
        native.wait(self.device, last)
        return (time.perf_counter() - start) / 3 / len(commands)

    def each(self, chains):
        """The seconds that one of the chains takes."""
        commands = [command for chain in chains for command in chain]
        return self.seconds(commands) * len(commands) / len(chains)

    def product_groups(self, tokens):
        groups = {}
        for name, layer in itertools.product(PRODUCTS, self.layers):
            product = getattr(layer, name)
            formats = "+".join(str(4 * each.format.planes + each.format.high_bits) for each in product.matrix.pieces)
            kind = "delta " if layer.recurrent and name == "qkv" else ""
            groups.setdefault(f"{kind}{name}/{formats}", []).append(product)
        return groups | ({"head": [self.runner.model.head]} if tokens <= SLOTS else {})

    def profile(self, tokens, context):
        step = self.step(tokens, context)
        warm = time.perf_counter() + 0.5  # an idle GPU takes this long to raise its clocks
        while time.perf_counter() < warm:
            self.steady(step)
        extent = self.extent(step)
        parts = []
        for name, products in self.product_groups(tokens).items():
            seconds = self.each([product.commands(tokens) for product in products])
            matrix = products[0].matrix
            if tokens <= SLOTS:
                rate = f"{sum(piece.buffer.size for piece in matrix.pieces) / seconds / 1e9:.0f} GB/s"
            else:
                rate = f"{8 * matrix.quads * matrix.width * tokens / seconds / 1e12:.0f} Top/s"
            parts.append(f"{name} {seconds * 1e6:.1f} ({rate})")
        for name, layers in (f"attention/{extent.tiling.splits}", self.attending), ("delta", self.recurring):
            if layers:
                parts.append(f"{name} {self.each([layer.mixer_commands(extent) for layer in layers]) * 1e6:.1f}")
        sampling = self.each([self.runner.sampler.commands(len(step.spans), False)])
        parts.append(f"sampling {sampling * 1e6:.1f}")
        whole = self.each([self.runner.model.commands(extent)])
        host, wall = self.steady(step)
        print(f"{tokens} tokens after {context}: GPU {whole * 1e6:.0f} us, launch {host * 1e6:.0f} us, ", end="")
        print(f"{tokens / wall:.0f} tokens/s\n    us: {', '.join(parts)}", flush=True)

    def steady(self, step):
        count = 60 if step.tokens <= SLOTS else 4
        host = in_flight = 0
        start = time.perf_counter()
        for _ in range(count):
            if not self.runner.flight.has_room:
                self.runner.collect()
                in_flight -= 1
            host -= time.perf_counter()
            self.runner.launch(step)
            host += time.perf_counter()
            in_flight += 1
        for _ in range(in_flight):
            self.runner.collect()
        return host / count, (time.perf_counter() - start) / count

    def sweep_products(self, tokens, context):
        extent = self.extent(self.step(tokens, context))
        for name in PRODUCTS:
            products = [getattr(layer, name) for layer in self.layers]
            matrix = products[0].matrix
            shapes = matvec_shapes(tokens, matrix.quantised) if tokens <= 128 else []
            shapes += gemm_shapes(tokens, matrix.quantised) if tokens > SLOTS else []
            shapes = {shape.fitted(matrix.width, self.workspace.limits) for shape in shapes}
            kinds = {tuple(piece.format for piece in each.matrix.pieces): each for each in products}.values()
            with ThreadPoolExecutor() as pool:
                list(
                    pool.map(lambda pair: Product.commands(pair[0], tokens, pair[1]), itertools.product(kinds, shapes))
                )
            times = {}
            for shape in shapes:
                for product in products:
                    product.commands = partial(Product.commands, product, shape=shape)
                times[shape] = self.layer_seconds(extent, self.layers)
            self.report(f"{name} x{tokens}", {tuple(vars(shape).values()): each for shape, each in times.items()})
            for product in products:
                del product.commands

    def layer_seconds(self, extent, layers):
        """Shapes are compared within whole layers, since a long kernel also pays for being loaded each time."""
        layers = layers[2 : 14 if extent.tokens <= 128 else 6] or layers
        return self.each([layer.commands(extent) for layer in layers])

    def sweep_attention(self, tokens, context):
        config, tuning = self.workspace.config, self.workspace.tuning
        step = self.step(tokens, context)
        tilings = {}
        for way in attention_ways(tokens, config.heads // config.kv_heads):
            tuning.attention = lambda *_, way=way: way
            tilings.setdefault(tile(self.workspace, step)[0], way)
        with ThreadPoolExecutor() as pool:
            by_shape = {tiling.shape: tiling for tiling in tilings}
            list(pool.map(partial(self.attending[0].attention.commands, tokens), by_shape.values()))
        times = {}
        for tiling, way in tilings.items():
            tuning.attention = lambda *_, way=way: way
            self.runner.describe(step)
            label = (*vars(tiling.shape).values(), f"{way.workgroups}/{tiling.splits}")
            times[label] = self.layer_seconds(self.extent(step), self.attending)
        del tuning.attention
        self.report(f"attention x{tokens} after {context}", times)

    def sweep_delta(self, tokens):
        extent, tuning = self.extent(self.step(tokens, 0)), self.workspace.tuning
        shapes = {shape.fitted(self.workspace.limits) for shape in delta_shapes(tokens)}
        with ThreadPoolExecutor() as pool:
            list(pool.map(partial(self.recurring[0].mixer_commands, extent), shapes))
        times = {}
        for shape in shapes:
            tuning.delta = lambda *_, shape=shape: shape
            times[tuple(vars(shape).values())] = self.layer_seconds(extent, self.recurring)
        del tuning.delta
        self.report(f"delta x{tokens}", times)

    def report(self, title, times):
        best = sorted(times, key=times.get)[: self.shown]
        print(f"{title}:", *(f"{','.join(map(str, shape))}={times[shape] * 1e6:.1f} " for shape in best), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 16, 64, 1024])
    parser.add_argument("--context", type=int, nargs="+", default=[128])
    parser.add_argument("--sweep", choices=["products", "attention", "delta"], nargs="+", default=[])
    parser.add_argument("--show", type=int, default=5, help="how many shapes of a sweep to list")
    options = parser.parse_args()

    start = time.perf_counter()
    engine = Engine.load(GgufFile.open(options.model), EngineOptions())
    held = engine.memory().held_bytes
    print(f"{engine.adapter.name}: loaded in {time.perf_counter() - start:.1f} s, {held / 1e9:.2f} GB", flush=True)
    profiler = Profiler(engine, options.show)
    for tokens in options.tokens:
        for context in options.context:
            profiler.profile(tokens, context)
            if "attention" in options.sweep:
                profiler.sweep_attention(tokens, context)
        if "delta" in options.sweep:
            profiler.sweep_delta(tokens)
        if "products" in options.sweep:
            profiler.sweep_products(tokens, options.context[0])


if __name__ == "__main__":
    main()
