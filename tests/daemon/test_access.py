"""Routes, keys, stored data and flags, through the installed command."""

import asyncio
import os
import signal
import subprocess
from pathlib import Path

import openai
import pytest

from support.daemon import HELLO, Installation, wait_for
from support.upstreams import MockUpstream

EXAMPLE = Path(__file__).parents[2] / "examples" / "minicpm-agent.toml"
ROUTES = """
    [llm_clients.cloud]
    format = "openai_chat"
    base_url = "{url}/v1"
    [targets.strong]
    id = "strong"
    llm_client = "cloud"
    [routes.a]
    id = "a-cloud"
    type = "passthrough"
    target = "strong"
    [routes.b]
    id = "quiet"
    type = "noop"
"""


def test_the_example_defaults_to_its_local_route(tmp_path):
    shown = (
        Installation(tmp_path, MINICPM_AGENT_CLOUD_API_KEY="k").run("start", "--config", EXAMPLE, "--dry-run").stdout
    )
    assert "minicpm-agent-local (local_only, the default): nothing leaves this machine" in shown
    assert "minicpm-agent-cloud (cloud_allowed): prompts may go to a-strong-model at api.example.com, unmasked" in shown


async def test_from_connect_through_a_crash_to_erase_and_revoke(tmp_path):
    def exercise():
        with installation.start("--config", "routes.toml", model=None) as daemon:
            for shown in (daemon.output, installation.run("status").stdout):
                assert "quiet (local_only, the default)" in shown and "strong at 127.0.0.1, unmasked" in shown
            assert installation.run("chat", "Hello").stdout == "OK\n"

            connect = installation.run("connect", "openai")
            assert "quiet (local_only, the default): nothing leaves" in connect.stderr
            key = subprocess.check_output(f'{connect.stdout}printf %s "$OPENAI_API_KEY"', shell=True, text=True)
            assert key not in connect.stdout and key != daemon.key
            assert installation.run("key", "--route", "quiet", "--name", "openai").stdout.strip() == key
            agent = daemon.client.with_options(api_key=key)
            with pytest.raises(openai.PermissionDeniedError):
                agent.chat.completions.create(model="a-cloud", messages=HELLO)

            stored = agent.responses.create(model="minicpm", input="CANARY-PLUM")
            private = daemon.client.responses.create(model="quiet", input="hi")
            os.kill(daemon.record()["gateway"]["pid"], signal.SIGKILL)
            wait_for(lambda: (gateway := daemon.record()["gateway"])["restarts"] and gateway["state"] == "ready")
            assert agent.responses.create(model="quiet", input="more", previous_response_id=stored.id).output_text
            with pytest.raises(openai.NotFoundError):
                agent.responses.retrieve(private.id)
            with pytest.raises(openai.BadRequestError, match="local_only"):
                daemon.client.responses.create(model="a-cloud", input="more", previous_response_id=private.id)
            assert [path.stat().st_mode & 0o777 for path in holding(b"CANARY-PLUM")] == [0o600]

            assert installation.run("erase").returncode == 0 and not holding(b"CANARY-PLUM")
            with pytest.raises(openai.NotFoundError):
                agent.responses.retrieve(stored.id)
            agent.responses.create(model="quiet", input="CANARY-PEAR")

            _, row = installation.run("key", "--list").stdout.splitlines()
            key_id, *facts, _ = row.split()
            assert facts == ["openai", "quiet", "local_only"]
            assert installation.run("key", "--revoke", key_id).returncode == 0
            with pytest.raises(openai.AuthenticationError):
                agent.models.list()
        assert holding(b"CANARY-PEAR")
        assert installation.run("erase").returncode == 0 and not holding(b"CANARY-PEAR")

    def holding(text):
        return [path for path in installation.home.rglob("*") if path.is_file() and text in path.read_bytes()]

    installation = Installation(tmp_path)
    async with MockUpstream([["Hello."]]) as upstream:
        (tmp_path / "routes.toml").write_text(ROUTES.format(url=upstream.url))
        await asyncio.to_thread(exercise)
        assert not upstream.received


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("start --model a --model b", "--model is given 2 times"),
        ("start -p 1 --port=2", "--port/-p is given 2 times"),
        ("chat --think --no-think hi", "--think/--no-think is given 2 times"),
        ("service print --model a --model b", "--model is given 2 times"),
        ("service print --modle a", "--modle"),
        ("service print --dry-run", "would exit at once"),
        ("service uninstall --port 1", "takes no flags"),
        ("start --model=", "is empty"),
        ("key --route=", "is empty"),
        ("key --name agent", "need --route"),
        ("key --list --revoke 1", "only one of"),
        ("key --revoke ../key", "no route key"),
        ("key --route other", "add --config"),
        ("bench --url http://127.0.0.1:1 --drafts", "cannot change the daemon"),
        ("start --config noop.toml --dry-run --max-context 100", "apply to local models"),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(tmp_path, arguments, complaint):
    (tmp_path / "noop.toml").write_text('[routes.only]\nid = "quiet"\ntype = "noop"')
    result = Installation(tmp_path).run(*arguments.split())
    assert result.returncode and complaint in result.stderr and not result.stdout


@pytest.mark.parametrize("while_running", [True, False])
async def test_erase_forgets_the_values_that_were_masked(tmp_path, while_running):
    def reaches_the_cloud(daemon, words):
        daemon.client.chat.completions.create(model="masked", messages=[{"role": "user", "content": words}])
        assert words[:5] in str(cloud.last)
        return "Maple_2153" in str(cloud.last)

    def exercise():
        with installation.start("--config", "routes.toml", model=None) as daemon:
            assert not reaches_the_cloud(daemon, "DB_PASSWORD=Maple_2153")
            assert not reaches_the_cloud(daemon, "Think of Maple_2153")
            if while_running:
                assert installation.run("erase").returncode == 0
                assert reaches_the_cloud(daemon, "Think of Maple_2153")
                return
        assert installation.run("erase").returncode == 0
        with installation.start("--config", "routes.toml", model=None) as daemon:
            assert reaches_the_cloud(daemon, "Think of Maple_2153")

    installation = Installation(tmp_path)
    async with MockUpstream([["Hello."]]) as cloud, MockUpstream([["no rating"]]) as own_server:
        redacted_route = f"""
            [llm_clients.own]
            format = "openai_chat"
            base_url = "{own_server.url}/v1"
            trusted = true
            [targets.small]
            id = "small"
            llm_client = "own"
            [routes.c]
            id = "masked"
            type = "capability_router"
            policy = "cloud_redacted"
            text_target = "small"
            strong_target = "strong"
        """
        (tmp_path / "routes.toml").write_text(ROUTES.format(url=cloud.url) + redacted_route)
        await asyncio.to_thread(exercise)
