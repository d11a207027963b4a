"""The vision worker's life cycle, with a tiny text model in its role."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import filelock
import openai
import psutil
import pytest

from minicpm_runtime.manifests import MODELS
from support.daemon import HELLO, is_gone, wait_for, with_faults
from support.hub import running_hub
from support.hybrids import tiny_hybrid

IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}]


def vision(daemon):
    return next(worker for worker in daemon.get("/v1/status")[1]["workers"] if worker["role"] == "vision")


def test_it_loads_once_on_first_need_and_unloads_when_idle_though_polled(installation, tmp_path):
    def unloaded():
        assert daemon.get("/health")[0] == daemon.get("/v1/models")[0] == 200
        daemon.client.get(f"{daemon.url}/metrics", cast_to=str)
        return vision(daemon)["state"] == "unloaded"

    config = tmp_path / "idle.toml"
    config.write_text("[runtime]\nvision_idle_seconds = 0.3\ngpu_memory_mb = 2000\n")
    installation.with_model("eyes", installation.folder / "tiny.gguf")
    with installation.start("--config", config, "--vision-model", "eyes") as daemon, ThreadPoolExecutor() as pool:
        assert unloaded() and len(daemon.children()) == 2
        streams = [pool.submit(daemon.ask, 4000, "eyes", stream=True) for _ in range(2)]
        assert daemon.ask().usage.completion_tokens == 4
        with streams[0].result() as stream, streams[1].result():
            for _ in zip(range(3), stream, strict=False):
                pass
            worker = psutil.Process(wait_for(lambda: (now := vision(daemon))["state"] == "ready" and now["pid"]))
            worker.suspend()  # so that the requests outlast the idle time
            with pytest.raises(AssertionError, match="timed out"):
                wait_for(lambda: vision(daemon)["state"] != "ready", 1)
            budgets = [each["memory"]["budget_bytes"] for each in daemon.record()["workers"]]
            assert min(budgets) > 900 << 20 and sum(budgets) <= 2000 << 20
            worker.resume()
        wait_for(unloaded)
        assert is_gone(worker) and vision(daemon)["memory"] is None
        assert daemon.log.count('"event": "ready"') == 1

        with daemon.ask(4000, "eyes", stream=True) as stream, pytest.raises(openai.APIError, match="signal 9"):
            os.kill(wait_for(lambda: vision(daemon)["pid"]), signal.SIGKILL)
            list(stream)
        assert daemon.ask(4, "eyes").usage.completion_tokens == 4
        assert vision(daemon)["failures"] == 1


@pytest.mark.slow
def test_it_is_downloaded_on_first_need_with_heartbeats_while_text_flows(installation):
    with (
        running_hub(files={"late.gguf": installation.model_path.read_bytes()}) as hub,
        installation.start("--vision-model", "late", **with_faults(hub, late="late.gguf")) as daemon,
    ):
        assert not hub.requests
        with daemon.full_disk(), pytest.raises(openai.InternalServerError, match="too full"):
            daemon.ask(model="late")
        lock = filelock.FileLock(installation.home / "models" / ".late.lock")  # holds the download up
        lock.acquire()
        with daemon.client.chat.completions.with_streaming_response.create(
            model="late", messages=HELLO, max_tokens=2, stream=True
        ) as reply:
            lines = reply.iter_lines()
            assert next(lines) == ": keep-alive"
            wait_for(lambda: vision(daemon)["stage"] == "wait")
            assert daemon.ask().usage.completion_tokens == 4
            lock.release()
            assert "data: [DONE]" in lines


def test_a_vision_model_that_cannot_run_is_refused_from_its_header(installation, tmp_path):
    with running_hub() as hub, installation.start("--gpu-memory-mb", 300, HF_ENDPOINT=hub.url) as daemon:
        name = MODELS["minicpm-v-4.6"].files[0].name
        hub.files[name] = tiny_hybrid(tmp_path / name).read_bytes()  # which would fit, but for its projector
        with pytest.raises(openai.InternalServerError, match="MB of GPU memory") as refusal:
            daemon.ask(model="minicpm", messages=IMAGE)
        assert refusal.value.status_code == 503 and not any("mmproj" in path for path, _ in hub.requests)
        assert vision(daemon)["state"] == "unloaded"
        assert daemon.ask(model="minicpm").usage.completion_tokens == 4
