"""Which WebGPU implementation a worker takes, and what `status` and `doctor` say of it."""

import os
import signal

import openai
import pytest

from support.daemon import wait_for, with_faults


def implementation(daemon):
    adapter = daemon.worker()["adapter"]
    return adapter["webgpu"], adapter["webgpu_reason"]


def configured(installation, choice):
    path = installation.folder / f"{choice}.toml"
    path.write_text(f'schema_version = 1\n[runtime]\nwebgpu = "{choice}"\n')
    return "--config", path


def test_dawn_serves_until_it_crashes_a_worker(matrix_adapter, installation):
    with installation.start() as daemon:
        reply = daemon.ask(temperature=0).choices[0].message
        assert "through dawn (it offers subgroup matrices)" in installation.run("status").stdout
        for fault, expected in (signal.SIGKILL, "dawn"), (signal.SIGSEGV, "wgpu"):
            restarts = daemon.worker()["restarts"]
            os.kill(daemon.worker()["pid"], fault)
            wait_for(lambda: (now := daemon.worker())["restarts"] > restarts and now["state"] == "ready")  # noqa: B023
            assert implementation(daemon)[0] == expected
        assert daemon.ask(temperature=0).choices[0].message == reply
        assert "through wgpu (a worker crashed while Dawn was enabled)" in installation.run("status").stdout
        assert "Warning" not in daemon.log


def test_a_worker_that_loses_its_device_on_dawn_comes_back_on_wgpu(matrix_adapter, installation):
    with installation.start(**with_faults()) as daemon:
        assert implementation(daemon)[0] == "dawn"
        os.kill(daemon.worker()["pid"], signal.SIGUSR1)
        with pytest.raises(openai.APIError):
            daemon.ask()
        wait_for(lambda: (now := daemon.worker())["restarts"] and now["state"] == "ready")
        assert implementation(daemon)[0] == "wgpu"


def test_a_model_that_dawn_cannot_compile_loads_on_wgpu(matrix_adapter, installation):
    with installation.start(**with_faults(), DAWN_FAULT="sample") as daemon:
        assert daemon.ask().usage.completion_tokens == 4
        webgpu, reason = implementation(daemon)
        assert webgpu == "wgpu" and "could not compile the kernel" in reason
        assert daemon.worker()["restarts"] == 0


def test_a_crash_of_dawn_does_not_stop_the_first_start(installation):
    with installation.start(**with_faults(), DAWN_FAULT="crash") as daemon:
        assert daemon.ask().usage.completion_tokens == 4
        assert implementation(daemon) == ("wgpu", "a worker crashed while Dawn was enabled")


@pytest.mark.parametrize(("fault", "reason"), [("absent", "cannot be imported"), ("crash", "crashed")])
def test_doctor_says_why_wgpu_serves(installation, fault, reason):
    result = installation.run("doctor", "--model", "tiny", "--port", 0, **with_faults(), DAWN_FAULT=fault)
    assert result.returncode == 0, result.stdout
    assert "through wgpu" in result.stdout
    assert reason in result.stdout


def test_dawn_must_pass_the_self_test(matrix_adapter, installation):
    result = installation.run("doctor", "--model", "tiny", "--port", 0, **with_faults(), DAWN_FAULT="wrongly")
    assert result.returncode == 0, result.stdout
    assert "summed 1 to 128 as 0 under dawn" in result.stdout


def test_the_setting_is_obeyed(installation):
    result = installation.run("doctor", "--model", "tiny", "--port", 0, *configured(installation, "wgpu"))
    assert "through wgpu (the webgpu setting names it)" in result.stdout
    flags = "--model", "tiny", "--port", 0, *configured(installation, "dawn")
    refused = installation.run("start", *flags, **with_faults(), DAWN_FAULT="absent")
    assert refused.returncode == 1
    assert "wgpudawn, cannot be imported" in refused.stderr
