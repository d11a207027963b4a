"""Times each operation of a model by the GPU's timestamps, and whole steps on the host.

    python benchmarks/operations.py MODEL.gguf [--tokens 1 16 2048] [--context 128 8192] [--candidates]

An operation is timed as a chain through all the layers, so that its weights come from memory and not from a cache.
"""

import argparse
import itertools
import time
from pathlib import Path

from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.worker.engine import Engine
from minicpm_runtime.worker.gpu.tuner import Tuner
from minicpm_runtime.worker.step import SLOTS, pages_for

LINEARS = ("qkv", "out", "gate_up", "down")


class Profiler:
    def __init__(self, runner, tuner, bandwidth):
        self.runner, self.tuner = runner, tuner
        self.device = runner.workspace.memory.device
        self.bandwidth = bandwidth

    def microseconds(self, chains):
        """Returns the mean time of one of the chains."""
        commands = [command for chain in chains for command in chain]
        return 1e6 * min(self.device.time_commands(commands) for _ in range(3)) / len(chains)

    def linear_groups(self, step):
        groups = {}
        for name, layer in itertools.product(LINEARS, self.runner.decoder.layers):
            linear = getattr(layer, name)
            bits = "+".join(str(4 * each.format.planes + each.format.high_bits) for each in linear.matrix.shards)
            kind = "delta " if layer.recurrent and name == "qkv" else ""
            groups.setdefault(f"{kind}{name}, {bits} bits", []).append(linear)
        return groups | ({"logits": [self.runner.decoder.head] * 8} if step.num_tokens <= SLOTS else {})

    def linear_rates(self, matrix, tokens, microseconds):
        bandwidth = sum(shard.buffer.size for shard in matrix.shards) / microseconds / 1e3
        rate = 8 * matrix.quads * matrix.width * tokens / microseconds / 1e6
        return f"{bandwidth:5.0f} GB/s ({bandwidth / self.bandwidth:3.0%}) {rate:5.1f} Top/s"

    def profile(self, tokens, context):
        """Prints the times of a decode step of a few sequences, or of one prefill chunk."""
        step = self.tuner.probe(*((tokens, 1) if tokens <= SLOTS else (1, tokens)), context)
        self.tuner.warm_up()
        host, wall = self.steady(step)
        print(f"{tokens} tokens after {context}: {tokens / wall:,.0f} a second, {host * 1e6:,.0f} us on the host")
        model, samples = self.runner.decoder, len(step.samples)
        [shape] = self.runner.upload_step(step)
        commands = model.commands(shape)
        # Timed after the layers, which evict the sampling kernels' code from every cache.
        sampled = commands + self.runner.sampler.commands(samples, False)
        rounds = [(self.microseconds([commands]), self.microseconds([sampled])) for _ in range(3)]
        whole, with_sampling = map(min, zip(*rounds, strict=True))
        print(f"  {'layers and logits':24}{whole:10,.1f} us")
        if tokens <= SLOTS:
            print(f"  {'sampling':24}{with_sampling - whole:10,.1f} us")
        for name, linears in self.linear_groups(step).items():
            taken = self.microseconds([linear.commands(tokens) for linear in linears])
            print(f"  {name:24}{taken:10,.1f} us {self.linear_rates(linears[0].matrix, tokens, taken)}")
        for name, recurrent in (f"attention in {shape.tiling.splits} splits", False), ("delta", True):
            if layers := [layer for layer in model.layers if layer.recurrent == recurrent]:
                print(f"  {name:24}{self.microseconds([layer.mixer_commands(shape) for layer in layers]):10,.1f} us")

    def steady(self, step):
        """Returns the host's time for launching a step, and the time from one to the next."""
        self.runner.launch(step)
        self.runner.collect()
        for span in step.spans:
            span.num_uploaded_pages = len(span.pages)
        count, in_flight, host = 200 if step.num_tokens <= SLOTS else 4, 0, 0
        start = time.perf_counter()
        for _ in range(count):
            if not self.runner.queue.has_room:
                self.runner.collect()
                in_flight -= 1
            host -= time.perf_counter()
            self.runner.launch(step)
            host += time.perf_counter()
            in_flight += 1
        for _ in range(in_flight):
            self.runner.collect()
        return host / count, (time.perf_counter() - start) / count


def show_candidates(work, seconds):
    print(f"{work}:", *(f"{each * 1e6:.1f}" for each in seconds.values()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 2048])
    parser.add_argument("--context", type=int, nargs="+", default=[128])
    parser.add_argument(
        "--candidates", action="store_true", help="tune afresh, and show a layer's time with each config"
    )
    parser.add_argument("--bandwidth", type=float, default=3350, help="the card's GB/s; an H100's if left out")
    options = parser.parse_args()

    start = time.perf_counter()
    engine = Engine.load(GgufFile.open(options.model), EngineOptions())
    held = engine.memory().held_bytes
    print(f"{engine.adapter.name}: loaded in {time.perf_counter() - start:.1f} s, {held / 1e9:.3f} GB", flush=True)
    runner = engine.runner
    pages = max(
        min(tokens, SLOTS) * pages_for(context + tokens) for tokens in options.tokens for context in options.context
    )
    runner.grow_cache(pages)
    tuner = Tuner(runner, pages)
    if options.candidates:
        runner.workspace.tuning.picks.clear()
        tuner.measure(tuner.typical_steps(), show_candidates)
    profiler = Profiler(runner, tuner, options.bandwidth)
    for tokens, context in itertools.product(options.tokens, options.context):
        profiler.profile(tokens, context)


if __name__ == "__main__":
    main()
