"""The examples in docs/configuration.md, routing.md and policy.md run as they are printed."""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

import pytest

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.gateway.config.file import parse_config
from minicpm_runtime.gateway.config.reader import keys_of
from minicpm_runtime.gateway.monitoring.metrics import Metrics
from minicpm_runtime.gateway.monitoring.prometheus import exposition
from minicpm_runtime.gateway.redaction.settings import RedactionSettings
from minicpm_runtime.gateway.settings import Table
from support.gateway import CHAT, greeting, running_gateway

DOCS = "".join(
    (Path(__file__).parents[2] / "docs" / name).read_text("utf-8")
    for name in ("configuration.md", "routing.md", "policy.md")
)


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", DOCS, re.DOTALL | re.MULTILINE)


@pytest.fixture
def config(models, monkeypatch):
    """Every TOML example in one file, with both models behind the mock."""
    monkeypatch.setenv("CLOUD_API_KEY", "a-key")
    text = "\n".join(blocks("toml"))
    assert parse_config(text).local_models == ["minicpm5-1b@f16"]
    return (
        text.replace("https://api.example.com", models.url)
        .replace("http://127.0.0.1:1234", models.url)
        .replace('"runtime"', '"studio"')
    )


async def test_every_example_route_answers(config):
    routes = parse_config(config).routes
    assert len(routes) == 12
    async with running_gateway(config) as callers:
        for route in routes:
            reply = await callers.post(CHAT, greeting(CHAT, route))
            model = reply.headers["x-model-router-selected-model"]
            assert reply.json["choices"][0]["message"]["content"] == f"from {model}"


def test_the_mistakes_read_as_printed(monkeypatch):
    monkeypatch.setenv("CLOUD_API_KEY", "a-key")
    with pytest.raises(ConfigError) as refusal:
        parse_config(blocks("toml")[0] + blocks("toml mistakes")[0], "agent.toml")
    assert str(refusal.value) == blocks("text")[0].strip()


@pytest.mark.parametrize(
    ("number", "printed"), [(0, "strong: the judge's verdict was unusable"), (1, "from a-strong-model")]
)
async def test_the_library_examples_run(config, models, tmp_path, monkeypatch, number, printed):
    (tmp_path / "routes.toml").write_text(config)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{models.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "a-key")
    command = [sys.executable, "-c", blocks("python")[number]]
    result = await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (f"a-strong-model {printed}\n", "")


def test_every_key_and_metric_is_documented():
    def tables(kind):
        return [kind, *(table for subclass in kind.__subclasses__() for table in tables(subclass))]

    keys = {key for subclass in Table.__subclasses__() for table in tables(subclass) for key in keys_of(table)}
    metrics = set(re.findall(r"# TYPE switchyard_(\w+)", exposition(Metrics()).decode()))
    assert {"max_retries", "requests_total"} <= keys | metrics
    elsewhere = keys_of(RedactionSettings).keys()
    assert {name for name in keys | metrics if name not in DOCS} <= elsewhere
