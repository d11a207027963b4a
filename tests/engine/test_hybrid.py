"""MiniCPM-V's language model as a whole: its file, and the engine against transformers and llama.cpp."""

import random
import re
from contextlib import closing
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.errors import DeviceError, InvalidRequestError, ModelFileError
from minicpm_runtime.formats.architectures import read_config
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.llama import is_matrix
from minicpm_runtime.manifests import MODELS
from minicpm_runtime.worker.engine import Engine, check_fit
from minicpm_runtime.worker.gpu.device import Device, Limits
from minicpm_runtime.worker.gpu.hardware import Hardware
from minicpm_runtime.worker.gpu.tuning import SoftwareTuning, Tuning
from minicpm_runtime.worker.job import Job, PromptEmbedding, Steer
from standin import model as standin
from support.divergence import PASSAGE, llama_cpp_logits, log_softmax, reference_logits
from support.engines import Recorder, finish, generate, loaded, logits_along, relative_error
from support.hybrids import reference_hybrid, tiny_hybrid

HEADER_BYTES = 10_955_584  # of the published file
SMALL = {"hidden": 64, "ffn": 64, "heads": 2, "kv_heads": 1, "delta_heads": 1, "tied_output": False}


class RunsAhead(SoftwareTuning):
    steps_in_flight = 3


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_hybrid(tmp_path_factory.mktemp("hybrid") / "model.gguf", "Q8_0", layers=3, **SMALL)


@pytest.fixture(scope="module")
def engine(path):
    with loaded(path, tuning=RunsAhead(), limits=Limits()) as engine:
        yield engine


def tokens(seed, count):
    return random.Random(seed).choices(range(900), k=count)


def image(seed, position, count=30):
    rows = np.random.default_rng(seed).normal(0, 0.2, (count, SMALL["hidden"])).astype(np.float32)
    return PromptEmbedding(position, b"%d" % seed, rows)


def expected_logprobs(model, job):
    """Before each token of the reply."""
    import torch

    inputs = model.get_input_embeddings()(torch.tensor([*job.prompt, *job.listener.tokens]))
    for each in job.embeddings:
        inputs[each.position : each.end] = torch.from_numpy(each.rows)
    return log_softmax(model(inputs_embeds=inputs[None]).logits[0].numpy())[len(job.prompt) - 1 : -1]


def test_cached_batched_steered_and_cancelled_runs_with_images_match_transformers(engine, path):
    dice, model = random.Random(0), reference_hybrid(path)
    histories, jobs = [tokens(0, 70)], []
    for seed in range(14):
        prompt = dice.choice(histories)[: dice.randrange(60, 200)] + tokens(seed, dice.choice([0, 5, 20]))
        # Each drops the steps in flight, and the second also has the last token computed again.
        answers = iter(dice.choices([None, None, Steer(), Steer(retract=True)], k=20))
        listener = Recorder(lambda _, answers=answers: next(answers, None))
        images = [image(0, 3, 10), image(dice.choice([1, 2]), 20)]
        jobs.append(Job(prompt, listener, max_tokens=dice.randrange(1, 12), top_logprobs=0, embeddings=images))
        engine.submit(jobs[-1])
        for _ in range(dice.choice([0, 1, 8])):
            engine.step()
        earlier = dice.choice(jobs)
        histories.append(earlier.prompt + earlier.listener.tokens)
        if seed % 5 == 0:
            engine.cancel(dice.choice(jobs[-2:]))
    finish(engine)
    assert {ending for job in jobs for ending in job.listener.endings} == {"cancelled", "max_tokens"}
    assert sum(job.listener.cached >= 48 for job in jobs if job.listener.cached) > 6
    for job in jobs:
        reply = job.listener
        chosen = expected_logprobs(model, job)[np.arange(len(reply.tokens)), reply.tokens]
        np.testing.assert_allclose([each.chosen for each in reply.logprobs], chosen, atol=0.005)


def test_checkpoints_outlast_the_growth_of_their_storage(engine):
    first = generate(engine, tokens(50, 60), 4, top_logprobs=0)
    held = engine.memory().held_bytes
    assert engine.runner.grow_cache(200, recurrent=True)
    assert engine.memory().held_bytes > held
    again = generate(engine, tokens(50, 60), 4, top_logprobs=0)
    assert again.cached == 48
    assert [each.chosen for each in again.logprobs] == pytest.approx([each.chosen for each in first.logprobs], abs=1e-4)


@pytest.mark.parametrize(
    "images",
    [[image(0, -1)], [image(0, 31)], [image(0, 0), image(1, 29)], [PromptEmbedding(0, b"", np.zeros((2, 65)))]],
)
def test_embeddings_that_do_not_fit_are_refused(engine, images):
    with pytest.raises(InvalidRequestError, match="Embeddings"):
        engine.submit(Job([1] * 60, Recorder(), embeddings=images))


def test_the_least_budget_serves_a_crowd_and_leaves_what_is_reserved(path):
    with pytest.raises(DeviceError, match="needs") as refusal:
        check_fit(GgufFile.open(path), EngineOptions(gpu_memory_mb=1))
    needed = int(re.search(r"needs (\d+)", str(refusal.value))[1])
    with pytest.raises(DeviceError, match=f"needs {needed + 5} MB"):
        check_fit(GgufFile.open(path), EngineOptions(gpu_memory_mb=needed), reserved_bytes=5 << 20)
    with loaded(path, gpu_memory_mb=needed, limits=Limits()) as engine:
        jobs = [Job(tokens(seed, 30), Recorder(), max_tokens=3) for seed in range(6)]
        for job in jobs:
            engine.submit(job)
        finish(engine)
        assert [job.listener.endings for job in jobs] == [["max_tokens"]] * 6
        assert engine.memory().peak_bytes <= needed << 20


def test_logits_match_llama_cpp(path, llama_cpp, tmp_path):
    ids, peer = llama_cpp_logits(llama_cpp("llama-results"), path, PASSAGE[:120], tmp_path)
    with loaded(path, limits=Limits()) as own:
        found = logits_along(own, ids, [len(ids) - 1, 1])
    assert relative_error(found, reference_logits(reference_hybrid(path), ids)[-2:]) < 1e-3
    assert relative_error(found, peer[-2:]) < 0.05  # it rounds its activations to 8 bits


@pytest.mark.parametrize(
    ("key", "value"),
    [("ssm.state_size", 64), ("ssm.time_step_rank", 4), ("ssm.conv_kernel", 3), ("rope.dimension_count", 64)],
)
def test_other_shapes_are_refused_by_name(tmp_path, key, value):
    file = GgufFile.open(tiny_hybrid(tmp_path / "m.gguf", metadata={f"qwen35.{key}": value}, **SMALL))
    with pytest.raises(ModelFileError, match="partial rotation" if "rope" in key else key):
        read_config(file)


def test_the_stand_in_adds_up_to_the_published_file():
    shapes = standin.VISION_CONFIG.tensor_shapes()
    sizes = [np.prod(shape) * (34 / 32 if is_matrix(name, shape) else 4) for name, shape in shapes.items()]
    assert (len(shapes), sum(map(np.prod, shapes.values()))) == (320, 752_161_600)
    assert HEADER_BYTES + sum(-(-size // 32) * 32 for size in sizes) == MODELS[standin.VISION_NAME].files[0].size


@pytest.mark.slow
def test_mixed_tensor_types_with_the_kernels_of_a_gpu_under_default_limits(tmp_path):
    path = tiny_hybrid(tmp_path / "m.gguf", ["Q4_K", "Q8_0", "Q6_K", "Q5_K", "Q8_0"], layers=3)
    chunks = [270, 1, 2]
    expected = reference_logits(reference_hybrid(path), tokens(0, 273))[np.cumsum(chunks) - 1]
    with loaded(path, tuning=Tuning(), limits=Limits()) as engine:
        assert relative_error(logits_along(engine, tokens(0, 273), chunks), expected) < 0.04


@pytest.mark.slow
def test_the_stand_in_matches_transformers_and_llama_cpp_at_full_width(llama_cpp, tmp_path):
    path = tmp_path / "model.gguf"
    standin.write_standin(standin.VISION_NAME, path, layers=4)
    names = GgufFile.open(path).metadata["tokenizer.ggml.tokens"]
    published = {"<|endoftext|>": 248_044, "<|image_pad|>": 248_056, "<think>": 248_068, "</image_id>": 248_091}
    assert {name: names.index(name) for name in published} == published
    ids, peer = llama_cpp_logits(llama_cpp("llama-results"), path, PASSAGE[:100], tmp_path)
    with loaded(path, limits=Limits(), checked_shaders=False) as engine:
        found = logits_along(engine, ids, [len(ids) - 1, 1])
    assert relative_error(found, reference_logits(reference_hybrid(path), ids)[-2:]) < 1e-3
    assert relative_error(found, peer[-2:]) < 0.05


@pytest.mark.slow
def test_a_gpu_compiles_its_kernels_side_by_side_before_the_first_request(tmp_path):
    options = EngineOptions(checked_shaders=True)
    found = Hardware.detect(options)
    adapter = replace(found.adapter, info=msgspec.structs.replace(found.adapter.info, software=False))
    path = tiny_hybrid(tmp_path / "m.gguf", "Q8_0", layers=4, **SMALL)
    hardware = Hardware(adapter, Limits(), Tuning())
    with closing(Engine.load(GgufFile.open(path), options, hardware=hardware)) as engine:
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(Device, "_compile")
            job = Job(tokens(0, 30), Recorder(), max_tokens=3, top_logprobs=0)
            engine.submit(job)
            finish(engine)
        chosen = expected_logprobs(reference_hybrid(path), job)[np.arange(3), job.listener.tokens]
        np.testing.assert_allclose([each.chosen for each in job.listener.logprobs], chosen, atol=0.1)
