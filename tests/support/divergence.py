"""How far a model's next-token distributions lie from those of the float reference."""

import subprocess

import gguf
import numpy as np

from minicpm_runtime.worker.gpu.kernel_configs import GemmConfig, MmaAttentionConfig, MmaGemmConfig
from minicpm_runtime.worker.gpu.tuning import AttentionCandidate, Tuning
from support.engines import logits_along

# Model-written, and about nothing in particular.
PASSAGE = """The harbour wall was rebuilt in 1874 after a storm carried away its last forty metres. The engineers \
chose granite blocks of about three tonnes each, cut so that every course locks into the one below it. A tide gauge at \
the far end has recorded the water level twice a day ever since.

def mean_level(readings):
    valid = [r.height for r in readings if r.height is not None]
    return sum(valid) / len(valid) if valid else 0.0

Question: why does the average rise in autumn? Answer: warm water takes more room, and the westerly winds push it \
against the coast. In spring both effects are at their weakest, so the ferry sometimes has to wait for the flood tide \
before it can reach the quay. Passengers are told to allow an extra half hour, and dogs travel free."""


class GemmTuning(Tuning):
    """Takes the prompt's kernels however few the tokens, so that every position's logits can be read."""

    def linear(self, tokens, matrix, cores):
        if isinstance(super().linear(2048, matrix, cores), MmaGemmConfig):
            return MmaGemmConfig(cores=cores, tile_tokens=32, tile_rows=32, depth=64, token_subgroups=2)
        return GemmConfig(
            arithmetic="int8_block" if matrix.quantised else "f32",
            tokens=4,
            quads=1,
            row_threads=16,
            token_threads=8,
            stage_blocks=4,
        )

    def attention(self, tokens, spans, context, group, cores):
        if cores:
            return AttentionCandidate(MmaAttentionConfig(cores=cores, row_subgroups=2, column_subgroups=2), 1)
        return super().attention(tokens, spans, context, group, cores)


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def divergences(reference, logits):
    """The KL divergence at each position."""
    expected = log_softmax(reference)
    return (np.exp(expected) * (expected - log_softmax(logits))).sum(axis=-1)


def reference_logits(model, tokens):
    import torch

    return model(torch.tensor([tokens], device=model.device)).logits[0].float().cpu().numpy()


def llama_cpp_logits(program, path, text, folder, batch=16):
    """The tokens of `text`, and the logits after each, from `llama-results`.

    Its own kernels do the work unless `batch` is 32 or more and the build has a BLAS library.
    """
    (folder / "prompt.txt").write_text(text)
    command = [
        program,
        "-m",
        path,
        "-f",
        folder / "prompt.txt",
        "-o",
        folder / "results.gguf",
        "-c",
        "512",
        "-ngl",
        "0",
    ]
    subprocess.run([*command, "--device", "none", "-ub", str(batch)], check=True, capture_output=True)
    tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(folder / "results.gguf").tensors}
    tokens = tensors["tokens"].tolist()
    return tokens, tensors["logits"].reshape(len(tokens), -1)


def logits_of_last(engine, tokens, count, chunk):
    """The logits after each of the last `count` tokens, read `chunk` at a time; those before go as one prompt."""
    before, most = len(tokens) - count, engine.runner.workspace.max_tokens
    prompt = [min(most, before - start) for start in range(0, before, most)]
    return logits_along(engine, tokens, prompt + [(chunk, chunk)] * (count // chunk))[-count:]
