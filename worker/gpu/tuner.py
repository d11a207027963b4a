"""Autotuning: times a Tuning's candidates on this adapter, and caches the fastest on disk."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from contextlib import nullcontext, suppress
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

import msgspec

from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.core.home import home, write_atomically
from minicpm_runtime.worker.background import in_background
from minicpm_runtime.worker.cost_model import StepCostModel
from minicpm_runtime.worker.gpu.device import KernelError
from minicpm_runtime.worker.gpu.layer import Layer
from minicpm_runtime.worker.gpu.runner import Runner
from minicpm_runtime.worker.gpu.tuning import Candidates, Picks, override_picks
from minicpm_runtime.worker.gpu.webgpu.implementation import Command
from minicpm_runtime.worker.state_checkpoints import STATE_SLOTS_PER_SEQUENCE
from minicpm_runtime.worker.step import SLOTS, SamplingParams, Span, Step, pages_for

SAMPLED = Sampling(temperature=1.0, top_k=40, top_p=0.95)
CONTEXTS = (128, 700, 2500, 8200, 30_000)
# Sequences, and the tokens of each.
BATCHES = ((1, 1), (4, 1), (16, 1), (32, 1), (1, 4), (1, 8), (1, 16), (1, 48), (1, 512))
TIMED_LAYERS = 8  # so that weights come from memory and not from a cache; a long step needs half as many
SHORT_STEP_TOKENS = 128
ROUNDS = 2
MIN_SPEEDUP = 1.004  # a smaller one may be noise
WARM_UP_SECONDS = 1
BUSY_SECONDS = 0.004  # the least that is timed at once, or the GPU's clocks would fall again
COMPILING_THREADS = 8  # each holds a driver's compiler in memory
PROGRESS_SECONDS = 0.2

Report = Callable[[str, dict[object, float]], None]  # a workload, and a layer's seconds with each candidate


class Tuner:
    """Tunes and compiles a runner's kernels before it serves anything. `on_progress` is called often, and may raise."""

    def __init__(self, runner: Runner, cache_pages: int, on_progress: Callable[[], None] = lambda: None) -> None:
        self._runner = runner
        self._layers = runner.decoder.layers
        self._workspace = runner.workspace
        self._device = runner.workspace.memory.device
        self._picks = runner.workspace.tuning.picks
        self._cache_pages = cache_pages
        self._on_progress = on_progress

    def prepare(self) -> None:
        """Measures the workloads that have no cached pick, and compiles the kernels of typical steps."""
        self._picks |= self._load()
        if self._device.has_timestamps:
            if not self.measure(self.typical_steps()):
                return
            self._save()
            self._free_candidates()
        self._compile((step, {}) for step in self.typical_steps())

    def typical_steps(self) -> list[Step]:
        most, window = self._workspace.max_tokens, self._workspace.config.context_window
        sizes = [(1, 1 << power, CONTEXTS[0]) for power in range(most.bit_length())]
        sizes += [(*batch, context) for context in CONTEXTS for batch in BATCHES]
        return [self.probe(*size) for size in sizes if size[1] <= min(most, window - size[2])]

    def probe(self, sequences: int, tokens: int, position: int) -> Step:
        """Returns a dummy step, which overwrites part of the KV cache. A short span is treated as a draft."""
        pages = pages_for(position + tokens)
        drafted = tokens - 1 if sequences * tokens <= SLOTS else 0
        step = Step()
        for slot in range(sequences):
            own = [page % self._cache_pages for page in range(slot * pages, (slot + 1) * pages)]
            span = Span(slot, position, range(tokens), own, 0, SamplingParams(SAMPLED, slot), num_draft_tokens=drafted)
            if any(layer.recurrent for layer in self._layers):
                span.state_slots = {
                    position: slot % STATE_SLOTS_PER_SEQUENCE,
                    span.end: (slot + 1) % STATE_SLOTS_PER_SEQUENCE,
                }
            step.spans.append(span)
        return step

    def measure(self, steps: Sequence[Step], report: Report = lambda *_: None) -> bool:
        """Picks a candidate for each new workload, and says whether there was one. Short steps must come first."""
        new = self._compile((step, {}) for step in steps)
        if not any(new):
            return False
        self._compile(
            (step, dict.fromkeys(candidates, index))
            for step, candidates in zip(steps, new, strict=True)
            for index in range(1, max(map(len, candidates.values()), default=0))
        )
        self.warm_up()
        cost_model, clock = StepCostModel(self._workspace.config, self._workspace.max_tokens), 0.0
        for step, candidates in zip(steps, new, strict=True):
            self._on_progress()
            if step.num_tokens > cost_model.chunk_tokens(step.spans[0].position):
                continue  # too long for this GPU
            cost_model.on_launch(step, clock)
            clock += self._layer_seconds(step, {}) * len(self._layers)
            cost_model.on_done(clock)
            for workload in [workload for workload in candidates if workload not in self._picks]:
                report(
                    workload,
                    dict(zip(candidates[workload], self._pick(step, workload, len(candidates[workload])), strict=True)),
                )
        self._picks |= {workload: 0 for candidates in new for workload in candidates if workload not in self._picks}
        return True

    def warm_up(self) -> None:
        """Keeps the GPU busy for a while, since an idle one lowers its clocks."""
        commands = self._commands(self.probe(8, 1, 0), self._layers[:TIMED_LAYERS], {})
        warm = time.perf_counter() + WARM_UP_SECONDS
        while time.perf_counter() < warm:
            self._device.run(commands * 4)
            self._device.time_commands(commands)

    def _pick(self, step: Step, workload: str, candidates: int) -> list[float]:
        rounds = [[self._layer_seconds(step, {workload: index}) for index in range(candidates)] for _ in range(ROUNDS)]
        seconds = [min(each) for each in zip(*rounds, strict=True)]
        self._picks[workload] = seconds.index(min(seconds)) if seconds[0] > MIN_SPEEDUP * min(seconds) else 0
        return seconds

    def _layer_seconds(self, step: Step, trial: Picks) -> float:
        """Times one layer. Candidates are compared in whole layers, so that the cost of loading their code counts."""
        count = TIMED_LAYERS if step.num_tokens <= SHORT_STEP_TOKENS else TIMED_LAYERS // 2
        layers = self._layers[max(0, len(self._layers) - count) // 2 :][:count]
        try:
            commands = self._commands(step, layers, trial)
        except KernelError:
            return math.inf
        seconds = self._device.time_commands(commands)
        if repeats := int(BUSY_SECONDS / max(seconds, BUSY_SECONDS / 16)):
            seconds = self._device.time_commands(commands * repeats) / repeats
        return seconds / len(layers)

    def _commands(self, step: Step, layers: list[Layer], trial: Picks) -> list[Command]:
        with override_picks(trial):
            [shape] = self._runner.upload_step(step)
            return self._runner.decoder.commands(shape, layers)

    def _compile(self, trials: Iterable[tuple[Step, Picks]]) -> list[Candidates]:
        """Compiles each trial's kernels in parallel, and returns its workloads that have no pick yet."""
        waiting = list(enumerate(trials))
        new, remaining = [Candidates() for _ in waiting], iter(waiting)

        def compile_some() -> None:
            for index, (step, trial) in remaining:
                # A candidate that the adapter cannot compile is skipped, and is no error.
                with override_picks(trial) as seen, suppress(KernelError) if trial else nullcontext():
                    self._runner.compile(step)
                new[index] = {
                    workload: candidates for workload, candidates in seen.items() if workload not in self._picks
                }

        threads = [in_background(compile_some) for _ in range(COMPILING_THREADS)]
        try:
            while wait(threads, PROGRESS_SECONDS).not_done:
                self._on_progress()
        finally:
            waiting.clear()
            wait(threads)
        for thread in threads:
            thread.result()
        return new

    def _free_candidates(self) -> None:
        """Drops the compiled kernels, since each holds host memory and most will never run again."""
        self._device.forget_kernels()
        self._runner.decoder.head.drop_kernels()
        for layer in self._layers:
            layer.drop_kernels()

    def _save(self) -> None:
        with suppress(ConfigError, OSError):
            self._cache_path().parent.mkdir(exist_ok=True)
            # Another worker may have added picks meanwhile.
            write_atomically(self._cache_path(), msgspec.json.encode(self._load() | self._picks))

    def _load(self) -> Picks:
        with suppress(ConfigError, OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._cache_path().read_bytes(), type=Picks)
        return {}

    def _cache_path(self) -> Path:
        """Returns the file of cached picks, named by a digest of the adapter, driver, kernels and candidates."""
        sources = [*files("minicpm_runtime.wgsl").iterdir(), files("minicpm_runtime.worker.gpu") / "tuning.py"]
        texts = sorted(each.read_bytes() for each in sources if each.is_file())
        digest = sha256(b"".join([repr(dict(self._device.adapter.handle.info)).encode(), *texts]))
        return home() / "tuning" / f"{digest.hexdigest()[:16]}.json"
