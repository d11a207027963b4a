"""`init`, through the installed command, against a mock provider."""

import asyncio
import os
import pty
import select
import subprocess
import tomllib

import pytest
from aiohttp import web

from minicpm_runtime.core.engine_options import AdapterInfo
from minicpm_runtime.runtime.first_run.hardware import recommend_model
from support.daemon import PATIENCE_SECONDS, Installation
from support.upstreams import MockUpstream, answer

KEY = "sk-the-providers-key-0123456789"


async def provide(request, body):
    keys = request.headers.get("x-api-key"), request.headers.get("authorization", "").removeprefix("Bearer ")
    if KEY not in keys and request.path != "/api/v1/models":  # OpenRouter's list is public
        return web.json_response({"error": {"message": "invalid key"}}, status=401)
    if request.method == "GET":
        return web.json_response({"data": [{"id": "big-model", "max_input_tokens": 200_000}, {"id": "other-model"}]})
    return await answer(["from the cloud"])(request, body)


@pytest.fixture
async def cloud():
    async with MockUpstream([provide]) as mock:
        yield mock


@pytest.fixture
def user(tmp_path):
    return Installation(tmp_path, ANTHROPIC_API_KEY=KEY, TERM="dumb")


@pytest.fixture
def init(user, cloud):
    def run(*flags, provider="anthropic", url=cloud.url, **env):
        cloud_flags = ["--provider", provider, "--base-url", url, "--cloud-model", "big-model"]
        return asyncio.to_thread(user.run, "init", *cloud_flags, *flags, **env)

    return run


def written(user):
    return tomllib.loads((user.home / "config.toml").read_text())


async def test_start_serves_what_init_wrote(user, init, cloud):
    result = await init("--model", "none", "--no-detector", "--yes")
    assert result.returncode == 0, result.stderr
    assert KEY not in (user.home / "config.toml").read_text() + result.stdout
    assert written(user)["targets"]["strong"]["context_window"] == 200_000
    with user.start(model=None) as daemon:
        chat = await asyncio.to_thread(user.run, "chat", "Mail kim.lee@corp.test")
        daemon.press_ctrl_c()
    assert chat.stdout == "from the cloud\n" and "kim.lee" not in repr(cloud.received)
    assert "Answered by big-model (passthrough; cloud_redacted). Masked: 1 email." in chat.stderr
    assert "route redacted 1 0% 30 8 12" in " ".join(user.run("status").stdout.split())


@pytest.mark.parametrize(
    ("policy", "routes"), [("local_only", ["local"]), ("cloud_allowed", ["local", "redacted", "cloud"])]
)
async def test_the_routes_go_up_to_the_policy(user, init, cloud, policy, routes):
    user.with_model()
    result = await init("--model", "tiny", "--policy", policy, "--no-detector")
    assert "tiny fits, with a window of" in result.stdout, result.stderr
    assert list(written(user)["routes"]) == routes and written(user)["runtime"]["default_route"] == routes[-1]
    assert bool(cloud.received) == (policy != "local_only")
    assert f"server OK: {', '.join(sorted(routes))}" in user.run("start", "--dry-run").stdout


def test_with_no_terminal_it_names_the_missing_flags(user):
    assert "give --policy, --provider, --cloud-model" in user.run("init").stderr
    assert "give --base-url, --cloud-model" in user.run("init", "--provider", "azure", "--yes").stderr


async def test_a_config_is_replaced_only_on_request_and_then_kept(user, init):
    user.home.mkdir()
    (user.home / "config.toml").write_text("# mine")
    flags = "--model", "none", "--policy", "cloud_redacted", "--no-detector"
    assert "--yes (to replace" in (await init(*flags)).stderr
    assert (user.home / "config.toml").read_text() == "# mine"
    assert (await init(*flags, "--yes")).returncode == 0
    assert (user.home / "config.1.toml").read_text() == "# mine" and written(user)["routes"]


async def test_a_key_that_is_wrong_or_misplaced_stops_it(user, init, cloud):
    own_key = user.run("key", "--route", "minicpm").stdout.strip()
    openrouter = {"provider": "openrouter", "url": f"{cloud.url}/api/v1", "OPENROUTER_API_KEY": "wrong"}
    for flags, keywords, message in [
        ([], {"ANTHROPIC_API_KEY": "wrong"}, "answered 401; check the key in ANTHROPIC_API_KEY"),
        ([], openrouter, "answered 401"),
        ([], {"ANTHROPIC_API_KEY": ""}, "ANTHROPIC_API_KEY is unset"),
        ([], {"ANTHROPIC_API_KEY": own_key}, "this daemon's own key"),
        ([], {"url": f"{cloud.url}?key={KEY}"}, "holds a credential"),
        ([], {"url": f"{cloud.url}?code={KEY}"}, "holds the key itself"),
        (["--api-key-env", KEY], {}, "not the key"),
    ]:
        result = await init("--model", "none", "--yes", *flags, **keywords)
        assert result.returncode == 1 and message in result.stderr and KEY not in result.stderr
    assert not (user.home / "config.toml").exists() and own_key not in repr(cloud.received)


def converse(user, arguments, answers):
    """Runs `init` on a terminal, and types each answer once its question shows."""
    ours, theirs = pty.openpty()
    process = subprocess.Popen([user.command, *arguments], env=user.env, stdin=theirs, stdout=theirs, stderr=theirs)
    try:
        for question, reply in answers:
            shown = b""
            while question.encode() not in shown:
                assert select.select([ours], [], [], PATIENCE_SECONDS)[0], shown
                shown += os.read(ours, 4096)
            os.write(ours, f"{reply}\r".encode())
        return process.wait(PATIENCE_SECONDS)
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


async def test_on_a_terminal_it_asks(user, cloud):
    arguments = ["init", "--base-url", cloud.url, "--no-detector"]
    answers = [("Choice", ""), ("Choice", "99"), ("type a number", "Anthropic"), ("model's id", "big-modle")]
    answers += [("Use big-model?", "y"), ("Choice", "none")]
    assert await asyncio.to_thread(converse, user, arguments, answers) == 0
    config = written(user)
    assert (config["targets"]["strong"]["id"], list(config["routes"])) == ("big-model", ["redacted"])
    assert await asyncio.to_thread(converse, user, arguments, [("Replace it", "")]) != 0
    assert written(user) == config


@pytest.mark.parametrize(
    ("gigabytes", "with_detector", "model"),
    [
        (8, True, "minicpm5-2b@q4_k_m"),
        (4, False, "minicpm5-2b@q4_k_m"),
        (4, True, "minicpm5-1b@q4_k_m"),
        (2, True, None),
    ],
)
def test_the_suggested_model_leaves_room_for_the_detector(gigabytes, with_detector, model):
    assert recommend_model(AdapterInfo("card", "Vulkan", "GPU", False, gigabytes << 30), with_detector) == model
