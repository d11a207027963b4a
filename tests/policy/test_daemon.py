"""The shipped configs, and the classifier on a real worker, whose stand-in has no opinion."""

import json
import signal
from pathlib import Path

import aiohttp

from minicpm_runtime.gateway.config.file import parse_config
from support.daemon import Installation, wait_for
from support.gateway import CHAT, MESSAGES, Callers
from support.policy import POLICIES, body_of, who, why

EXAMPLES = Path(__file__).parents[2] / "examples"
KEY = {"MINICPM_AGENT_CLOUD_API_KEY": "a-cloud-key"}
LOCAL, CLOUD, REDACTED = (f"switchyard/minicpm-agent-{name}" for name in ("local", "cloud", "redacted"))


def example(name, cloud):
    return (EXAMPLES / name).read_text("utf-8").replace("https://api.example.com", cloud.url)


async def test_the_lm_studio_example_serves_each_policy(serve, cloud, monkeypatch):
    monkeypatch.setenv(*next(iter(KEY.items())))
    text = example("lm-studio.toml", cloud).replace("http://127.0.0.1:1234", cloud.url)
    config = parse_config(text)
    assert (config.local_models, config.policies) == ([], set(POLICIES))
    gateway, cloud.script = await serve(text=text), [['{"simple": true, "confidence": 0.9}']]
    for route in (LOCAL, CLOUD, REDACTED):
        replies = [await gateway.post(CHAT, body_of(CHAT, route, image=image)) for image in (False, True)]
        assert [who(reply) for reply in replies] == ["minicpm5-1b@f16", "minicpm-v-4.6"]
    assert all("max_completion_tokens" not in received.body for received in cloud.received)


async def test_the_example_runs_and_its_classifier_costs_a_few_tokens_and_no_cache(tmp_path, cloud):
    installation = Installation(tmp_path, HF_ENDPOINT=cloud.url, **KEY).with_model()
    (tmp_path / "agent.toml").write_text(example("minicpm-agent.toml", cloud).replace("minicpm5-1b@f16", "tiny"))
    with installation.start("--config", tmp_path / "agent.toml") as daemon:
        async with aiohttp.ClientSession() as session:
            gateway = Callers(daemon.url, session, daemon.key)
            main = body_of(MESSAGES, "tiny", "A long conversation. " * 10, max_tokens=1)
            first = (await gateway.post(MESSAGES, main)).json["usage"]
            assert (await gateway.post(CHAT, body_of(CHAT, LOCAL, "One task"))).status == 422 and not cloud.received
            await gateway.send("POST", "/v1/stats/reset")
            reply = await gateway.post(CHAT, body_of(CHAT, REDACTED, "Write to kim@example.test"))
            used = (await gateway.send("GET", "/v1/stats")).json["classifier"]["total_tokens"]
            again = (await gateway.post(MESSAGES, main)).json["usage"]
    assert who(reply) == "a-strong-model" and "with confidence" in why(reply) and "kim@" not in json.dumps(cloud.last)
    assert used["prompt"] - used["cached"] < 64 and used["cached"] > 300 and used["completion"] <= 5
    assert first["input_tokens"] > 16 >= again["input_tokens"]
    events = [json.loads(line)["event"] for line in (installation.home / "audit.jsonl").read_text().splitlines()]
    assert events == ["decision", "decision", "cloud_call", "cloud_result"]


async def test_a_conversation_as_long_as_the_memory_allows_is_rated_and_loses_no_cache(tmp_path):
    target = '[targets.text]\nid = "tiny"\nllm_client = "runtime"\n'
    route = f'[routes.a]\nid = "{LOCAL}"\ntype = "capability_router"\npolicy = "local_only"\ntext_target = "text"\n'
    (path := tmp_path / "routes.toml").write_text(f"{target}{route}classifier_view_chars = 200")
    with Installation(tmp_path).with_model().start("--config", path, "--gpu-memory-mb", 15) as daemon:
        async with aiohttp.ClientSession() as session:
            gateway, window = Callers(daemon.url, session, daemon.key), daemon.worker()["context_window"]
            main = body_of(MESSAGES, "tiny", "~" * (window - 32), max_tokens=1)
            first = (await gateway.post(MESSAGES, main)).json["usage"]
            rated = await gateway.post(CHAT, body_of(CHAT, LOCAL, "🙂" * 160))
            again = (await gateway.post(MESSAGES, main)).json["usage"]
        path.write_text(f"{target}{route}classifier_view_chars = 300")
        daemon.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "a larger classifier_view_chars, needs a restart" in daemon.log)
    assert window - 32 <= first["input_tokens"] < window < 4096
    assert "with confidence" in why(rated) and again["input_tokens"] <= 16
