import asyncio
import socket

import pytest

from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.specs import KnownAnswer, Placement, ProbeSpec
from minicpm_runtime.manifests import MODELS
from minicpm_runtime.runtime.doctor import known_answers
from minicpm_runtime.runtime.plan import probe
from support.daemon import Installation
from support.upstreams import MockUpstream, refusal


def verdicts(result):
    return {line[6:].partition(":")[0]: line[:4].strip() for line in result.stdout.splitlines()}


def test_a_sound_installation_passes(installation):
    result = installation.run("doctor", "--model", "tiny", "--port", 0)
    assert result.returncode == 0, result.stdout + result.stderr
    assert list(verdicts(result)) == ["state", "port", "config", "adapter", "model minicpm-v-4.6", "model tiny"]
    assert "passed the kernel self-test" in result.stdout
    assert "window of 4,096 tokens" in result.stdout


async def test_every_fault_is_found_in_one_run(tmp_path):
    installation = Installation(tmp_path, CLOUD_KEY="CANARY-K").with_model()
    installation.model_path.write_bytes(b"gone")
    async with MockUpstream([refusal(401)]) as refusing, MockUpstream([refusal(200)]) as sound:
        with socket.create_server(("127.0.0.1", 0)) as busy, socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            urls = {"refusing": refusing.url, "sound": sound.url, "down": f"http://127.0.0.1:{closed.getsockname()[1]}"}
            table = '[llm_clients.{}]\nformat = "openai_chat"\nbase_url = "{}/v1"\napi_key_env = "CLOUD_KEY"\n'
            (tmp_path / "c.toml").write_text("".join(table.format(*client) for client in urls.items()))
            flags = ["--config", "c.toml", "--model", "tiny", "--adapter", "absent", "--port", busy.getsockname()[1]]
            result = await asyncio.to_thread(installation.run, "doctor", *flags)
    assert result.returncode == 1
    failed = {subject for subject, verdict in verdicts(result).items() if verdict == "FAIL"}
    assert failed == {"port", "adapter", "model tiny", "upstream refusing", "upstream down"}
    assert verdicts(result)["upstream sound"] == "ok"
    assert [received.path for received in sound.received] == ["/v1/models"]
    assert "CANARY-K" not in result.stdout + result.stderr


@pytest.mark.slow
def test_a_wrong_known_answer_is_a_fault(installation, monkeypatch):
    monkeypatch.setenv("MINICPM_RUNTIME_HOME", str(installation.home))
    with pytest.raises(MiniCPMError, match="was continued with"):
        probe(ProbeSpec(EngineOptions(), Placement("tiny"), [KnownAnswer(["tiny"], "Hi", greedy_ids=[1, 2, 3])]))
    assert {name for answer in known_answers() for name in answer.models} <= MODELS.keys()


@pytest.mark.slow
def test_real_weights_give_their_known_answers(tmp_path, model_cache, smollm2_135m):
    result = Installation(tmp_path).run("doctor", "--port", 0, MINICPM_RUNTIME_HOME=str(model_cache))
    assert result.returncode == 0, result.stdout
    assert "gave its known answers" in result.stdout
