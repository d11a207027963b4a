"""Times what a calibrated route adds to the first token, through the daemon.

    python benchmarks/hold.py MODEL [--words 50 500 8000] [--hold-tokens 32] [--runs 20]

MODEL is an approved stand-in with no rule: two are stored in turn, one that keeps every reply and one that keeps none.
Each request is streamed, has fresh text and does not think. The cloud is a server on loopback that answers at once.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer
from msgspec.structs import replace

from minicpm_runtime.gateway.strategies.deferral_rule import HOLD_TOKENS, rule_path, write_rule
from minicpm_runtime.runtime.bench.servers import own_daemon
from minicpm_runtime.runtime.calibration.fit import KEEP_NOTHING
from minicpm_runtime.runtime.plan import Overrides, make_plan
from minicpm_runtime.store.store import Store

WORDS = ("the", "of", "and", "to", "in", "that", "is", "for", "on", "with", "as", "by", "at", "from", "it", "this")
WARM_UP_RUNS = 3
CONFIG = """
runtime.drafts = false
llm_clients.cloud = {{ format = "openai_chat", base_url = "{cloud}" }}
targets.text = {{ id = "{model}", llm_client = "runtime" }}
targets.strong = {{ id = "cloud", llm_client = "cloud" }}
routes.direct = {{ id = "direct", type = "passthrough", target = "text" }}
[routes.calibrated]
id = "calibrated"
type = "capability_router"
policy = "cloud_allowed"
text_target = "text"
strong_target = "strong"
"""


async def cloud_reply(request):
    chunk = {"choices": [{"index": 0, "delta": {"content": "Hello"}, "finish_reason": "stop"}]}
    return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")


async def first_token_ms(http, route, words, outcome):
    messages = [{"role": "user", "content": " ".join(random.choices(WORDS, k=words))}]
    body = {"model": route, "messages": messages, "stream": True, "enable_thinking": False, "max_tokens": 256}
    started = time.perf_counter()
    async with http.post("/v1/chat/completions", json=body) as reply:
        # The header is "pending" if a heartbeat came first, as while kernels compile.
        if not (rationale := reply.headers["x-model-router-rationale"]).startswith((outcome, "pending")):
            raise SystemExit(f"Expected {outcome}, but got: {rationale}")
        async for line in reply.content:
            if line.startswith(b"data: {") and json.loads(line[6:])["choices"][0]["delta"].get("content"):
                elapsed_ms = (time.perf_counter() - started) * 1000
                break
    await asyncio.sleep(0.01)  # for the cancellation to reach the worker
    return elapsed_ms


async def measure(http, route, words, outcome, runs):
    times = [await first_token_ms(http, route, words, outcome) for _ in range(WARM_UP_RUNS + runs)][WARM_UP_RUNS:]
    return f"{outcome} {statistics.median(times):.0f} ms (at most {max(times):.0f})"


async def main(arguments, digest):
    cloud = web.Application()
    cloud.router.add_post("/v1/chat/completions", cloud_reply)
    async with TestServer(cloud) as upstream:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "routes.toml")
            path.write_text(CONFIG.format(model=arguments.model, cloud=upstream.make_url("/v1")))
            plan = make_plan(Overrides(config=path))
        async with own_daemon(plan) as own, aiohttp.ClientSession(own.url, headers={"x-api-key": own.key}) as http:
            print(f"{arguments.model} on {own.adapter}: the median time to the first token")
            for words in arguments.words:
                print(f"{words} words: {await measure(http, 'direct', words, 'passthrough', arguments.runs)}")
                for tokens in arguments.hold_tokens:
                    for threshold, outcome in ((0, "local by calibrated"), (1, "cloud by unsure")):
                        rule = replace(KEEP_NOTHING, threshold=threshold, min_rating=0, hold_tokens=tokens)
                        write_rule(digest, arguments.model, 100, rule)
                        print(
                            f"  holding {tokens}: {await measure(http, 'calibrated', words, outcome, arguments.runs)}"
                        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--words", type=int, nargs="+", default=[50, 500, 8000])
    parser.add_argument("--hold-tokens", type=int, nargs="+", default=[HOLD_TOKENS])
    parser.add_argument("--runs", type=int, default=20)
    arguments, store = parser.parse_args(), Store()
    digest = store.digests.sha256(store.verify(arguments.model).path, lambda *_: None)
    if rule_path(digest).exists():
        raise SystemExit(f"{arguments.model} has a rule, which this would replace. Use a stand-in.")
    try:
        asyncio.run(main(arguments, digest))
    finally:
        rule_path(digest).unlink(missing_ok=True)
