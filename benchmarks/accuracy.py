"""Compares the engine with transformers in float32 on the same dequantised weights, and with llama.cpp.

python benchmarks/accuracy.py MODEL.gguf... [--gpu-kernels]   mean KL divergence over a passage, for real weights
python benchmarks/accuracy.py MODEL.gguf... --random 1500     error of the logits on random tokens, for stand-ins
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.worker.gpu.tuning import Tuning
from support.divergence import PASSAGE, GemmTuning, divergences, llama_cpp_logits, logits_of_last, reference_logits
from support.engines import loaded, logits_along, relative_error
from support.hybrids import reference_hybrid
from support.standins import reference_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.allow_tf32 = False


def compare_on_passage(path, gpu_kernels, positions):
    program = shutil.which("llama-results") or sys.exit("Put llama.cpp's llama-results on PATH, or use --random.")
    with tempfile.TemporaryDirectory() as folder:
        tokens, peer = llama_cpp_logits(program, path, PASSAGE, Path(folder))
        _, batched = llama_cpp_logits(program, path, PASSAGE, Path(folder), 512)
    tokens = tokens[: positions or len(tokens) // 32 * 32]
    reference = reference_logits(reference_model(path, DEVICE), tokens)
    found = {"llama.cpp": peer[: len(tokens)], "llama.cpp in one batch": batched[: len(tokens)]}
    ways = {"prompt": (GemmTuning(), 32), "decoding": (Tuning(), 2)} if gpu_kernels else {}
    for name, (tuning, chunk) in ({"this adapter's prompt": (None, 32)} | ways).items():
        with loaded(path, tuning=tuning, checked_shaders=False) as engine:
            found[name] = logits_of_last(engine, tokens, len(tokens), chunk)
    means = ", ".join(f"{name} {divergences(reference, logits).mean():.2e}" for name, logits in found.items())
    print(f"{path.name}, mean KL over {len(tokens)} tokens: {means}", flush=True)


def compare_on_random_tokens(path, length):
    hybrid = GgufFile.open(path).metadata["general.architecture"] == "qwen35"
    model = (reference_hybrid if hybrid else reference_model)(path, DEVICE)
    tokens = [0, *np.random.default_rng(0).integers(300, 130_000, length + 36).tolist()]
    reference = reference_logits(model, tokens)
    residual = model(torch.tensor([tokens[:1]], device=DEVICE), output_hidden_states=True).hidden_states[-2].abs().max()
    del model
    print(f"{path}: residual at position 0 up to {residual:.0f}")
    in_float = {"tuning": Tuning(int8_dots=False), "webgpu": "wgpu"}
    for name, options in {"as tuned": {}, "float arithmetic": in_float}.items():
        with loaded(path, checked_shaders=False, **options) as engine:
            most = engine.runner.workspace.max_tokens
            chunks = [1, *(min(most, length - start) for start in range(0, length, most)), 16, 8, 4, 2, 2, 1, 1, 1, 1]
            found = logits_along(engine, tokens, chunks)
        expected = reference[np.cumsum(chunks) - 1]
        errors = [relative_error(*pair) for pair in zip(found, expected, strict=True)]
        print(
            f"    {name}: worst error {max(errors):.1e}, mean KL {divergences(expected, found).mean():.1e}", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--random", type=int, metavar="TOKENS")
    parser.add_argument("--gpu-kernels", action="store_true", help="also force the kernels that a GPU would use")
    parser.add_argument("--positions", type=int, help="a multiple of 32; the default is the whole passage")
    options = parser.parse_args()
    for path in options.models:
        if options.random:
            compare_on_random_tokens(path, options.random)
        else:
            compare_on_passage(path, options.gpu_kernels, options.positions)


if __name__ == "__main__":
    main()
