"""A config whose routes are all upstreams: no worker, no GPU, no download."""

import asyncio
import json
import resource
import signal
import ssl
import subprocess
import sys

import openai
import pytest

from support.daemon import HELLO, Installation, wait_for
from support.upstreams import MockUpstream, chat_reply, send_stream, sse


def config(url, route="first"):
    return f"""
    [llm_clients.cloud]
    format = "openai_chat"
    base_url = "{url}/v1"
    [targets.strong]
    id = "strong"
    llm_client = "cloud"
    [routes.only]
    id = "{route}"
    type = "passthrough"
    target = "strong"
    """


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells another process's limits")
def test_a_shells_limit_on_open_files_does_not_limit_requests(tmp_path):
    (path := tmp_path / "routes.toml").write_text('[routes.only]\nid = "quiet"\ntype = "noop"')
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        with Installation(tmp_path).start("--config", path, model=None) as daemon:
            assert daemon.children()[0].rlimit(resource.RLIMIT_NOFILE)[0] >= min(2048, hard)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


async def test_sighup_swaps_the_config_without_dropping_a_stream(tmp_path):
    release = asyncio.Event()

    async def held(request, _):
        frames = sse(chat_reply(["Held for a while."])[1])
        response = await send_stream(request, frames[:2])
        await release.wait()
        await response.write(b"".join(frames[2:]))
        return response

    def reload(daemon, text, logged):
        path.write_text(text)
        daemon.process.send_signal(signal.SIGHUP)
        wait_for(lambda: logged in daemon.log)
        return [model.id for model in daemon.client.models.list()]

    def exercise(url, loop):
        path.write_text(config(url))
        with Installation(tmp_path).start("--config", path, "--routing-log-file", log, model=None) as daemon:
            assert len(daemon.children()) == 1
            stream = daemon.client.chat.completions.create(model="first", messages=HELLO, stream=True)
            assert reload(daemon, "routes = 3", "the old one stays") == ["first"]
            assert reload(daemon, config(url, "second"), "config reloaded") == ["second"]
            assert [route["id"] for route in daemon.record()["routes"]] == ["second"]
            loop.call_soon_threadsafe(release.set)
            assert "".join(c.delta.content or "" for chunk in stream for c in chunk.choices) == "Held for a while."
            assert daemon.client.chat.completions.create(model="second", messages=HELLO).choices[0].message.content

    path, log = tmp_path / "routes.toml", tmp_path / "routing.jsonl"
    async with MockUpstream([held, ["Hello."]]) as upstream:
        await asyncio.to_thread(exercise, upstream.url, asyncio.get_running_loop())
    assert [json.loads(line)["route_id"] for line in log.read_text().splitlines()] == ["first", "second"]


def test_tls_with_a_key_from_the_environment(tmp_path):
    cert, key, routes = tmp_path / "cert.pem", tmp_path / "key.pem", tmp_path / "routes.toml"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    routes.write_text('[routes.only]\nid = "quiet"\ntype = "noop"')
    installation = Installation(tmp_path, MINICPM_RUNTIME_API_KEY="CANARY-K")
    with installation.start("--config", routes, "--tls-cert", cert, "--tls-key", key, model=None) as daemon:
        request = daemon.output[daemon.output.index("curl") :]
        assert "https://" in request
        assert "choices" in json.loads(
            subprocess.run(request, shell=True, env=installation.env, capture_output=True).stdout
        )
        settings = installation.run("connect", "openai")
        assert daemon.url in settings.stdout
        answer = installation.run("chat", "Hello")
        assert (answer.stdout, answer.stderr) == ("OK\n", "")
        assert "CANARY-K" not in daemon.output + daemon.log + settings.stdout
        trusting = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=cert))
        with pytest.raises(openai.AuthenticationError):
            daemon.client.with_options(api_key="wrong", http_client=trusting).models.list()


async def test_a_reload_that_first_asks_for_redaction_stops_sending_in_clear(tmp_path):
    path = tmp_path / "config.toml"

    def exercise(url):
        path.write_text(config(url))
        with Installation(tmp_path).start("--config", path, model=None) as daemon:
            path.write_text(config(url) + 'policy = "cloud_redacted"\n[redaction]\nmodel = "privacy-filter"')
            daemon.process.send_signal(signal.SIGHUP)
            wait_for(lambda: "config reloaded" in daemon.log or "the old one stays" in daemon.log)
            with pytest.raises(openai.InternalServerError, match="restart the daemon"):
                daemon.client.chat.completions.create(model="first", messages=HELLO)

    async with MockUpstream() as upstream:
        await asyncio.to_thread(exercise, upstream.url)
    assert not upstream.received
