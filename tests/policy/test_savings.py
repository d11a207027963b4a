"""The ledger agrees with a provider's own bill, and survives restarts."""

import asyncio
import json
import random
import sqlite3
from collections import Counter
from contextlib import closing
from fractions import Fraction

import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families
from structlog.testing import capture_logs

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.gateway.config.file import parse_config
from minicpm_runtime.gateway.keys import KeyStore
from support.daemon import Installation
from support.gateway import CHAT, MESSAGES, RESPONSES, running_gateway
from support.policy import ALLOWED, LOCAL_ONLY, REDACTED, body_of, policy_config, rated
from support.upstreams import PATHS, REPLIES, STREAM_ERRORS, broken_off, refusal, send_stream, sse

PRICES = "prices = { input = 3.1, output = 15.7, cache_read = 0.31, cache_write = 3.875 }"
RATES = {"fresh": "3.1", "completion_tokens": "15.7", "cached_tokens": "0.31", "cache_creation_tokens": "3.875"}
TOKENS = ("prompt_tokens", "cached_tokens", "cache_creation_tokens", "completion_tokens")


class Bill(Counter):
    """What a provider charges: for every token that it reports, whatever becomes of the call."""

    @property
    def money(self):
        return float(sum(self[name] * Fraction(rate) for name, rate in RATES.items()) / 1_000_000)

    def reply(self, rng, ending):
        """A handler that ends in "ok", "error" after some text, "early" before any, or "hang"."""

        async def handle(request, body):
            protocol = PATHS[request.path]
            fresh, cached, output = (rng.randrange(1, 9000) for _ in range(3))
            written = rng.randrange(500) if protocol == MESSAGES else 0
            output = 1 if protocol == MESSAGES and ending != "ok" else output  # all that message_start counts
            self.update(fresh=fresh, cached_tokens=cached, cache_creation_tokens=written, completion_tokens=output)
            self.update(prompt_tokens=fresh + cached + written)
            whole, frames = REPLIES[protocol](["from the cloud"])
            if protocol == MESSAGES:
                usage = {"input_tokens": fresh, "cache_read_input_tokens": cached}
                usage["cache_creation_input_tokens"] = written
                frames[0]["message"]["usage"] = usage | {"output_tokens": 1}
                whole["usage"], frames[-2]["usage"] = usage | {"output_tokens": output}, {"output_tokens": output}
            elif protocol == CHAT:
                whole["usage"] |= {"prompt_tokens": fresh + cached, "completion_tokens": output}
                whole["usage"]["prompt_tokens_details"]["cached_tokens"] = cached
            else:
                whole["usage"] |= {"input_tokens": fresh + cached, "output_tokens": output}
                whole["usage"]["input_tokens_details"]["cached_tokens"] = cached
            if not body.get("stream"):
                return web.json_response(whole)
            if protocol == RESPONSES and ending == "error":
                failed = whole | {"status": "failed", "error": {"code": "server_error", "message": "died"}}
                frames[-1] |= {"type": "response.failed", "response": failed}
            elif ending != "ok":
                frames = frames[: 1 if ending == "early" else -3] + [STREAM_ERRORS[protocol]] * (ending != "hang")
            return await send_stream(request, sse(frames), hang=ending == "hang")

        return handle

    def check(self, totals):
        assert {name: totals[name] for name in TOKENS} == {name: self[name] for name in TOKENS}
        assert totals["spend"] == self.money


async def savings(gateway):
    return (await gateway.send("GET", "/v1/stats")).json["savings"]


async def leave_in_mid_reply(gateway, cloud, body):
    cloud.abandoned.clear()
    async with gateway.stream(CHAT, body) as response:
        await response.content.readuntil(b"from")
        response.close()
    await asyncio.wait_for(cloud.abandoned.wait(), 10)


# The endings in which each protocol still reports its usage.
@pytest.mark.parametrize(
    ("protocol", "endings"), [(MESSAGES, ["error", "early", "hang"]), (RESPONSES, ["error"]), (CHAT, [])]
)
async def test_the_totals_are_what_the_provider_billed_across_restarts(cloud, local, tmp_path, protocol, endings):
    rng, bills, local.rating = random.Random(7), {route: Bill() for route in ("plain", ALLOWED, REDACTED)}, rated(False)
    config, answered = policy_config(cloud.url, cloud=protocol, strong=PRICES), 0
    for _ in range(2):
        async with running_gateway(config, local, {"eyes": local}, home=tmp_path) as gateway:
            for route, bill in bills.items():
                for ending in [*endings, "refused", "ok", "ok"]:
                    cloud.script = [refusal(500) if ending == "refused" else bill.reply(rng, ending)]
                    body = body_of(CHAT, route, stream=ending != "ok" or rng.random() < 0.5)
                    await (leave_in_mid_reply(gateway, cloud, body) if ending == "hang" else gateway.post(CHAT, body))
                    answered += ending == "ok"
            found, metrics = await savings(gateway), (await gateway.send("GET", "/metrics")).text
    for route, bill in bills.items():
        bill.check(found["by_route"][route])
    Bill(sum(bills.values(), Counter())).check(found["total"])
    assert found["by_key"] == {"owner": found["total"]}
    assert (found["total"]["cloud_calls"], found["total"]["cloud_answers"]) == (len(cloud.received), answered)
    assert found["total"]["unreported_calls"] == 6 * len(endings)
    [spend] = [each for each in text_string_to_metric_families(metrics) if each.name == "switchyard_ledger_spend"]
    assert {sample.labels["route"]: sample.value for sample in spend.samples} == {
        route: bill.money for route, bill in bills.items()
    }


async def test_a_reply_that_is_retried_is_billed_too(serve, cloud):
    text = policy_config(cloud.url, cloud=MESSAGES, strong=PRICES).replace("max_retries = 0", "max_retries = 1")
    gateway, bill, rng = await serve(text=text), Bill(), random.Random(1)
    cloud.script = [bill.reply(rng, "early"), bill.reply(rng, "ok")]
    await gateway.post(CHAT, body_of(CHAT, "plain", stream=True))
    assert len(cloud.received) == 2
    bill.check((await savings(gateway))["total"])


async def test_a_call_whose_cost_is_unknown_is_counted_as_such(gateway, cloud):
    cloud.script = [broken_off("from", "hang")]
    await leave_in_mid_reply(gateway, cloud, body_of(CHAT, "plain", stream=True))
    total = (await savings(gateway))["total"]
    assert (total["unreported_calls"], total["unpriced_calls"], total["spend"], total["local_share"]) == (1, 1, 0, None)


async def test_local_answers_save_the_clouds_price_and_status_shows_it_by_key(cloud, local, tmp_path):
    installation = Installation(tmp_path)
    installation.home.mkdir()
    keys = KeyStore(installation.home)
    key = keys.issue(ALLOWED, ALLOWED, "codex")
    config = policy_config(cloud.url, strong="prices = { input = 100, output = 500 }")
    async with running_gateway(config, local, {"eyes": local}, home=installation.home) as gateway:
        for route in (ALLOWED, ALLOWED, LOCAL_ONLY):
            await gateway.post(CHAT, body_of(CHAT, route), {"x-minicpm-key": keys.secret(key)})
        await gateway.post(CHAT, body_of(CHAT, "plain"))
        await gateway.send("POST", "/v1/stats/reset")
        found = await savings(gateway)
    # A local answer has 10 + 2 tokens, and the cloud's 30 + 12.
    assert (found["total"]["local_share"], found["total"]["estimated_saving"]) == (0.75, 0.006)
    assert {name: totals["spend"] for name, totals in found["by_key"].items()} == {key.id: 0, "owner": 0.009}
    assert json.loads(installation.run("status", "--json").stdout)["savings"] == found
    rows = [" ".join(line.split()) for line in installation.run("status").stdout.splitlines()]
    assert f"key {key.id} (codex) 3 100% 0 0 0 - 0.0060" in rows
    assert "in all 4 75% 30 8 12 0.0090 0.0060" in rows


@pytest.mark.parametrize("fault", ["damaged", "later release"])
async def test_a_ledger_that_cannot_be_used_costs_no_answer_and_no_entry(cloud, local, tmp_path, fault):
    path = tmp_path / "ledger.sqlite"
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 99")
    if fault == "damaged":
        path.write_bytes(b"not a database" * 100)
    async with running_gateway(policy_config(cloud.url), local, {"eyes": local}, home=tmp_path) as gateway:
        assert (await gateway.post(CHAT, body_of(CHAT, "plain"))).status == 200
        assert fault in (await savings(gateway))["error"]
        assert (await gateway.send("GET", "/metrics")).status == 200
        path.unlink()
        assert (await savings(gateway))["total"]["prompt_tokens"] == 30


@pytest.mark.parametrize(
    ("prices", "message"),
    [
        ("{ input = 1 }", "prices.output: is required"),
        ("{ input = -1, output = 1 }", "prices.input: expected a number >= 0"),
        ("{ input = nan, output = 1 }", "prices.input: expected a number"),
        ('{ input = "$3", output = 1 }', "prices.input: expected a number"),
    ],
)
def test_a_mistake_in_prices_is_named(prices, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(policy_config("http://127.0.0.1:1", strong=f"prices = {prices}"))


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failed_turn_leaves_one_line_with_no_content(gateway, cloud, stream):
    quoting = refusal(400, {"error": {"message": "bad: marmalade", "code": "about marmalade"}})
    cloud.script = [["fine"], broken_off("marmalade", "error") if stream else quoting]
    with capture_logs() as lines:
        for route in ("plain", "plain", "marmalade"):
            await gateway.post(CHAT, body_of(CHAT, route, "marmalade", stream=stream))
    assert [(line["event"], line.get("model"), line["status"]) for line in lines] == [
        ("request failed", "strong", 502 if stream else 400),
        ("request failed", None, 404),
    ]
    assert "marmalade" not in repr(lines)
