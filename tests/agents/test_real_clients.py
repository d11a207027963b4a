"""pydantic-ai, LangChain, LlamaIndex, the Vercel AI SDK and aider. `scripts/test-clients` installs and runs them."""

import asyncio
import json
import os
import re
import shlex
import socket
from pathlib import Path

import pytest

from support.agents import EDITED, SECRET, SETTINGS, TASKS, run_shell
from support.daemon import Installation
from support.upstreams import FORMATS, Call, MockUpstream, Thought, answer

pytestmark = pytest.mark.slow

OWNER = "ada.lovelace@example.test"
LOCAL_QUESTION = "What is the capital of France?"
LOCAL_BACKEND = os.environ.get("CLIENTS_BACKEND", "webgpu")  # llama.cpp is much faster where there is no GPU
PROGRAMS = ["with_pydantic_ai.py", "with_langchain.py", "with_llama_index.py", "with_ai_sdk.mjs"]
CONFIG = """
[redaction]
model = "none"
[llm_clients.cloud]
format = "{protocol}"
base_url = "{cloud}/v1"
[targets.strong]
id = "a-strong-model"
llm_client = "cloud"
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
[targets.small]
id = "a-small-model"
llm_client = "own"
context_window = 2  # so that the cloud takes over every request
[llm_clients.own]
format = "openai_chat"
base_url = "{cloud}/v1"
trusted = true
"""


@pytest.fixture(scope="module")
def installed():
    if [name for _, name in socket.if_nameindex()] != ["lo"] or "INSTALLED_CLIENTS" not in os.environ:
        pytest.skip("run scripts/test-clients")
    return Path(os.environ["INSTALLED_CLIENTS"])


async def run_connected(installation, route, command, folder, **env):
    """Runs a command in a shell that has nothing but what `connect` prints."""
    exports = []
    for client in "openai", "anthropic":
        exports.append((await asyncio.to_thread(installation.run, "connect", client, "--model", route)).stdout)
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "MODEL": route, **env}
    return await run_shell("".join(exports) + f"exec {shlex.join(map(str, command))}", folder, env, seconds=900)


async def run_program(installed, installation, route, program, question, calls_tools):
    # Node looks for packages beside the program.
    copy = installed / "node" / program
    copy.write_text((Path(__file__).parent / "clients" / program).read_text())
    command = ["node" if program.endswith(".mjs") else installed / "frameworks/bin/python", copy]
    variables = {"QUESTION": question, "CALLS_TOOLS": "1" * calls_tools}
    printed = await run_connected(installation, route, command, installation.folder, **variables)
    return json.loads(printed.splitlines()[-1])


def outcomes(daemon):
    """Clients hide some failures by trying again."""
    return {request["outcome"] for request in daemon.get("/v1/activity")[1]["requests"]}


async def play_geographer(request, body):
    """Knows the owner only as the request shows it, masked or not."""
    text, tools = json.dumps(body), [tool.get("function", tool)["name"] for tool in body.get("tools", ())]
    if tools == ["look_up"] and "call_0" not in text:
        owner = re.search(r"Asked by (\S+) :", text)[1]
        parts = [Thought("A tool knows."), Call("call_0", "look_up", json.dumps({"owner": owner}))]
    elif tools and tools != ["look_up"]:
        parts = [Call("call_0", tools[0], '{"city": "Paris"}')]
    else:
        parts = ['{"city": "Paris"}' if "json_schema" in text else "Paris"]
    return await answer(parts)(request, body)


@pytest.mark.parametrize("route", ["plain", "redacted"])
@pytest.mark.parametrize("protocol", FORMATS)
@pytest.mark.parametrize("program", PROGRAMS)
async def test_a_framework_with_a_cloud_model(installed, program, protocol, route, tmp_path):
    installation, question = Installation(tmp_path), f"Asked by {OWNER} : where do I live?"
    async with MockUpstream([play_geographer]) as cloud:
        (tmp_path / "config.toml").write_text(CONFIG.format(cloud=cloud.url, protocol=protocol))
        with installation.start("--config", "config.toml", model=None) as daemon:
            result = await run_program(installed, installation, route, program, question, calls_tools=True)
            assert outcomes(daemon) == {"ok"}
    assert (set(result["answers"]), set(result["looked_up"])) == ({"Paris"}, {OWNER})
    assert (OWNER in repr(cloud.received)) == (route == "plain")


@pytest.mark.parametrize("program", PROGRAMS)
async def test_a_framework_with_a_local_model(installed, program, smollm2_135m, tmp_path):
    """SmolLM2-135M fills in a call that is required, but does not decide to make one."""
    installation = Installation(tmp_path, MINICPM_RUNTIME_BACKEND=LOCAL_BACKEND)
    with installation.with_model(path=smollm2_135m).start() as daemon:
        result = await run_program(installed, installation, "tiny", program, LOCAL_QUESTION, calls_tools=False)
        assert outcomes(daemon) == {"ok"}
    print(*map(repr, result["answers"]), sep="\n")
    assert sum("Paris" in each for each in result["answers"]) > len(result["answers"]) / 2  # it is a small model


async def run_aider(installed, installation, route, *arguments):
    quiet = ["--no-git", "--no-analytics", "--no-check-update", "--no-show-model-warnings", "--no-show-release-notes"]
    command = [installed / "aider/bin/aider", "--model", f"openai/{route}", *quiet, "--yes", *arguments]
    return await run_connected(installation, route, command, installation.folder, LITELLM_LOCAL_MODEL_COST_MAP="True")


async def test_aider_asks_a_local_model(installed, smollm2_135m, tmp_path):
    installation = Installation(tmp_path, MINICPM_RUNTIME_BACKEND=LOCAL_BACKEND)
    with installation.with_model(path=smollm2_135m).start() as daemon:
        printed = await run_aider(installed, installation, "tiny", "--chat-mode", "ask", "-m", LOCAL_QUESTION)
        assert outcomes(daemon) == {"ok"}
    assert "Paris" in printed


async def play_editor(request, body):
    line = re.findall(r"password = [^\s\\]+", json.dumps(body))[-1]
    edited = SETTINGS.replace(f"password = {SECRET}", f"{line}\nold_{line}")
    return await answer([f"settings.ini\n```\n{edited}```\n"])(request, body)


@pytest.mark.parametrize("route", ["plain", "redacted"])
@pytest.mark.parametrize("protocol", FORMATS)
async def test_aider_edits_a_file(installed, protocol, route, tmp_path):
    installation, file = Installation(tmp_path), tmp_path / "settings.ini"
    file.write_text(SETTINGS)
    async with MockUpstream([play_editor]) as cloud:
        (tmp_path / "config.toml").write_text(CONFIG.format(cloud=cloud.url, protocol=protocol))
        with installation.start("--config", "config.toml", model=None) as daemon:
            await run_aider(installed, installation, route, "-m", TASKS[0], file.name)
            assert outcomes(daemon) == {"ok"}
    assert file.read_text() == EDITED
    assert (SECRET in repr(cloud.received)) == (route == "plain")
