"""Runs the scheduler's steps on the GPU."""

from collections import deque
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.worker.gpu.attention import plan_attention
from minicpm_runtime.worker.gpu.decoder import Decoder
from minicpm_runtime.worker.gpu.layer import BatchShape
from minicpm_runtime.worker.gpu.memory import OutOfMemoryError
from minicpm_runtime.worker.gpu.sampler import Sampler
from minicpm_runtime.worker.gpu.step_buffer import DECODE_STEP_BYTES, pack_state_slots, pack_step, unpack_samples
from minicpm_runtime.worker.gpu.submission_queue import SubmissionQueue
from minicpm_runtime.worker.gpu.webgpu.implementation import Command
from minicpm_runtime.worker.gpu.workspace import Workspace
from minicpm_runtime.worker.step import MAX_MULTI_STEPS, SampledToken, SamplingParams, Span, Step

CACHED_COMMAND_LISTS = 128


class Runner:
    """The model runner: uploads each step's description, submits its dispatches, and reads back its tokens."""

    def __init__(self, workspace: Workspace, file: GgufFile, on_bytes: Callable[[int], None]) -> None:
        self.workspace = workspace
        self.device = workspace.memory.device
        self.decoder = Decoder(workspace, file, on_bytes)
        self.sampler = Sampler(workspace)
        self._next_step = workspace.bind("next_step", MAX_STEPS=MAX_MULTI_STEPS, STEP_VEC4S=DECODE_STEP_BYTES // 16)
        self._cached_commands = lru_cache(CACHED_COMMAND_LISTS)(self._build_commands)
        self._serial = 0
        self.queue = SubmissionQueue(
            workspace.memory, workspace.buffers["sampled_tokens"], workspace.tuning.steps_in_flight
        )
        self._pending: deque[tuple[int, list[SamplingParams]]] = deque()

    def grow_cache(self, units: int, recurrent: bool = False) -> bool:
        """Grows the KV caches to `units` pages or, if `recurrent`, the states to `units` slots. Says if it could."""
        self.queue.drop_pre_encoded()
        self._cached_commands.cache_clear()
        try:
            for layer in self.decoder.layers:
                if layer.recurrent == recurrent:
                    layer.grow_cache(units)
        except OutOfMemoryError:
            return False
        finally:
            self.workspace.memory.drop_outgrown()
        return True

    def compile(self, step: Step) -> None:
        """Compiles the kernels for a step of this shape. Several threads may call it before the first launch."""
        self.decoder.compile(BatchShape.of(step, plan_attention(self.workspace, step)[0]))

    def upload_step(self, step: Step) -> list[BatchShape]:
        """Writes the inputs of the step and its extra steps to the GPU, and returns the shape of each."""
        self._serial = self._serial % 0xFFFFFFFF + 1  # never 0, which is what dropped work reads back as
        shapes, packed_steps = list[BatchShape](), []
        for each in (step, *step.extra_steps):
            self._upload_inputs(each)
            tiling, split_keys = plan_attention(self.workspace, each)
            earlier_samples = sum(shape.samples for shape in shapes)
            packed = pack_step(each, self._serial, tiling.tile_tokens, tiling.splits, split_keys, earlier_samples)
            packed_steps.append(packed.ljust(DECODE_STEP_BYTES, b"\0"))
            shapes.append(BatchShape.of(each, tiling))
        self.workspace.memory.write(self.workspace.buffers["batch"], 0, b"".join(packed_steps))
        if step.spans[0].state_slots:
            self.workspace.memory.write(self.workspace.buffers["state_slots"], 0, pack_state_slots(step))
        return shapes

    def launch(self, step: Step) -> None:
        """Submits a step without waiting for it."""
        samples = [params for each in (step, *step.extra_steps) for params in each.samples]
        logprobs = any(params.top_logprobs is not None for params in samples)
        self.queue.launch(self._cached_commands(logprobs, *self.upload_step(step)))
        self._pending.append((self._serial, samples))

    def collect(self) -> list[SampledToken]:
        """Waits for the oldest submission, and returns its sampled tokens in order."""
        return unpack_samples(self.queue.collect(), *self._pending.popleft())

    def check_device(self) -> None:
        """Raises if the device is lost."""
        self.device.webgpu.check_alive(self.device.handle, self.workspace.buffers["batch"])
        self.device.run([])  # a driver may report a loss only on a submission

    def close(self) -> None:
        self.queue.close()
        self.workspace.memory.close()

    def _build_commands(self, logprobs: bool, shape: BatchShape, *extra_steps: BatchShape) -> list[Command]:
        """Returns a submission's dispatches: a forward pass, sampling, and then the same for any extra steps."""
        commands = self.decoder.commands(shape)
        if shape.samples:
            commands += self.sampler.commands(shape.samples, logprobs, drafts=shape.samples > shape.spans)
        if extra_steps:
            commands += [self._next_step.command(1), *self._cached_commands(logprobs, *extra_steps)]
        return commands

    def _upload_inputs(self, step: Step) -> None:
        """Uploads what the `batch` buffer does not hold: page tables, image embeddings, masks and penalties."""
        row = 0
        for span in step.spans:
            self._upload_pages(span)
            self._upload_embeddings(span, row)
            row += len(span.tokens)
            if span.sampling_params:
                self.sampler.upload(span.slot, span.sampling_params)

    def _upload_embeddings(self, span: Span, first_row: int) -> None:
        for embedding in span.embeddings:
            start = max(span.position, embedding.position)
            rows = embedding.rows[start - embedding.position : span.end - embedding.position]
            offset = 4 * self.workspace.config.hidden * (first_row + start - span.position)
            data = np.ascontiguousarray(rows, np.float32)
            self.workspace.memory.write(self.workspace.buffers["residual"], offset, data)

    def _upload_pages(self, span: Span) -> None:
        if span.num_uploaded_pages < len(span.pages):
            offset = 4 * (span.slot * self.workspace.table_pages + span.num_uploaded_pages)
            pages = np.array(span.pages[span.num_uploaded_pages :], np.uint32)
            self.workspace.memory.write(self.workspace.buffers["page_table"], offset, pages)
