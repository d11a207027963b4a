"""The library as a whole program meets it: importing, threads, forks and exit."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import minicpm_runtime
from minicpm_runtime import DeviceLostError, MiniCPM5ForCausalLM
from support.standins import tiny_model

PREAMBLE = """
import os, sys
from minicpm_runtime import *
model = MiniCPM5ForCausalLM.from_pretrained(sys.argv[1])
hello = [{"role": "user", "content": "Hello"}]
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


def run_program(source, *arguments):
    command = [sys.executable, "-c", source, *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout.strip()


def test_importing_is_light():
    source = """
        import sys, minicpm_runtime
        print([name for name in sys.modules if name.startswith(("minicpm_runtime.", "numpy"))])
        from minicpm_runtime import *
        print("wgpu" in sys.modules)
    """
    assert run_program(textwrap.dedent(source)) == "[]\nFalse"


def test_unknown_names_are_attribute_errors():
    assert "Agent" in dir(minicpm_runtime) and not hasattr(minicpm_runtime, "Agnet")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_forked_child_gets_a_clear_error_and_the_parent_exits_in_mid_turn(path):
    source = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        turn = model.create_session().generate(hello, ignore_eos=True, max_new_tokens=4000)
        if os.fork() == 0:
            attempts = (
                turn.result,
                lambda: model.create_session().generate(hello).result(),
                model.memory_stats,
                lambda: MiniCPM5ForCausalLM.from_pretrained(sys.argv[1]),
            )
            for attempt in attempts:
                try:
                    attempt()
                except DeviceError as error:
                    print("spawn" in str(error), flush=True)
            model.dispose()
            sys.exit()
        os.wait()
        print(model.create_session().generate(hello, max_new_tokens=2, ignore_eos=True).result().finish_reason)
    """
    assert run_program(PREAMBLE + textwrap.dedent(source), path).split() == ["True"] * 4 + ["length"]


def test_a_thread_may_go_on_generating_after_the_main_one_ends(path):
    source = """
        import threading

        def chat():
            threading.main_thread().join()
            turns = [model.create_session().generate(hello, ignore_eos=True, max_new_tokens=12) for _ in range(2)]
            print([turn.result().usage.completion_tokens for turn in turns])

        threading.Thread(target=chat).start()
    """
    assert run_program(PREAMBLE + textwrap.dedent(source), path) == "[12, 12]"


def test_many_threads_share_a_model(path):
    def reply(number):
        history = [{"role": "user", "content": f"Question {number % 2}"}]
        return model.create_session().generate(history, max_new_tokens=3, ignore_eos=True).result()

    with MiniCPM5ForCausalLM.from_pretrained(path) as model, ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(reply, range(8)))
    assert [result.usage.completion_tokens for result in replies] == [3] * 8
    assert [result.message for result in replies] == [replies[0].message, replies[1].message] * 4


@pytest.mark.slow
def test_memory_is_flat_over_many_loads(path):
    sizes = []
    for _ in range(100):
        with MiniCPM5ForCausalLM.from_pretrained(path) as model:
            model.create_session().generate([{"role": "user", "content": "Hi"}], max_new_tokens=2).result()
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[30] < 50 << 20


async def test_an_idle_model_finds_out_that_its_device_is_lost(path):
    with MiniCPM5ForCausalLM.from_pretrained(path) as model:
        loaded = model._loaded
        await loaded.thread.call(loaded.model.engine.runner.workspace.memory.device.handle.destroy)
        assert isinstance(model.lost.result(timeout=60), DeviceLostError)


async def test_a_lost_device_fails_the_turn_and_a_reload_works(path):
    hello = [{"role": "user", "content": "Hello"}]
    model = MiniCPM5ForCausalLM.from_pretrained(path)
    loaded = model._loaded
    await loaded.thread.call(loaded.model.engine.runner.workspace.memory.device.handle.destroy)
    with pytest.raises(DeviceLostError):
        await model.create_session().generate(hello)
    assert model.lost.done() and isinstance(await model.lost, DeviceLostError)
    with pytest.raises(DeviceLostError):
        await model.create_session().generate(hello)
    model.dispose()
    with MiniCPM5ForCausalLM.from_pretrained(path) as fresh:
        reply = await fresh.create_session().generate(hello, ignore_eos=True, max_new_tokens=2)
    assert (reply.usage.completion_tokens, reply.usage.cached_tokens) == (2, 0)
