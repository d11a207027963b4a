"""The WebGPU engine: joins the scheduler, which decides each step, to the runner, which computes it."""

import os
import time
from contextlib import ExitStack
from functools import partial
from typing import Self

from minicpm_runtime.core.engine_options import EngineOptions, MemoryStats, OnProgress
from minicpm_runtime.core.errors import ContextOverflowError, DeviceError, DeviceLostError, InvalidRequestError
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.worker.cost_model import StepCostModel
from minicpm_runtime.worker.engine_interface import EngineInterface
from minicpm_runtime.worker.gpu.budget import Budget
from minicpm_runtime.worker.gpu.device import shared_device, short_message
from minicpm_runtime.worker.gpu.hardware import Hardware
from minicpm_runtime.worker.gpu.memory import Memory, OutOfMemoryError
from minicpm_runtime.worker.gpu.runner import Runner
from minicpm_runtime.worker.gpu.tuner import Tuner
from minicpm_runtime.worker.gpu.workspace import Workspace
from minicpm_runtime.worker.job import MAX_TOP_LOGPROBS, Job
from minicpm_runtime.worker.kv_cache import INITIAL_PAGES, PageCache
from minicpm_runtime.worker.scheduler import Scheduler
from minicpm_runtime.worker.state_checkpoints import state_cache
from minicpm_runtime.worker.step import PAGE_TOKENS

INITIAL_CACHE_BYTES = 384 << 20


def check_fit(file: GgufFile, options: EngineOptions, reserved_bytes: int = 0) -> int:
    """Returns the context window that fits, from the header alone. Raises if the model does not fit."""
    return Hardware.detect(options).budget(file, options, reserved_bytes).config.context_window


class Engine(EngineInterface):
    """A model on a GPU, serving many jobs at once."""

    def __init__(self, runner: Runner, hardware: Hardware, budget: Budget, speculative: bool) -> None:
        self.adapter = hardware.adapter.info
        self.context_window = budget.config.context_window
        self.runner = runner
        self._budget = budget
        grow_states = partial(runner.grow_cache, recurrent=True)
        state_slots = state_cache(budget.state_slots, grow_states) if budget.state_slots else None
        self._cost_model = StepCostModel(budget.config, runner.workspace.max_tokens, self.adapter.software)
        step_seconds = self._cost_model.step_seconds if speculative else None
        self._cache = _page_cache(budget, runner)
        if not self._cache.capacity or (state_slots and not state_slots.capacity):
            raise OutOfMemoryError(
                "The GPU has no memory left for the model's cache. "
                "Close other programs that use it, or choose a smaller model or quantisation."
            )
        self._scheduler = Scheduler(self._cache, self.context_window, state_slots, step_seconds)
        self._pid = os.getpid()
        self._failure: DeviceError | None = None

    @classmethod
    def load(
        cls,
        file: GgufFile,
        options: EngineOptions,
        on_progress: OnProgress | None = None,
        hardware: Hardware | None = None,
        reserved_bytes: int = 0,
    ) -> Self:
        """Loads and tunes a model, leaving `reserved_bytes` of the budget free. `on_progress` may raise to cancel."""
        hardware = hardware or Hardware.detect(options)
        budget = hardware.budget(file, options, reserved_bytes)
        device = hardware.open(options.checked_shaders)
        loaded = 0

        def on_bytes(count: int) -> None:
            nonlocal loaded
            loaded += count
            if on_progress:
                on_progress(loaded, budget.weight_bytes)

        with ExitStack() as on_failure:
            memory = Memory(device, budget.total_bytes)
            on_failure.callback(memory.close)
            runner = Runner(Workspace(memory, budget.config, hardware.tuning), file, on_bytes)
            engine = cls(runner, hardware, budget, options.drafts)
            if not engine.adapter.software:  # a software driver compiles on first use in any case
                Tuner(runner, engine._cache.capacity, partial(on_bytes, 0)).prepare()
            on_failure.pop_all()
        return engine

    @property
    def busy(self) -> bool:
        return self._failure is None and self._scheduler.busy

    def memory(self) -> MemoryStats:
        memory = self.runner.workspace.memory
        return MemoryStats(memory.held_bytes, memory.peak_bytes, self._budget.total_bytes)

    def submit(self, job: Job) -> None:
        """Queues a job. Kernels may run without bounds checks, so everything that becomes an index is checked here."""
        self._check_usable()
        vocab = self._budget.config.vocab
        if len(job.prompt) >= self.context_window:
            raise ContextOverflowError(len(job.prompt), self.context_window - 1)
        if not job.prompt or min(job.prompt) < 0 or max(job.prompt) >= vocab:
            raise InvalidRequestError(f"A prompt needs at least one token, each below {vocab}.", "messages")
        if not all(0 <= token < vocab for token in job.sampling.logit_bias or ()):
            raise InvalidRequestError(f"logit_bias takes token ids from 0 to {vocab - 1}.", "logit_bias")
        if not 0 <= (job.top_logprobs or 0) <= MAX_TOP_LOGPROBS:
            raise InvalidRequestError(f"top_logprobs must be from 0 to {MAX_TOP_LOGPROBS}.", "top_logprobs")
        if job.max_tokens is not None and job.max_tokens < 1:
            raise InvalidRequestError("max_tokens must be at least 1.", "max_tokens")
        _check_embeddings(job, self._budget.config.hidden)
        self._scheduler.submit(job)

    def cancel(self, job: Job) -> None:
        self._scheduler.cancel(job)

    def step(self) -> None:
        """Launches one more step if it can, and otherwise waits for the oldest. When idle, it checks the device."""
        self._check_usable()
        try:
            if not self._scheduler.busy:
                self.runner.check_device()
            elif not self._launch() and self._scheduler.steps_in_flight:
                self._collect()
            while self.runner.queue.has_results:
                self._collect()
        except (self.runner.device.webgpu.error, DeviceError) as error:
            shared_device.cache_clear()
            self._failure = DeviceLostError(f"The GPU device was lost. Load the model again. ({short_message(error)})")
            self._scheduler.fail_all(self._failure)
            raise self._failure from error

    def close(self) -> None:
        if self._pid == os.getpid():
            self._failure = self._failure or DeviceError("The model has been unloaded.")
            self._scheduler.fail_all(self._failure)
            self.runner.close()

    def _launch(self) -> bool:
        """Schedules and submits a step. Returns False if the GPU has enough work, or there is none to give it."""
        if self._cost_model.has_backlog or not self.runner.queue.has_room:
            return False
        if step := self._scheduler.schedule(self._cost_model.chunk_tokens, self._cost_model.multi_steps):
            self.runner.launch(step)
            self._cost_model.on_launch(step, time.perf_counter())
        return step is not None

    def _collect(self) -> None:
        samples = self.runner.collect()
        self._cost_model.on_done(time.perf_counter())
        self._scheduler.update_from_output(samples)

    def _check_usable(self) -> None:
        if self._pid != os.getpid():
            raise DeviceError("A model cannot be used after a fork. Load it in a process started with 'spawn'.")
        if self._failure:
            raise self._failure


def _page_cache(budget: Budget, runner: Runner) -> PageCache:
    page_bytes = PAGE_TOKENS * sum(layer.kv_token_bytes for layer in budget.config.layer_specs)
    initial = min(INITIAL_PAGES, INITIAL_CACHE_BYTES // page_bytes)
    return PageCache(budget.cache_pages, runner.grow_cache, initial, reserve=budget.scratch_pages)


def _check_embeddings(job: Job, hidden: int) -> None:
    end = 0
    for each in job.embeddings:
        if not end <= each.position < each.end <= len(job.prompt) or each.rows.shape[1:] != (hidden,):
            raise InvalidRequestError(f"Embeddings must be {hidden} wide, and in order inside the prompt.", "messages")
        end = each.end
