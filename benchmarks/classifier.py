"""Times what the capability router's classifier adds to a request, through the daemon.

    python benchmarks/classifier.py MODEL [--tokens 50 500 8000] [--view-chars 400 800 2000] [--runs 30]

MODEL is a stored or approved model. Each request has fresh text, so that only the classifier's own prompt is cached.
The added time is that of /v1/decision, less the same on a route that does not classify. Nothing leaves the machine.
The pause is what a rating adds to another caller's reply that is being written meanwhile.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp

from minicpm_runtime.runtime.bench.servers import own_daemon
from minicpm_runtime.runtime.plan import Overrides, make_plan

WORDS = "the of and to in that is for on with as by at from it this be are was or an not but they have one all".split()  # noqa: SIM905
WARM_UP_RUNS = 3
RATINGS_BESIDE = 5
REPLY_TOKENS = 400


def config(model, views):
    routes = {"direct": "attempt_locally = true"} | {f"view-{n}": f"classifier_view_chars = {n}" for n in views}
    keys = 'type = "capability_router"\npolicy = "local_only"\ntext_target = "text"'
    tables = "".join(f'[routes.{name}]\nid = "{name}"\n{keys}\n{more}\n' for name, more in routes.items())
    return f'runtime.drafts = false\n[targets.text]\nid = "{model}"\nllm_client = "runtime"\n{tables}'


class Client:
    def __init__(self, session):
        self.session = session
        self.random = random.Random(0)

    async def call(self, path, body=None):
        async with self.session.request("GET" if body is None else "POST", path, json=body) as reply:
            reply.raise_for_status()
            return await reply.json()

    def request(self, route, words):
        text = " ".join(self.random.choices(WORDS, k=words))
        return {"model": route, "messages": [{"role": "user", "content": text}]}

    async def tokens(self, words):
        return (await self.call("/v1/messages/count_tokens", self.request("direct", words)))["input_tokens"]

    async def decision_ms(self, route, words):
        body = {"input_format": "openai_chat", "request": self.request(route, words)}
        started = time.perf_counter()
        rationale = (await self.call("/v1/decision", body))["rationale"]
        if route != "direct" and "confidence" not in rationale:
            raise SystemExit(f"The classifier gave no rating: {rationale}")
        return (time.perf_counter() - started) * 1000

    async def reply_ms(self, route, words, ratings):
        """Of a reply that runs to its limit, with so many ratings made meanwhile."""
        body = self.request("direct", 5) | {"max_tokens": REPLY_TOKENS, "ignore_eos": True}
        started = time.perf_counter()
        reply = asyncio.create_task(self.call("/v1/chat/completions", body))
        for _ in range(ratings):
            await asyncio.sleep(0.02)
            await self.decision_ms(route, words)
        if reply.done() or (await reply)["usage"]["completion_tokens"] < REPLY_TOKENS:
            raise SystemExit("The reply ended too soon to be timed.")
        return (time.perf_counter() - started) * 1000


async def pause_ms(client, route, words):
    pairs = [[await client.reply_ms(route, words, ratings) for ratings in (0, RATINGS_BESIDE)] for _ in range(5)]
    return statistics.median(beside - alone for alone, beside in pairs) / RATINGS_BESIDE


async def measure(client, route, words, runs):
    for _ in range(WARM_UP_RUNS):
        await client.decision_ms(route, words)
    await client.call("/v1/stats/reset", {})
    added = sorted(
        [await client.decision_ms(route, words) - await client.decision_ms("direct", words) for _ in range(runs)]
    )
    used = (await client.call("/v1/stats"))["classifier"]["total_tokens"]
    computed, written = (used["prompt"] - used["cached"]) / runs, used["completion"] / runs
    spread = f"median {statistics.median(added):.1f} ms, p90 {added[runs * 9 // 10]:.1f} ms"
    spread += f", a pause of {await pause_ms(client, route, words):.1f} ms"
    return f"{spread}; {used['cached'] / runs:.0f} tokens cached, {computed:.0f} computed, {written:.1f} written"


async def main(arguments):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "routes.toml")
        path.write_text(config(arguments.model, arguments.view_chars))
        plan = make_plan(Overrides(config=path))
    async with own_daemon(plan) as server, aiohttp.ClientSession(server.url, headers={"x-api-key": server.key}) as http:
        client = Client(http)
        print(f"{arguments.model} on {server.adapter}")
        for tokens in arguments.tokens:
            words = max(1, tokens * tokens // await client.tokens(tokens))
            for view in arguments.view_chars:
                result = await measure(client, f"view-{view}", words, arguments.runs)
                print(
                    f"request of {await client.tokens(words)} tokens, view of {view} characters: {result}", flush=True
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, nargs="+", default=[50, 500, 8000])
    parser.add_argument("--view-chars", type=int, nargs="+", default=[800])
    parser.add_argument("--runs", type=int, default=30)
    asyncio.run(main(parser.parse_args()))
