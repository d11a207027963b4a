import signal
import socket
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import openai
import psutil
import pytest

from support.daemon import is_gone, wait_for

either_signal = pytest.mark.parametrize(
    "ending", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)], ids=["Ctrl-C", "SIGTERM"]
)


@pytest.fixture
def scratch():
    """A temporary folder for the daemon, with a path short enough for a socket's."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def test_ctrl_c_ends_a_stream_with_an_error_and_leaves_nothing(installation, scratch):
    with installation.start(TMPDIR=str(scratch)) as daemon:
        stream, children = daemon.stream_under_way(), daemon.children()
        daemon.press_ctrl_c()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert daemon.process.wait(30) == 0
    assert all(map(is_gone, children))
    assert list(scratch.iterdir()) == []
    assert "Traceback" not in daemon.log
    assert installation.run("status").returncode == 1


@either_signal
def test_stopping_while_the_model_loads_leaves_nothing(installation, scratch, ending):
    with installation.start(wait=False, TMPDIR=str(scratch)) as daemon:
        children = wait_for(lambda: len(found := daemon.children()) == 2 and found)
        daemon.process.send_signal(ending)
        assert daemon.process.wait(30) == 0
    assert all(map(is_gone, children))
    assert list(scratch.iterdir()) == []
    assert "Traceback" not in daemon.log


def test_sigterm_lets_a_stream_finish(installation):
    with installation.start("--shutdown-timeout", "2m") as daemon:
        stream, children = daemon.stream_under_way(300), daemon.children()
        worker = psutil.Process(daemon.worker()["pid"])
        worker.suspend()
        daemon.process.terminate()
        wait_for(lambda: daemon.record()["state"] == "stopping")
        wait_for(lambda: refuses_connections(daemon.url))
        worker.resume()
        assert list(stream)[-1].usage.completion_tokens == 300
        assert daemon.process.wait(30) == 0
    assert all(map(is_gone, children))


@pytest.mark.slow
def test_a_stream_that_outlasts_the_drain_gets_an_error(installation):
    with installation.start("--shutdown-timeout", "200ms") as daemon:
        stream = daemon.stream_under_way()
        daemon.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert daemon.process.wait(30) == 0


@either_signal
def test_stopping_while_the_hub_is_silent_leaves_nothing(installation, ending):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(60)
        endpoint = f"http://127.0.0.1:{hub.getsockname()[1]}"
        with installation.start(model=None, wait=False, HF_ENDPOINT=endpoint) as daemon, hub.accept()[0]:
            children = daemon.children()
            daemon.process.send_signal(ending)
            assert daemon.process.wait(30) == 0
    assert all(map(is_gone, children))
    assert "Traceback" not in daemon.log


def test_a_killed_supervisor_leaves_no_orphan_socket_or_lock(installation, scratch):
    with installation.start(TMPDIR=str(scratch)) as daemon:
        stream, children, port = daemon.stream_under_way(), daemon.children(), urlsplit(daemon.url).port
        assert list(scratch.iterdir())
        daemon.process.kill()
        wait_for(lambda: all(map(is_gone, children)))
        stream.close()
    assert list(scratch.iterdir()) == []
    assert installation.run("status").returncode == 1
    with installation.start(port=port) as daemon:
        assert daemon.ask().usage.completion_tokens == 4
        children = daemon.children()
        assert "Stopped" in installation.run("stop").stdout
        assert all(map(is_gone, children))
        assert daemon.process.wait(30) == 0


def test_a_killed_supervisor_leaves_nothing_though_its_children_were_suspended(installation, scratch):
    with installation.start(TMPDIR=str(scratch)) as daemon:
        daemon.ask()
        children = daemon.children()
        for child in children:
            child.suspend()
        wait_for(lambda: all(child.status() == psutil.STATUS_STOPPED for child in children))
        daemon.process.kill()
        wait_for(lambda: all(map(is_gone, children)))
    assert list(scratch.iterdir()) == []


def refuses_connections(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) != 0
