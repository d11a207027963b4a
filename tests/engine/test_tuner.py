"""The tuner runs its trials on the real device, but a made-up clock says how long they took."""

import time

import pytest

from minicpm_runtime.worker.gpu import device as device_module
from minicpm_runtime.worker.gpu import tuner as tuner_module
from minicpm_runtime.worker.gpu.device import Device, KernelError
from minicpm_runtime.worker.gpu.kernel_configs import MatvecConfig
from minicpm_runtime.worker.gpu.source import KernelSource, render
from minicpm_runtime.worker.gpu.tuner import Tuner
from minicpm_runtime.worker.gpu.tuning import SoftwareTuning
from support.engines import generate, loaded

PROMPT = list(range(300, 310))


class TwoWays(SoftwareTuning):
    """The second way needs half the workgroups."""

    teams = (8, 16)

    def linear(self, tokens, matrix, cores):
        ways = [
            MatvecConfig(arithmetic="f32", tokens=8, quads=2, teams=teams, lanes=1, unroll=1) for teams in self.teams
        ]
        return self._pick(f"{tokens} x {matrix.description}", ways)


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """The seconds of each timed submission: a millisecond for each workgroup."""
    timings, real_seconds = [], Device.time_commands

    def seconds(device, commands):
        assert real_seconds(device, commands) > 0
        timings.append(sum(x * y * z for *_, x, y, z in commands) / 1000)
        return timings[-1]

    monkeypatch.setenv("MINICPM_RUNTIME_HOME", str(tmp_path))
    monkeypatch.setattr(Device, "time_commands", seconds)
    monkeypatch.setattr(tuner_module, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(Tuner, "typical_steps", lambda tuner: [tuner.probe(1, tokens, 20) for tokens in (1, 100)])
    return timings


def tune(model):
    tuning = TwoWays()
    with loaded(model, tuning=tuning) as engine:
        Tuner(engine.runner, 4).prepare()
        return tuning.picks, generate(engine, PROMPT, 3).tokens


def test_the_quickest_is_picked_and_remembered(tiny, timings, tmp_path):
    picks, reply = tune(tiny)
    assert {pick for work, pick in picks.items() if work.startswith("1 x ") and "256 x 512" in work} == {1}
    with loaded(tiny, tuning=SoftwareTuning()) as engine:
        assert generate(engine, PROMPT, 3).tokens == reply, "the trials leave nothing behind"

    timings.clear()
    assert tune(tiny)[0] == picks
    assert not timings

    (memo,) = (tmp_path / "tuning").iterdir()
    memo.write_text('{"cut off')
    assert tune(tiny)[0] == picks
    assert timings


def test_a_slow_adapter_is_not_given_long_steps(tiny, timings, monkeypatch):
    monkeypatch.setattr(Tuner, "typical_steps", lambda tuner: [tuner.probe(1, n, 0) for n in (*range(1, 9), 100)])
    monkeypatch.setattr(Device, "time_commands", lambda _, commands: timings.append(commands[0][2]) or 1.0)
    picks, _ = tune(tiny)
    assert set(timings) == set(range(1, 9)), "the tokens of each timed step"
    assert any(work.startswith("100 x ") for work in picks), "or the next start would measure again"


@pytest.mark.parametrize("ticks", [(0, 0), (5000, 0), (0, 1 << 50)])
def test_the_hosts_clock_stands_in_for_stamps_that_cannot_be_right(memory, monkeypatch, ticks):
    monkeypatch.setattr(Device, "_read_timestamps", lambda *_: ticks)
    kernel = memory.device.kernel("self_test").bind({"result": memory.allocate(4)})
    started = time.perf_counter()
    assert 0 < memory.device.time_commands([kernel.command(1)]) < time.perf_counter() - started


def test_a_candidate_that_does_not_compile_is_passed_over(tiny, timings, monkeypatch):
    def refusing(name, parameters):
        return KernelSource("no WGSL", {}) if parameters.get("TEAMS") in (24, 32) else render(name, parameters)

    monkeypatch.setattr(device_module, "render", refusing)
    monkeypatch.setattr(TwoWays, "teams", (8, 32))
    assert set(tune(tiny)[0].values()) == {0}
    monkeypatch.setattr(TwoWays, "teams", (24, 32))
    with pytest.raises(KernelError, match=r"could not compile the kernel matvec.*Update its driver"):
        tune(tiny)


def test_picks_that_another_worker_saves_meanwhile_are_kept(tiny, timings, monkeypatch):
    def save_meanwhile(tuner):
        tuner._cache_path().parent.mkdir(exist_ok=True)
        tuner._cache_path().write_text('{"other work": 1}')

    monkeypatch.setattr(Tuner, "warm_up", save_meanwhile)
    own = tune(tiny)[0]
    assert tune(tiny)[0] == own | {"other work": 1}
