"""What a browser meets: allowed origins, the root path, and paths that do not exist."""

import pytest

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.gateway.config.file import parse_config
from support.gateway import CHAT, greeting, running_gateway

OBSIDIAN = {"origin": "app://obsidian.md"}
ALLOW = "access-control-allow-origin"
NO_KEY = {"x-minicpm-key": None}


async def test_only_a_listed_origin_may_call_and_it_needs_the_key(local):
    async with running_gateway('[runtime]\nallowed_origins = ["App://Obsidian.md/"]', local) as gateway:
        asking = {"access-control-request-headers": "authorization,content-type", **NO_KEY}
        preflight = await gateway.send("OPTIONS", "/v1/chat/completions", OBSIDIAN | asking)
        assert (preflight.status, preflight.headers["access-control-allow-headers"]) == (
            204,
            "authorization, content-type",
        )
        for stream, headers, status in (False, {}, 200), (True, {}, 200), (False, NO_KEY, 401):
            reply = await gateway.post(CHAT, greeting(CHAT, stream=stream), OBSIDIAN | headers)
            assert (reply.status, reply.headers[ALLOW]) == (status, OBSIDIAN["origin"])
        for origin in "app://obsidian.md.example.test", "null":
            for method in "OPTIONS", "GET":
                reply = await gateway.send(method, "/v1/models", {"origin": origin})
                assert reply.status == 403 and ALLOW not in reply.headers and "allowed_origins" in reply.text
        gateway.gateway.reload(parse_config("").serving("local"))
        assert (await gateway.post(CHAT, greeting(CHAT), OBSIDIAN)).status == 403


@pytest.mark.parametrize("origin", ["*", "null", "localhost:3000", "https://*.example.test", "http://localhost/app"])
def test_an_origin_that_could_never_match_is_a_mistake(origin):
    with pytest.raises(ConfigError, match="allowed_origins"):
        parse_config(f'[runtime]\nallowed_origins = ["{origin}"]')


async def test_the_root_leads_a_browser_to_the_page(gateway):
    reply = await gateway.send("GET", "/", {"accept": "text/html,*/*", **NO_KEY}, allow_redirects=False)
    assert (reply.status, reply.headers["location"]) == (302, "/ui")


async def test_the_base_url_is_blamed_only_when_it_is_wrong(gateway):
    for path, is_blamed in ("/chat/completions", True), ("/v1/v1/messages", True), ("/v1/audio/speech", False):
        reply = await gateway.send("POST", path, json={})
        assert (reply.status, "base URL" in reply.text) == (404, is_blamed)
