"""Samples tokens from logits, on the GPU."""

import numpy as np

from minicpm_runtime.worker.gpu.step_buffer import has_penalty_table
from minicpm_runtime.worker.gpu.webgpu.implementation import Command
from minicpm_runtime.worker.gpu.workspace import Workspace, vocabulary_bins
from minicpm_runtime.worker.step import SamplingParams

GROUP_BINS = 32  # for one workgroup of sample_scores.wgsl
MAX_BIAS = 60_000  # fits f16


class Sampler:
    """The dispatches that turn a step's logits into tokens."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._bins = vocabulary_bins(workspace.config.vocab)
        self._score = workspace.bind("sample_scores", GROUP_BINS=GROUP_BINS)
        self._sample = workspace.bind("sample")
        self._accept = workspace.bind("sample_accept")
        self._logprobs = workspace.bind("logprobs")

    def commands(self, samples: int, logprobs: bool, drafts: bool = False) -> list[Command]:
        commands = [self._score.command(-(-self._bins // GROUP_BINS), 1, samples), self._sample.command(samples)]
        if drafts:
            commands.append(self._accept.command(1))
        return [*commands, self._logprobs.command(samples)] if logprobs else commands

    def upload(self, slot: int, params: SamplingParams) -> None:
        """Uploads what is too large for the step buffer: a slot's token mask, logit bias and penalty counts."""
        memory, buffers = self._workspace.memory, self._workspace.buffers
        if params.allowed is not None:
            mask = np.zeros(self._bins, np.uint32)
            mask[: len(params.allowed)] = params.allowed[: self._bins]
            memory.write(buffers["token_masks"], slot * mask.nbytes, mask)
        if params.output_tokens is not None and has_penalty_table(params.sampling):
            table = np.zeros(-(-self._workspace.config.vocab // 4) * 4, [("bias", "<f2"), ("count", "<u2")])
            bias = params.sampling.logit_bias or {}
            table["bias"][list(bias)] = np.clip(list(bias.values()), -MAX_BIAS, MAX_BIAS)
            tokens, counts = np.unique(np.array(params.output_tokens, np.int64), return_counts=True)
            table["count"][tokens] = np.minimum(counts, 0xFFFF)
            memory.write(buffers["penalties"], slot * table.nbytes, table.view(np.uint32))
