import os
import shutil
import signal
import tempfile
from pathlib import Path

import openai
import psutil
import pytest

from support.daemon import Installation, is_gone, wait_for

FAULTS = str(Path(__file__).with_name("faults"))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        pytest.param(signal.SIGABRT, "signal 6", marks=pytest.mark.slow),
        (signal.SIGUSR1, "device was lost"),
        pytest.param(signal.SIGSTOP, "hung for 3 s", marks=pytest.mark.slow),
    ],
    ids=["abort", "device loss", "hang"],
)
def test_a_failed_worker_costs_one_error_and_is_replaced(installation, fault, cause):
    with installation.start("--hang-timeout", "3s" if fault == signal.SIGSTOP else "60s", PYTHONPATH=FAULTS) as daemon:
        stream = daemon.stream_under_way()
        worker = psutil.Process(daemon.worker()["pid"])
        worker.send_signal(fault)
        with pytest.raises(openai.APIError, match=cause):
            list(stream)
        assert daemon.get("/health")[0] in (200, 503)
        assert daemon.ask().usage.completion_tokens == 4
        status = daemon.get("/v1/status")[1]["workers"][0]
        assert (status["state"], status["restarts"]) == ("ready", 1)
        assert cause in status["last_error"]
        assert is_gone(worker)


def test_a_crashed_gateway_returns_on_its_port_and_keeps_the_worker(installation):
    with installation.start() as daemon:
        stream, worker = daemon.stream_under_way(), daemon.worker()["pid"]
        os.kill(daemon.record()["gateway"]["pid"], signal.SIGKILL)
        with pytest.raises(Exception, match=r"(?i)connection"):
            list(stream)
        wait_for(lambda: (gateway := daemon.record()["gateway"])["restarts"] and gateway["state"] == "ready")
        assert daemon.ask().usage.completion_tokens == 4
        assert daemon.worker()["pid"] == worker


def test_a_restarted_gateway_reaches_a_worker_whose_socket_folder_was_cleaned_away(installation):
    with tempfile.TemporaryDirectory() as parent:  # tmp_path is too long for a socket
        (folder := Path(parent, "tmp")).mkdir()
        with installation.start(TMPDIR=str(folder)) as daemon:
            shutil.rmtree(folder)
            assert daemon.ask().usage.completion_tokens == 4
            os.kill(daemon.record()["gateway"]["pid"], signal.SIGKILL)
            wait_for(lambda: (gateway := daemon.record()["gateway"])["restarts"] and gateway["state"] == "ready")
            assert daemon.ask().usage.completion_tokens == 4
            assert "were deleted" in daemon.worker()["last_error"]


@pytest.mark.slow
def test_a_crash_loop_shows_its_cause_and_ends_when_that_is_mended(tmp_path):
    installation = Installation(tmp_path).with_model()
    with installation.start() as daemon:
        path = installation.model_path
        sound = path.read_bytes()
        path.write_bytes(sound[:-4] + b"evil")
        os.kill(daemon.worker()["pid"], signal.SIGKILL)
        wait_for(lambda: daemon.worker()["state"] == "crash_loop")
        assert str(path) in daemon.worker()["last_error"]
        assert daemon.get("/health")[0] == 503
        with pytest.raises(openai.InternalServerError, match="keeps failing"):
            daemon.ask()
        assert "crash loop" in installation.run("status").stdout
        path.write_bytes(sound)
        wait_for(lambda: daemon.get("/health")[0] == 200)
        assert daemon.ask().usage.completion_tokens == 4
