"""Measures which of a Tuning's candidates are quickest on this adapter, and remembers them."""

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
from minicpm_runtime.worker.gpu.device import KernelError
from minicpm_runtime.worker.gpu.layer import Layer
from minicpm_runtime.worker.gpu.native import Command
from minicpm_runtime.worker.gpu.runner import Runner
from minicpm_runtime.worker.gpu.tuning import Offers, Picks, trying
from minicpm_runtime.worker.pace import Pace
from minicpm_runtime.worker.state_trail import CELLS_PER_SEQUENCE
from minicpm_runtime.worker.step import SLOTS, Choice, Span, Step, pages_for

SAMPLED = Sampling(temperature=1.0, top_k=40, top_p=0.95)
CONTEXTS = (128, 700, 2500, 8200, 30_000)
BATCHES = ((1, 1), (4, 1), (16, 1), (1, 4), (1, 8), (1, 16), (1, 48), (1, 512))  # sequences, and the tokens of each
TIMED_LAYERS = 8  # so that weights come from memory and not from a cache; a long step needs half as many
ROUNDS = 2
LEAST_GAIN = 1.004  # a smaller one may be noise
WARM_UP_SECONDS = 1
BUSY_SECONDS = 0.004  # the least that is timed at once, or the GPU's clocks would fall again
COMPILING_THREADS = 8  # each holds a driver's compiler in memory
PROGRESS_SECONDS = 0.2

Report = Callable[[str, dict[object, float]], None]  # a kind of work, and a layer's seconds with each candidate


class Tuner:
    """For a runner that has served nothing yet. `on_progress` is called often, and may raise."""

    def __init__(self, runner: Runner, cache_pages: int, on_progress: Callable[[], None] = lambda: None) -> None:
        self._runner = runner
        self._layers = runner.model.layers
        self._workspace = runner.workspace
        self._device = runner.workspace.memory.device
        self._picks = runner.workspace.tuning.picks
        self._cache_pages = cache_pages
        self._on_progress = on_progress

    def prepare(self) -> None:
        """Compiles the kernels of typical steps, after measuring whatever this adapter has not yet been tried on."""
        self._picks |= self._remembered()
        if self._device.has_clock:
            if not self.measure(self.typical_steps()):
                return
            self._remember()
            self._free_candidates()
        self._compile((step, {}) for step in self.typical_steps())

    def typical_steps(self) -> list[Step]:
        most, window = self._workspace.max_tokens, self._workspace.config.context
        sizes = [(1, 1 << power, CONTEXTS[0]) for power in range(most.bit_length())]
        sizes += [(*batch, context) for context in CONTEXTS for batch in BATCHES]
        return [self.probe(*size) for size in sizes if size[1] <= min(most, window - size[2])]

    def probe(self, sequences: int, tokens: int, position: int) -> Step:
        """A step that stays inside the cache, and overwrites it. Few tokens are a draft, with a choice after each."""
        pages = pages_for(position + tokens)
        drafted = tokens - 1 if sequences * tokens <= SLOTS else 0
        step = Step()
        for slot in range(sequences):
            own = [page % self._cache_pages for page in range(slot * pages, (slot + 1) * pages)]
            span = Span(slot, position, range(tokens), own, 0, Choice(SAMPLED, slot), drafted=drafted)
            if any(layer.recurrent for layer in self._layers):
                span.cells = {position: slot % CELLS_PER_SEQUENCE, span.end: (slot + 1) % CELLS_PER_SEQUENCE}
            step.spans.append(span)
        return step

    def measure(self, steps: Sequence[Step], report: Report = lambda *_: None) -> bool:
        """Picks for each kind of work that is new, if there is any. Short steps must come before long ones."""
        new = self._compile((step, {}) for step in steps)
        if not any(new):
            return False
        self._compile(
            (step, dict.fromkeys(offers, index))
            for step, offers in zip(steps, new, strict=True)
            for index in range(1, max(map(len, offers.values()), default=0))
        )
        self.warm_up()
        pace, clock = Pace(self._workspace.config, self._workspace.max_tokens), 0.0
        for step, offers in zip(steps, new, strict=True):
            self._on_progress()
            if step.tokens > pace.chunk_tokens(step.spans[0].position):
                continue  # too long for this GPU
            pace.launched(step, clock)
            clock += self._layer_seconds(step, {}) * len(self._layers)
            pace.done(clock)
            for work in [work for work in offers if work not in self._picks]:
                report(work, dict(zip(offers[work], self._pick(step, work, len(offers[work])), strict=True)))
        self._picks |= {work: 0 for offers in new for work in offers if work not in self._picks}
        return True

    def warm_up(self) -> None:
        """An idle GPU lowers its clocks, and raises them only after a spell of steady work."""
        commands = self._commands(self.probe(8, 1, 0), self._layers[:TIMED_LAYERS], {})
        warm = time.perf_counter() + WARM_UP_SECONDS
        while time.perf_counter() < warm:
            self._device.run(commands * 4)
            self._device.seconds(commands)

    def _pick(self, step: Step, work: str, candidates: int) -> list[float]:
        rounds = [[self._layer_seconds(step, {work: index}) for index in range(candidates)] for _ in range(ROUNDS)]
        seconds = [min(each) for each in zip(*rounds, strict=True)]
        self._picks[work] = seconds.index(min(seconds)) if seconds[0] > LEAST_GAIN * min(seconds) else 0
        return seconds

    def _layer_seconds(self, step: Step, trial: Picks) -> float:
        """Candidates are compared within whole layers, since a long kernel also pays for being loaded each time."""
        count = TIMED_LAYERS if step.tokens <= 128 else TIMED_LAYERS // 2
        layers = self._layers[max(0, len(self._layers) - count) // 2 :][:count]
        try:
            commands = self._commands(step, layers, trial)
        except KernelError:
            return math.inf
        seconds = self._device.seconds(commands)
        if repeats := int(BUSY_SECONDS / max(seconds, BUSY_SECONDS / 16)):
            seconds = self._device.seconds(commands * repeats) / repeats
        return seconds / len(layers)

    def _commands(self, step: Step, layers: list[Layer], trial: Picks) -> list[Command]:
        with trying(trial):
            [extent] = self._runner.describe(step)
            return self._runner.model.commands(extent, layers)

    def _compile(self, trials: Iterable[tuple[Step, Picks]]) -> list[Offers]:
        """Gives, for each trial, its kinds of work that have no pick yet."""
        waiting = list(enumerate(trials))
        new, remaining = [Offers() for _ in waiting], iter(waiting)

        def compile_some() -> None:
            for index, (step, trial) in remaining:
                # A candidate that the adapter cannot compile is only never picked.
                with trying(trial) as offered, suppress(KernelError) if trial else nullcontext():
                    self._runner.prepare(step)
                new[index] = {work: candidates for work, candidates in offered.items() if work not in self._picks}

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
        """Each compiled kernel holds host memory, and most will never run again."""
        self._device.forget_kernels()
        self._runner.model.head.forget_shapes()
        for layer in self._layers:
            layer.forget_shapes()

    def _remember(self) -> None:
        with suppress(ConfigError, OSError):
            self._memo().parent.mkdir(exist_ok=True)
            # Another worker may have added picks meanwhile.
            write_atomically(self._memo(), msgspec.json.encode(self._remembered() | self._picks))

    def _remembered(self) -> Picks:
        with suppress(ConfigError, OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._memo().read_bytes(), type=Picks)
        return {}

    def _memo(self) -> Path:
        """Another adapter, driver, kernel or list of candidates gives another file."""
        sources = [*files("minicpm_runtime.wgsl").iterdir(), files("minicpm_runtime.worker.gpu") / "tuning.py"]
        texts = sorted(each.read_bytes() for each in sources if each.is_file())
        digest = sha256(b"".join([repr(dict(self._device.wgpu.adapter.info)).encode(), *texts]))
        return home() / "tuning" / f"{digest.hexdigest()[:16]}.json"
