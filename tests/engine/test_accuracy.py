"""Whole models against transformers and llama.cpp."""

import subprocess

import numpy as np
import pytest

from minicpm_runtime.worker.gpu.device import Limits
from minicpm_runtime.worker.gpu.tuning import SoftwareTuning, Tuning
from standin.model import write_standin
from support.divergence import PASSAGE, GemmTuning, divergences, llama_cpp_logits, logits_of_last, reference_logits
from support.engines import generate, loaded, logits_along, relative_error
from support.standins import reference_model, tiny_model

NEAR_TIE = 0.02


def worst_error(engine, model, chunks, vocab=1000):
    tokens = [0, *np.random.default_rng(0).integers(300, vocab, sum(chunks) - 1).tolist()]
    expected = reference_logits(model, tokens)[np.cumsum(chunks) - 1]
    return np.max([relative_error(*pair) for pair in zip(logits_along(engine, tokens, chunks), expected, strict=True)])


def test_every_tensor_type_and_odd_sizes_in_one_model(tmp_path):
    types = ["F16", "Q8_0", "Q5_K", "F32", "Q6_K", "Q4_K"]
    path = tiny_model(tmp_path / "model.gguf", types, layers=1, vocab=1021, tied_output=True)
    with loaded(path, tuning=SoftwareTuning()) as engine:
        assert worst_error(engine, reference_model(path), [37, 1, 2]) < 2e-3


def test_the_kernels_of_a_gpu_under_default_limits(tiny):
    with loaded(tiny, tuning=Tuning(), limits=Limits()) as engine:
        assert worst_error(engine, reference_model(tiny), [270, 1]) < 0.03


@pytest.mark.parametrize("name", ["minicpm5-1b@f16", "minicpm5-2b@q4_k_m"])
def test_stand_ins_match_transformers_with_a_residual_in_the_thousands(tmp_path, name):
    """Their output matrices are also larger than a binding may be, so they are split."""
    import torch

    path = tmp_path / "model.gguf"
    write_standin(name, path, layers=1, massive_residual=True)
    model = reference_model(path)
    residuals = []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: residuals.append(inputs[0][0, 0].abs().max()))
    model(torch.tensor([[0]]))
    assert residuals[0] > 1000
    with loaded(path, tuning=SoftwareTuning(), limits=Limits(), checked_shaders=False) as engine:
        assert len(engine.runner.decoder.head.matrix.shards) > 1
        assert worst_error(engine, model, [1, 8, 1], vocab=130_000) < 2e-3


def test_smollm2_greedy_tokens_equal_transformers(smollm2_135m, smollm2_135m_checkpoint):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2_135m_checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2_135m_checkpoint, dtype=torch.float32)
    messages = [{"role": "user", "content": "Why does the tide rise twice a day?"}]
    prompt = tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
    with loaded(smollm2_135m, checked_shaders=False) as engine:
        reply = generate(engine, prompt, 32).tokens
    logits = reference_logits(model.requires_grad_(False), prompt + reply)[len(prompt) - 1 : -1]
    assert (logits.max(-1) - logits[np.arange(32), reply] < NEAR_TIE).all()
    assert (logits.argmax(-1) == reply).sum() >= 31


def assert_no_worse_than_llama_cpp(llama_cpp, source, type, folder, ways, positions):
    path = folder / "model.gguf"
    subprocess.run([llama_cpp("llama-quantize"), source, path, type], check=True, capture_output=True)
    tokens, peer = llama_cpp_logits(llama_cpp("llama-results"), path, PASSAGE[:400], folder)
    reference = reference_logits(reference_model(path), tokens[:positions])
    for tuning, chunk in ways:
        with loaded(path, tuning=tuning, checked_shaders=False) as engine:
            found = logits_of_last(engine, tokens[:positions], positions, chunk)
        assert divergences(reference, found).mean() <= divergences(reference, peer[:positions]).mean()


@pytest.mark.parametrize("type", ["F16", "Q8_0"])
def test_divergence_is_no_worse_than_llama_cpps(llama_cpp, smollm2_135m, tmp_path, type):
    assert_no_worse_than_llama_cpp(llama_cpp, smollm2_135m, type, tmp_path, [(None, 32)], 32)


@pytest.mark.slow
@pytest.mark.parametrize("type", ["F32", "F16", "Q8_0", "Q4_K_M", "Q5_K_M", "Q6_K"])
def test_divergence_with_the_kernels_of_a_gpu(llama_cpp, request, tmp_path, type):
    source = request.getfixturevalue("smollm2_1_7b" if "K" in type else "smollm2_135m")
    ways = [(None, 32), (GemmTuning(), 32), (Tuning(), 2)]
    assert_no_worse_than_llama_cpp(llama_cpp, source, type, tmp_path, ways, 64)
