"""The engine as a whole, on a real device."""

import gc
import multiprocessing
import os
import random
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from msgspec.structs import replace
from wgpu.backends.wgpu_native._helpers import generate_report

from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.errors import ContextOverflowError, DeviceError, DeviceLostError, InvalidRequestError
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.worker.cost_model import StepCostModel
from minicpm_runtime.worker.engine import Engine, check_fit
from minicpm_runtime.worker.gpu import self_test
from minicpm_runtime.worker.gpu.device import Limits
from minicpm_runtime.worker.gpu.memory import Memory, OutOfMemoryError
from minicpm_runtime.worker.gpu.runner import Runner
from minicpm_runtime.worker.gpu.tuning import SoftwareTuning
from minicpm_runtime.worker.job import Job, Steer
from minicpm_runtime.worker.linux import release_freed_memory
from support.divergence import log_softmax, reference_logits
from support.engines import Recorder, finish, generate, loaded
from support.hybrids import tiny_hybrid
from support.standins import reference_model, tiny_model

NEAR_TIE = 0.02
PENALISED = Sampling(0.5, repetition_penalty=1.1, presence_penalty=0.5, frequency_penalty=1, seed=1)


class RunsAhead(SoftwareTuning):
    steps_in_flight = 3
    max_tokens = 128


@pytest.fixture(scope="module")
def engine(tiny):
    with loaded(tiny, tuning=RunsAhead()) as engine:
        yield engine


def tokens(seed, count):
    return random.Random(seed).choices(range(1000), k=count)


@pytest.mark.parametrize("sampling", [Sampling(1.0, top_k=20, seed=3), Sampling(0.8, presence_penalty=1, seed=4)])
def test_multi_step_decode_gives_the_same_replies_in_fewer_submissions(tiny, monkeypatch, sampling):
    def run(engine, multi_step):
        monkeypatch.setattr(StepCostModel, "multi_steps", lambda *_: multi_step)
        monkeypatch.setattr(engine.runner, "launch", launch := Mock(wraps=partial(Runner.launch, engine.runner)))
        jobs = [Job(tokens(seed, 9), Recorder(), sampling, 30, top_logprobs=2) for seed in range(2)]
        for job in jobs:
            engine.submit(job)
        finish(engine)
        return [(job.listener.tokens, job.listener.logprobs) for job in jobs], launch.call_count

    with loaded(tiny, tuning=RunsAhead(), drafts=False) as engine:
        (plain, steps), (multi_stepped, submissions) = run(engine, 1), run(engine, 4)
    assert multi_stepped == plain
    assert submissions < steps / 2


def test_cached_batched_and_cancelled_runs_match_the_reference_except_at_near_ties(engine, tiny):
    dice, model = random.Random(0), reference_model(tiny)
    histories, jobs = [tokens(0, 70)], []
    for seed in range(24):
        prompt = dice.choice(histories)[: dice.randrange(20, 200)] + tokens(seed, dice.choice([0, 5, 40]))
        jobs.append(Job(prompt, Recorder(), max_tokens=dice.randrange(1, 20), top_logprobs=0))
        engine.submit(jobs[-1])
        for _ in range(dice.choice([0, 1, 8])):
            engine.step()
        earlier = dice.choice(jobs)
        histories.append(earlier.prompt + earlier.listener.tokens)
        if seed % 4 == 0:
            engine.cancel(dice.choice(jobs[-2:]))
    finish(engine)
    assert {ending for job in jobs for ending in job.listener.endings} == {"cancelled", "max_tokens"}
    assert sum(bool(job.listener.cached) for job in jobs) > 12
    for job in jobs:
        reply = job.listener
        expected = log_softmax(reference_logits(model, job.prompt + reply.tokens))[len(job.prompt) - 1 : -1]
        chosen = expected[np.arange(len(reply.tokens)), reply.tokens]
        assert (expected.max(-1) - chosen < NEAR_TIE).all()
        np.testing.assert_allclose([each.chosen for each in reply.logprobs], chosen, atol=0.01)


def test_a_seed_gives_one_reply_alone_or_in_a_batch(engine):
    def job(seed):
        return Job(tokens(1, 9), Recorder(), Sampling(temperature=1, top_p=0.9, seed=seed), 12)

    jobs = [job(seed) for seed in (5, -6, 2**70, None, None)]
    for each in jobs:
        engine.submit(each)
    finish(engine)
    assert len({tuple(each.listener.tokens) for each in jobs}) == 5
    assert generate(engine, jobs[0].prompt, 12, sampling=jobs[0].sampling).tokens == jobs[0].listener.tokens


@pytest.mark.parametrize(
    ("hybrid", "sampling"),
    [
        (False, Sampling()),
        (False, Sampling(temperature=0.9, top_k=3, seed=1)),
        (False, PENALISED),
        (True, PENALISED),
    ],
    ids=["greedy", "seeded", "penalised", "hybrid"],
)
def test_drafts_change_neither_a_reply_nor_its_logprobs(tiny, tmp_path, monkeypatch, hybrid, sampling):
    """A few tokens are favoured, so that the random model repeats itself, though not always."""
    sizes = {"hidden": 64, "ffn": 64, "heads": 2, "kv_heads": 1, "delta_heads": 1, "tied_output": False}
    path = tiny_hybrid(tmp_path / "model.gguf", "Q8_0", layers=3, **sizes) if hybrid else tiny
    sampling = replace(sampling, logit_bias={5: 100, 6: 100, 7: 100})
    monkeypatch.setattr(StepCostModel, "step_seconds", lambda _, sequences, positions, tokens: 1 + tokens / 50)
    replies, launched = [], []
    for drafts in (False, True):
        with loaded(path, tuning=RunsAhead(), drafts=drafts) as engine:
            monkeypatch.setattr(engine.runner, "launch", spy := Mock(wraps=engine.runner.launch))
            jobs = [Job(tokens(seed, 9), Recorder(), sampling, 40 + 60 * seed, top_logprobs=2) for seed in range(2)]
            for job in jobs:
                engine.submit(job)
            finish(engine)
        replies.append([pair for job in jobs for pair in zip(job.listener.tokens, job.listener.logprobs, strict=True)])
        launched.append([call.args[0] for call in spy.call_args_list])
    assert len(launched[1]) < len(launched[0]), "no draft token was accepted"
    assert sum(step.num_tokens for step in launched[1]) > sum(step.num_tokens for step in launched[0]), (
        "none was rejected"
    )
    for (plain, plain_logprobs), (drafted, logprobs) in zip(*replies, strict=True):
        assert (drafted, logprobs.chosen) == (plain, pytest.approx(plain_logprobs.chosen, abs=0.01))


def test_steps_dropped_by_a_steer_leave_no_mark_on_the_penalties(engine):
    sampling = Sampling(presence_penalty=100)
    plain = generate(engine, tokens(2, 9), 30, sampling=sampling).tokens
    assert len(set(plain)) == 30
    steered = generate(
        engine, tokens(2, 9), 30, lambda reply: Steer() if len(reply) % 5 == 0 else None, sampling=sampling
    )
    assert steered.tokens == plain


def test_the_cache_keeps_its_contents_as_it_grows(tiny):
    with loaded(tiny) as engine:
        first = generate(engine, tokens(3, 100), 5)
        held = engine.memory().held_bytes
        assert engine.runner.grow_cache(1024)
        assert engine.memory().held_bytes > held
        again = generate(engine, tokens(3, 100), 5)
    assert (again.cached, again.tokens) == (96, first.tokens)
    assert engine.memory().held_bytes == 0


def test_growth_waits_for_the_gpu_only_to_keep_within_the_budget(memory, monkeypatch):
    for budget, expected_waits in ((12_000, 0), (9_000, 2)):
        waits, tight = [], Memory(memory.device, budget)
        monkeypatch.setattr(memory.device, "wait", partial(waits.append, None))
        for buffer in [tight.allocate(1000) for _ in range(4)]:
            tight.enlarge(buffer, 2000)
        tight.drop_outgrown()
        assert (len(waits), tight.held_bytes) == (expected_waits, 8000)
        assert tight.peak_bytes <= budget


def test_decoding_creates_nothing(engine, monkeypatch):
    generate(engine, tokens(4, 9), 3)
    device = engine.runner.workspace.memory.device.handle
    for name in ("create_buffer", "create_bind_group", "create_compute_pipeline"):
        monkeypatch.delattr(type(device), name)
    assert len(generate(engine, tokens(5, 9), 60).tokens) == 60


def test_command_buffers_that_were_made_ahead_and_never_run_are_freed(engine):
    if engine.adapter.webgpu != "wgpu":
        pytest.skip("only wgpu needs a private flag for this")

    def alive():
        engine.runner.queue.drop_pre_encoded()
        gc.collect()
        return generate_report()["hub"]["commandBuffers"]["kept"]

    before = alive()
    for seed in range(3):
        generate(engine, tokens(seed, 9), 6)
        assert alive() <= before


@pytest.mark.parametrize(
    "job",
    [
        {"prompt": []},
        {"prompt": [1024]},
        {"prompt": [-1]},
        {"prompt": [1], "sampling": Sampling(logit_bias={1024: 1})},
        {"prompt": [1], "top_logprobs": 21},
        {"prompt": [1], "max_tokens": 0},
    ],
)
def test_what_would_become_a_bad_index_is_refused(engine, job):
    with pytest.raises(InvalidRequestError):
        engine.submit(Job(listener=Recorder(), **job))


def test_a_prompt_is_refused_and_never_cut(engine):
    with pytest.raises(ContextOverflowError, match="4096 tokens > 4095"):
        engine.submit(Job([1] * 4096, Recorder()))


def test_the_budget_sets_the_window_or_refuses_the_model(tiny):
    file = GgufFile.open(tiny)
    with pytest.raises(DeviceError, match=r"needs (\d+) MB of GPU memory, and 1 MB is available") as refusal:
        check_fit(file, EngineOptions(gpu_memory_mb=1))
    needed = int(str(refusal.value).split("needs ")[1].split()[0])
    with loaded(tiny, gpu_memory_mb=needed) as engine:
        assert 512 <= engine.context_window < 4096
        assert generate(engine, tokens(6, engine.context_window - 3), 100).endings == ["context"]
        assert engine.memory().peak_bytes <= needed << 20


@pytest.mark.parametrize("spare_mb", [0, 1, 7, 20, 40])
@pytest.mark.parametrize("write_model", [tiny_model, tiny_hybrid])
def test_the_peak_stays_within_the_budget_while_the_model_loads_and_its_caches_grow(tmp_path, write_model, spare_mb):
    path = write_model(tmp_path / "model.gguf", "F16", context_window=131_072)
    with pytest.raises(DeviceError, match="needs") as refusal:
        check_fit(GgufFile.open(path), EngineOptions(gpu_memory_mb=1))
    budget_mb = int(str(refusal.value).split("needs ")[1].split()[0]) + spare_mb
    with loaded(path, gpu_memory_mb=budget_mb) as engine:
        budget = engine._budget
        for short_of_the_limit in (1, 0):  # the last growth has the largest old buffer beside the new ones
            assert engine.runner.grow_cache(budget.cache_pages - short_of_the_limit)
            assert engine.runner.grow_cache(budget.state_slots - short_of_the_limit, recurrent=True)
        assert engine.memory().peak_bytes <= budget_mb << 20


def test_a_buffer_limit_that_is_too_small_is_refused_with_both_sizes(tiny):
    with (
        pytest.raises(DeviceError, match=r"buffer of [\d,]+ bytes.* allows 65,536"),
        loaded(tiny, limits=Limits(65_536)),
    ):
        pass


def test_a_gpu_that_has_no_memory_left_for_the_cache_fails_the_load(tiny, monkeypatch):
    monkeypatch.setattr(Memory, "enlarge", Mock(side_effect=OutOfMemoryError("refused")))
    with pytest.raises(DeviceError, match="no memory left for the model's cache"), loaded(tiny):
        pass


def test_a_cancelled_load_frees_its_memory(tiny):
    def cancel(loaded, total):
        if loaded > total / 2:
            raise KeyboardInterrupt

    def buffers():
        return sum(type(each).__name__ == "GPUBuffer" for each in gc.get_objects())

    before = buffers()
    with pytest.raises(KeyboardInterrupt):
        Engine.load(GgufFile.open(tiny), EngineOptions(), cancel)
    gc.collect()
    assert buffers() <= before


def test_an_adapter_that_computes_wrongly_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(self_test.Linear, "commands", lambda *_: [])
    with pytest.raises(DeviceError, match="quantised product wrong"), loaded(tiny):
        pass


@pytest.mark.parametrize("steps", [0, 2, 5, 6])
def test_device_loss_ends_each_job_once_and_a_new_load_works(tiny, steps):
    with loaded(tiny, tuning=RunsAhead(), limits=Limits(workgroup_threads=512)) as engine:
        expected = generate(engine, [1, 2], 4).tokens
        jobs = [Job([1, 2], Recorder(), max_tokens=100) for _ in range(2)]
        for job in jobs:
            engine.submit(job)
        for _ in range(steps):
            engine.step()
        engine.runner.workspace.memory.device.handle.destroy()
        with pytest.raises(DeviceLostError):
            finish(engine)
    assert [[type(ending) for ending in job.listener.endings] for job in jobs] == [[DeviceLostError]] * 2
    with loaded(tiny, limits=Limits(workgroup_threads=512)) as engine:
        assert generate(engine, [1, 2], 4).tokens == expected


def test_a_reload_uses_the_same_device(tiny):
    with loaded(tiny) as first, loaded(tiny) as second:
        assert first.runner.workspace.memory.device is second.runner.workspace.memory.device


@pytest.mark.slow
@pytest.mark.parametrize(("loads", "replies", "reply_tokens"), [(1, 500, 200), (100, 1, 10)], ids=["steps", "loads"])
def test_memory_levels_off_over_100_000_steps_or_100_loads(tiny, loads, replies, reply_tokens):
    host, gpu = [], []
    for _ in range(loads):
        with loaded(tiny, drafts=False) as engine:
            for _ in range(replies):
                assert len(generate(engine, tokens(0, 20), reply_tokens).tokens) == reply_tokens
                gc.collect()
                release_freed_memory()
                host.append(psutil.Process().memory_info().rss)
                gpu.append(engine.memory().held_bytes)
    warm = len(host) // 4
    assert max(host[warm:]) - max(host[:warm]) < 8 << 20
    assert len(set(gpu[warm:])) == 1


@pytest.mark.slow  # forking beside other tests' threads can deadlock; the library's tests fork in a fresh process
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_a_clear_error(engine, tiny):
    def child():
        for use in (engine.step, lambda: check_fit(GgufFile.open(tiny), EngineOptions())):
            with pytest.raises(DeviceError, match="fork"):
                use()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0


SUBGROUP_CHECK = """
import sys
import numpy as np
from minicpm_runtime.worker.gpu.device import Limits
from minicpm_runtime.worker.gpu.runner import Runner
from minicpm_runtime.worker.gpu.tuning import Tuning
from support.engines import loaded, logits_along

with loaded(sys.argv[1], tuning=Tuning(), limits=Limits(), webgpu="wgpu") as engine:
    assert not engine.runner.workspace.memory.device.handle.features - {"core-features-and-limits", "timestamp-query"}
    np.save(sys.argv[2], logits_along(engine, list(range(300, 306)), [1] * 6))
    print(engine.adapter.name)
"""


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_gpu_kernels_need_no_feature_and_no_subgroup_size(tiny, tmp_path, lanes):
    """Lavapipe's subgroup is as wide as its vectors. The device has default limits, no f16 and no subgroups."""
    path = os.pathsep.join([str(Path(__file__).parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    environment = os.environ | {"LP_NATIVE_VECTOR_WIDTH": str(32 * lanes), "PYTHONPATH": path}
    command = [sys.executable, "-c", SUBGROUP_CHECK, tiny, tmp_path / "logits.npy"]
    adapter = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "llvmpipe" not in adapter or f"{32 * lanes} bits" in adapter
    expected = reference_logits(reference_model(tiny), list(range(300, 306)))
    assert np.linalg.norm(np.load(tmp_path / "logits.npy") - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize(("before", "after"), [(0, 0), (1, 0), (0, 1)], ids=["idle", "in flight", "about to launch"])
def test_a_lost_device_is_an_error_without_the_drivers_checks_too(tiny, before, after):
    def submit(count):
        for _ in range(count):
            engine.submit(Job([1, 2], Recorder(), max_tokens=100))

    with loaded(tiny, limits=Limits(workgroup_threads=384), checked_shaders=False) as engine:
        submit(before)
        engine.step()
        engine.runner.device.handle.destroy()
        submit(after)
        with pytest.raises(DeviceLostError):
            engine.step()
            finish(engine)
