"""Claude Code, Codex CLI and opencode at work. `scripts/test-agents` installs them and runs this with no network."""

import itertools
import json
import shutil
import socket
from pathlib import Path

import aiohttp
import pytest

from standin.model import write_standin
from support.agents import AGENTS, EDITED, ENDINGS, SECRET, SETTINGS, WINDOW, LongTask, PlayedTask
from support.daemon import Installation
from support.standins import tiny_model
from support.strict_provider import SETUPS, StrictProvider
from support.upstreams import MockUpstream, answer, refusal

pytestmark = pytest.mark.slow

TEMPLATE = Path(__file__).parents[3] / "shared" / "models" / "text" / "chat_template-2B.jinja"
HOSTED = [setup for setup in SETUPS if setup[0] not in ("azure", "ollama", "lm-studio", "vllm", "sglang")]
CONFIG = """
schema_version = 1
[redaction]
model = "none"
[llm_clients.rater]
format = "openai_chat"
base_url = "{rater}/v1"
trusted = true
max_retries = 0
[llm_clients.cloud]
format = "{protocol}"
base_url = "{cloud}"
{provider}
[targets.small]
id = "a-small-model"
llm_client = "rater"
context_window = 131072
[targets.strong]
id = "{model}"
llm_client = "cloud"
context_window = 131072
[routes.plain]
id = "plain"
type = "passthrough"
target = "strong"
[routes.redacted]
id = "redacted"
type = "capability_router"
policy = "cloud_redacted"
text_target = "small"
strong_target = "strong"
"""


@pytest.fixture(params=AGENTS, ids=lambda agent: agent.client)
def agent(request):
    if [name for _, name in socket.if_nameindex()] != ["lo"] or not shutil.which(request.param.program):
        pytest.skip("run scripts/test-agents")
    return request.param


async def do_the_task(agent, setup, route, folder, local_turns=()):
    """Returns the agent's turns as the models got them, the provider, and every request that reached it.

    On the redacted route the local model answers `local_turns`, and fails on the others, which the cloud takes over.
    """
    name, protocol, model = setup
    file = folder / "project" / "settings.ini"
    file.parent.mkdir(parents=True)
    file.write_text(SETTINGS)
    task, installation = PlayedTask(agent, file), Installation(folder)
    provider = StrictProvider(name, task)

    async def local_model(request, body):
        if "simple" in str(body.get("response_format")):
            return await answer([json.dumps({"simple": bool(local_turns), "confidence": 1})])(request, body)
        is_local = not body.get("tools") or len(task.turns) in local_turns
        return await (answer(task(body)) if is_local else refusal(400))(request, body)

    async with MockUpstream([provider]) as cloud, MockUpstream([local_model]) as rater:
        address = cloud.url if protocol == "anthropic_messages" else f"{cloud.url}/v1"
        named = "" if name == "any" else f'provider = "{name}"'
        config = CONFIG.format(rater=rater.url, cloud=address, protocol=protocol, provider=named, model=model)
        (folder / "config.toml").write_text(config)
        with installation.start("--config", "config.toml", model=None) as daemon:
            printed = await agent.run(installation, route, file.parent)
            activity = daemon.get("/v1/activity")[1]["requests"]
    print(agent.client, *setup, route, "hits:", provider.hits, "signatures:", provider.returned)
    assert provider.refusals == []
    assert [output.splitlines()[-1] for output in printed] == ENDINGS
    assert file.read_text() == EDITED
    assert {request["outcome"] for request in activity} == {"ok"}  # an agent hides some refusals by trying again
    return task.turns, provider, cloud.received


@pytest.mark.parametrize("route", ["plain", "redacted"])
@pytest.mark.parametrize("setup", HOSTED, ids="-".join)
async def test_an_agent_reads_and_edits_a_file(agent, setup, route, tmp_path):
    turns, _, received = await do_the_task(agent, setup, route, tmp_path, local_turns=(0, 3))
    assert len(turns) == 5
    assert sum("tools" in each.body for each in received) == (5 if route == "plain" else 3)
    assert (SECRET in repr(received)) == (route == "plain")


async def test_redaction_costs_an_agent_no_cache_hits(agent, tmp_path):
    """The plain route passes the agent's own requests through. Translation regroups blocks, so hits count as shares."""
    setup = next(setup for setup in HOSTED if setup[1] == agent.protocol)
    shares = []
    for route in ("plain", "redacted"):
        _, provider, received = await do_the_task(agent, setup, route, tmp_path / route)
        hits = [hit for hit, each in zip(provider.hits, received, strict=True) if each.body.get("tools")]
        shares.append([cached / before for (_, before), (cached, _) in itertools.pairwise(hits)])
    assert max(shares[0]) > 0.9
    assert all(redacted >= plain - 0.02 for plain, redacted in zip(*shares, strict=True))


@pytest.mark.parametrize("window", [f"context_window = {WINDOW}", ""], ids=["known", "unknown"])
async def test_an_agent_outgrows_the_window_and_goes_on(agent, window, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    task, installation = LongTask(agent, project), Installation(tmp_path)
    async with MockUpstream([task]) as cloud:
        config = CONFIG.format(
            rater=cloud.url, cloud=f"{cloud.url}/v1", protocol="openai_chat", provider="", model="strong"
        )
        (tmp_path / "config.toml").write_text(config.replace("context_window = 131072", window))
        with installation.start("--config", "config.toml", model=None):
            # opencode finishes the task after a refusal, but still exits with 1.
            printed = await agent.run(installation, "plain", project, int(agent.client == "opencode" and not window))
    assert [output.splitlines()[-1] for output in printed] == ENDINGS
    assert 1 <= task.summaries <= 3


@pytest.fixture(scope="module", params=["narrow", "wide"])
def standin(request, tmp_path_factory):
    """Both have one layer, and the 2B's vocabulary. The wide one has its shape too."""
    if not TEMPLATE.exists():
        pytest.skip("MiniCPM5's chat template is absent")
    path, template = tmp_path_factory.mktemp("standin") / "model.gguf", TEMPLATE.read_text("utf-8")
    if request.param == "narrow":
        shape = {"layers": 1, "hidden": 64, "ffn": 64, "heads": 1, "kv_heads": 1, "head_size": 32}
        return tiny_model(path, template=template, vocab=130_560, context_window=WINDOW, **shape)
    write_standin("minicpm5-2b@q4_k_m", path, layers=1, template=template)
    return path


async def test_later_turns_come_from_the_cache(agent, standin, tmp_path):
    """The requests are recorded in the agent's own protocol, which the gateway passes through."""
    turns, _, _ = await do_the_task(agent, ("any", agent.protocol, "strong"), "plain", tmp_path)
    limit = "max_output_tokens" if agent.protocol == "openai_responses" else "max_tokens"
    with Installation(tmp_path).with_model(path=standin).start() as daemon:
        headers, unlimited = {"x-api-key": daemon.key}, aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(daemon.url, headers=headers, timeout=unlimited, raise_for_status=True) as http:
            for body in turns:
                async with http.post(agent.path, json=body | {"model": "tiny", limit: 1}) as reply:
                    await reply.read()
        usages = [request["usage"] for request in daemon.get("/v1/activity")[1]["requests"]]
    counts = [(usage["cached_tokens"], usage["prompt_tokens"]) for usage in usages]
    print(agent.client, *(f"{cached}/{whole}" for cached, whole in counts))
    assert len(counts) == len(turns)
    assert all(cached >= 0.95 * whole for cached, whole in counts[1:])
