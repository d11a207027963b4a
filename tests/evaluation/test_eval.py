"""The command itself, with a real gateway process between two mock models."""

import asyncio
import json

import pytest

from support.daemon import Installation
from support.redaction import KIM
from support.upstreams import OUTPUT_TOKENS, PROMPT_TOKENS, MockUpstream, answer

TASKS = [
    {"prompt": "easy: the capital of France?", "expect": {"contains": "Paris"}, "category": "facts"},
    {"prompt": "easy: the capital of Peru?", "expect": {"contains": "Lima"}, "category": "facts"},
    {"prompt": f"hard: where is {KIM}?", "expect": {"contains": "Lima"}, "secrets": [KIM]},
    {"prompt": "hard: who is Falcon?", "expect": {"contains": "Lima"}, "secrets": ["Falcon"]},
]
CONFIG = """
[llm_clients]
small = {{ format = "openai_chat", base_url = "{small}/v1", trusted = true }}
cloud = {{ format = "anthropic_messages", base_url = "{cloud}", api_key_env = "CLOUD_KEY", max_retries = 0 }}
[targets]
text = {{ id = "small", llm_client = "small" }}
strong = {{ id = "strong", llm_client = "cloud" }}
[routes.agent]
id = "agent"
type = "capability_router"
policy = "cloud_redacted"
text_target = "text"
strong_target = "strong"
"""


async def small_model(request, body):
    if "response_format" not in body:
        return await answer(["Paris"])(request, body)
    rating = {"simple": "easy:" in body["messages"][-1]["content"], "confidence": 0.9}
    return await answer([json.dumps(rating)])(request, body)


@pytest.fixture
async def evaluate(tmp_path):
    async with MockUpstream([small_model]) as small, MockUpstream([["Paris or Lima"]]) as cloud:
        (tmp_path / "config").write_text(CONFIG.format(small=small.url, cloud=cloud.url))
        (tmp_path / "tasks").write_text("\n".join(map(json.dumps, TASKS)))
        installation = Installation(tmp_path, CLOUD_KEY="the-clouds-key")

        async def run(*flags):
            return await asyncio.to_thread(installation.run, "eval", "--config", "config", "--tasks", "tasks", *flags)

        run.cloud = cloud
        yield run


async def test_a_paired_run(evaluate):
    """No detector knows the last task's secret, which must show as a violation."""
    result = await evaluate("--send-tasks-to-cloud", "--json")
    assert result.returncode == 1, result.stderr
    report, call = json.loads(result.stdout), PROMPT_TOKENS + OUTPUT_TOKENS
    figures = ("passed", "local", "passed_locally", "violations", "secrets_sent", "cloud_tokens")
    assert [report["routed"][name] for name in figures] == [2, 2, 1, 1, 0, call]
    assert [report["cloud_only"][name] for name in figures] == [4, 0, 0, 0, 2, 4 * call]
    assert report["cloud_tokens_saved"] == 3 * call
    assert report["routed"]["median_first_token_ms"] > 0 and report["peak_memory"]["host_bytes"] > 10**7
    assert sum("Falcon" in str(received.body) for received in evaluate.cloud.received) == 1
    assert evaluate.cloud.last["max_tokens"] == 1024 + 3000
    assert {received.headers["x-api-key"] for received in evaluate.cloud.received} == {"the-clouds-key"}


async def test_the_table(evaluate):
    result = await evaluate("--send-tasks-to-cloud", "--limit", "2")
    assert result.returncode == 0, result.stderr
    assert "local share 1/2 (50%)" in " ".join(result.stdout.split())


async def test_tasks_for_a_guarded_route_are_not_sent_unasked(evaluate):
    result = await evaluate()
    assert result.returncode == 1 and "--send-tasks-to-cloud" in result.stderr
    assert evaluate.cloud.received == []
