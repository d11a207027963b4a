"""Runs the scheduler's steps on the GPU."""

from collections import deque
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.worker.gpu.attention import plan_attention
from minicpm_runtime.worker.gpu.decoder import Decoder
from minicpm_runtime.worker.gpu.flight import Flight
from minicpm_runtime.worker.gpu.layer import BatchShape
from minicpm_runtime.worker.gpu.memory import OutOfMemoryError
from minicpm_runtime.worker.gpu.native import Command
from minicpm_runtime.worker.gpu.sampler import Sampler
from minicpm_runtime.worker.gpu.step_buffer import PLACE_BYTES, pack_runs, pack_step, unpack_outcomes
from minicpm_runtime.worker.gpu.workspace import Workspace
from minicpm_runtime.worker.step import LONGEST_BURST, Choice, Outcome, Span, Step

PLANS_KEPT = 128


class Runner:
    def __init__(self, workspace: Workspace, file: GgufFile, on_bytes: Callable[[int], None]) -> None:
        self.workspace = workspace
        self.model = Decoder(workspace, file, on_bytes)
        self.sampler = Sampler(workspace)
        self._next_step = workspace.bind("next_step", MAX_STEPS=LONGEST_BURST, STEP_WORDS=PLACE_BYTES // 16)
        self._plan = lru_cache(PLANS_KEPT)(self._make_plan)
        self._serial = 0
        self.flight = Flight(workspace.memory, workspace.buffers["sampled_tokens"], workspace.tuning.steps_in_flight)
        self._awaited: deque[tuple[int, list[Choice]]] = deque()

    def grow_cache(self, units: int, recurrent: bool = False) -> bool:
        """To so many pages or, if `recurrent`, cells of state."""
        self.flight.drop_spares()
        self._plan.cache_clear()
        try:
            for layer in self.model.layers:
                if layer.recurrent == recurrent:
                    layer.grow_cache(units)
        except OutOfMemoryError:
            return False
        finally:
            self.workspace.memory.drop_outgrown()
        return True

    def prepare(self, step: Step) -> None:
        """Compiles what a step of this shape needs. Before the first launch, several threads may do so at once."""
        self.model.compile(BatchShape.of(step, plan_attention(self.workspace, step)[0]))

    def describe(self, step: Step) -> list[BatchShape]:
        """Puts the step and its sequels where the kernels will read them."""
        self._serial = self._serial % 0xFFFFFFFF + 1  # never 0, which is what work left undone reads as
        shapes, places = list[BatchShape](), []
        for each in (step, *step.sequels):
            self._send_inputs(each)
            tiling, split_keys = plan_attention(self.workspace, each)
            earlier_choices = sum(shape.choices for shape in shapes)
            packed = pack_step(each, self._serial, tiling.tile_tokens, tiling.splits, split_keys, earlier_choices)
            places.append(packed.ljust(PLACE_BYTES, b"\0"))
            shapes.append(BatchShape.of(each, tiling))
        self.workspace.memory.write(self.workspace.buffers["batch"], 0, b"".join(places))
        if step.spans[0].cells:
            self.workspace.memory.write(self.workspace.buffers["state_slots"], 0, pack_runs(step))
        return shapes

    def launch(self, step: Step) -> None:
        choices = [choice for each in (step, *step.sequels) for choice in each.choices]
        logprobs = any(choice.top_logprobs is not None for choice in choices)
        self.flight.launch(self._plan(logprobs, *self.describe(step)))
        self._awaited.append((self._serial, choices))

    def collect(self) -> list[Outcome]:
        """Waits for the oldest step, and gives an outcome for each choice of it and its sequels."""
        return unpack_outcomes(self.flight.collect(), *self._awaited.popleft())

    def check_device(self) -> None:
        """Raises if the device is lost."""
        self.workspace.memory.write(self.workspace.buffers["batch"], 0, bytes(4))
        self.workspace.memory.device.run([])  # or the writes would queue up

    def close(self) -> None:
        self.flight.close()
        self.workspace.memory.close()

    def _make_plan(self, logprobs: bool, shape: BatchShape, *sequels: BatchShape) -> list[Command]:
        commands = self.model.commands(shape)
        if shape.choices:
            commands += self.sampler.commands(shape.choices, logprobs)
        if sequels:
            commands += [self._next_step.over(1), *self._plan(logprobs, *sequels)]
        return commands

    def _send_inputs(self, step: Step) -> None:
        row = 0
        for span in step.spans:
            self._send_pages(span)
            self._send_embeddings(span, row)
            row += len(span.tokens)
            if span.choice:
                self.sampler.prepare(span.slot, span.choice)

    def _send_embeddings(self, span: Span, first_row: int) -> None:
        for embedding in span.embeddings:
            start = max(span.position, embedding.position)
            rows = embedding.rows[start - embedding.position : span.end - embedding.position]
            offset = 4 * self.workspace.config.hidden * (first_row + start - span.position)
            data = np.ascontiguousarray(rows, np.float32)
            self.workspace.memory.write(self.workspace.buffers["residual"], offset, data)

    def _send_pages(self, span: Span) -> None:
        if span.known_pages < len(span.pages):
            offset = 4 * (span.slot * self.workspace.table_pages + span.known_pages)
            pages = np.array(span.pages[span.known_pages :], np.uint32)
            self.workspace.memory.write(self.workspace.buffers["page_table"], offset, pages)
