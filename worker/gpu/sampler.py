"""Chooses tokens from logits, on the GPU."""

import numpy as np

from minicpm_runtime.worker.gpu.native import Command
from minicpm_runtime.worker.gpu.step_buffer import is_adjusted
from minicpm_runtime.worker.gpu.workspace import Workspace, vocabulary_bins
from minicpm_runtime.worker.step import Choice

GROUP_BINS = 32


class Sampler:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._bins = vocabulary_bins(workspace.config.vocab)
        self._score = workspace.bind("sample_scores", GROUP_BINS=GROUP_BINS)
        self._choose = workspace.bind("sample")
        self._logprobs = workspace.bind("logprobs")

    def commands(self, choices: int, logprobs: bool) -> list[Command]:
        commands = [self._score.over(-(-self._bins // GROUP_BINS), 1, choices), self._choose.over(choices)]
        return [*commands, self._logprobs.over(choices)] if logprobs else commands

    def prepare(self, slot: int, choice: Choice) -> None:
        """Sends what does not fit in the step's own buffer."""
        memory, buffers = self._workspace.memory, self._workspace.buffers
        if choice.allowed is not None:
            mask = np.zeros(self._bins, np.uint32)
            mask[: len(choice.allowed)] = choice.allowed[: self._bins]
            memory.write(buffers["token_masks"], slot * mask.nbytes, mask)
        if choice.reply is not None and is_adjusted(choice.sampling):
            table = np.zeros(-(-self._workspace.config.vocab // 4) * 4, [("bias", "<f2"), ("uses", "<u2")])
            bias = choice.sampling.logit_bias or {}
            table["bias"][list(bias)] = np.clip(list(bias.values()), -60_000, 60_000)
            tokens, uses = np.unique(np.array(choice.reply, np.int64), return_counts=True)
            table["uses"][tokens] = np.minimum(uses, 0xFFFF)
            memory.write(buffers["penalties"], slot * table.nbytes, table.view(np.uint32))
