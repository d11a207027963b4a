"""The detector's and the embedding models' workers, through the installed command."""

import hashlib
import json
import os
import signal

import numpy as np
import openai
import pytest

from support.daemon import Installation, wait_for, with_faults
from support.encoders import tiny_detector, tiny_embedder

# Nothing here sends a prompt, so the cloud's address is never called.
CONFIG = """
[runtime]
vision_idle_seconds = 0.5
gpu_memory_mb = 2000
[redaction]
model = "privacy-filter"
[llm_clients.cloud]
format = "openai_chat"
base_url = "https://cloud.invalid/v1"
[targets.strong]
id = "strong"
llm_client = "cloud"
[targets.text]
id = "tiny"
llm_client = "runtime"
[routes.redacted]
id = "redacted"
type = "capability_router"
policy = "cloud_redacted"
text_target = "text"
strong_target = "strong"
"""


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    installation = Installation(folder).with_model()
    (folder / "config.toml").write_text(CONFIG)
    return installation.with_model("vectors", tiny_embedder(folder / "vectors.gguf", window=20))


def with_tiny_detector(installation):
    """Stores a stand-in as privacy-filter, and returns the environment of a daemon whose manifest pins it."""
    path = tiny_detector(installation.folder / "detector.gguf")
    pin = {"name": path.name, "size": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    entry = {"role": "detector", "repo": "tests/detector", "revision": "main", "files": [pin]}
    env = with_faults() | {"EXTRA_MODELS": json.dumps({"privacy-filter": entry})}
    assert installation.run("approve", path, "--name", "privacy-filter", **env).returncode == 0
    return env


def workers(daemon):
    return {worker["role"]: worker for worker in daemon.record()["workers"]}


def redact(daemon):
    return daemon.client.post(f"{daemon.url}/v1/redact", body={"text": "the build passed"}, cast_to=object)["text"]


def test_the_detector_is_resident_and_an_embedding_model_comes_and_goes(installation):
    with installation.start("--config", "config.toml", model=None, **with_tiny_detector(installation)) as daemon:
        text, detector = workers(daemon).values()
        assert detector["state"] == "ready" and "privacy-filter on " in daemon.output
        assert ("bytes of new text a second" in daemon.output) == detector["adapter"]["software"]
        assert text["memory"]["budget_bytes"] + 1.6e9 <= 2000 << 20

        reply = daemon.client.embeddings.create(model="vectors", input=["a b", "c"])
        assert [np.linalg.norm(row.embedding) for row in reply.data] == pytest.approx([1, 1], abs=1e-5)
        assert reply.usage.prompt_tokens == 7
        with pytest.raises(openai.BadRequestError, match="input 1 has 21 tokens"):
            daemon.client.embeddings.create(model="vectors", input=["a", "a " * 19])
        wait_for(lambda: workers(daemon)["embedding"]["state"] == "unloaded")

        os.kill(detector["pid"], signal.SIGUSR1)  # its driver now reports errors
        with pytest.raises(openai.APIStatusError, match="device was lost"):
            redact(daemon)
        wait_for(lambda: (now := workers(daemon)["detector"])["restarts"] and now["state"] == "ready")
        assert redact(daemon)


def test_a_detector_that_cannot_be_had_stops_start_with_both_remedies(installation):
    result = installation.run("start", "--port", 0, "--config", "config.toml", HF_HUB_OFFLINE="1")
    assert result.returncode and "Could not download privacy-filter" in result.stderr
    assert '[redaction] model = "none"' in result.stderr


def test_a_model_in_the_wrong_role_is_refused(installation):
    assert "vectors writes no text" in installation.run("start", "--model", "vectors").stderr
    (installation.folder / "wrong.toml").write_text(CONFIG.replace("privacy-filter", "vectors"))
    assert "vectors is no privacy detector" in installation.run("start", "--config", "wrong.toml").stderr
