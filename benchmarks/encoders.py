"""Times the detector through its supervised worker, and embeddings over HTTP beside llama-server.

Usage: python benchmarks/encoders.py [--detector NAME] [--embedder NAME] [--text-model NAME] [--peer llama-server]
The names are stored or approved models. The text is the running Python's help topics and the start of its modules.
"""

import argparse
import asyncio
import base64
import statistics
import subprocess
import sysconfig
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import aiohttp
import msgspec
import numpy as np

from minicpm_runtime.core.server_options import ServerOptions
from minicpm_runtime.core.specs import Placement
from minicpm_runtime.gateway.workers import WorkerTarget
from minicpm_runtime.runtime.bench.servers import becomes_healthy
from minicpm_runtime.runtime.plan import Overrides, make_plan
from minicpm_runtime.runtime.supervision.supervisor import Supervisor
from minicpm_runtime.store.store import Store

KEY = "benchmark-key-of-a-loopback-server"
THRESHOLD = 1e-5
PASSAGES, PASSAGE_WORDS = 1000, 70
QUERY = "How do I catch an exception and raise it again?"
PEER_FLAGS = "--embeddings -ngl 99 --no-webui --cache-ram 0"
PEER_SETTINGS = ("", "-np 16 -c 8192 -b 2048 -ub 2048")  # its defaults, and larger batches that more slots fill
PROSE = " ".join(topics.values())


def mixed_text(size: int) -> str:
    """Returns prose and code in turn, 2,000 characters at a time."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    code = "".join(path.read_text("utf-8", "replace")[:8000] for path in modules)
    text = "".join(PROSE[at : at + 2000] + code[at : at + 2000] for at in range(0, len(PROSE), 2000))
    return (text * (size // len(text) + 1))[:size]


async def median_ms(call: Callable[[], Awaitable[object]], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        await call()
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)


async def time_detector(detector: WorkerTarget, stream: Callable[[], Awaitable[str]] | None) -> None:
    print(f"detector: {detector.status.memory.peak_bytes / 1e6:,.0f} MB on {detector.status.adapter.describe()}")
    turn, longest = mixed_text(2000), mixed_text(8 << 20)
    await detector.detect([longest[: 1 << 20]], THRESHOLD)  # an idle GPU has low clocks
    for size, repeats in (200, 21), (2000, 21), (100_000, 9), (1 << 20, 1):
        milliseconds = await median_ms(lambda size=size: detector.detect([longest[:size]], THRESHOLD), repeats)
        print(f"  {size:>9,} bytes: {milliseconds:8.1f} ms")
    if stream:
        await stream()
        print(f"  a text stream alone: {await stream()}")
    long = asyncio.create_task(median_ms(lambda: detector.detect([longest], THRESHOLD), 1))
    await asyncio.sleep(0.2)
    waits = [await median_ms(lambda: detector.detect([turn], THRESHOLD), 1) for _ in range(21)]
    print(f"  2,000 bytes beside 8 MiB: {statistics.median(waits):.1f} ms, at worst {max(waits):.1f}")
    if stream:
        print(f"  a text stream beside 8 MiB: {await stream()}")
    assert not long.done(), "the long text ended before the others"
    print(f"  {len(longest):>9,} bytes, beside those: {await long:8.1f} ms")


async def time_stream(session: aiohttp.ClientSession, url: str, model: str) -> str:
    body = {"model": model, "messages": [{"role": "user", "content": QUERY}], "max_tokens": 300, "stream": True}
    async with session.post(f"{url}/v1/chat/completions", json=body | {"temperature": 1}) as reply:
        arrivals = [time.perf_counter() async for _ in reply.content.iter_any()]
    longest = max(later - earlier for earlier, later in pairwise(arrivals))
    return f"{1000 * (arrivals[-1] - arrivals[0]):.0f} ms, longest pause {1000 * longest:.1f} ms"


async def time_embeddings(session: aiohttp.ClientSession, url: str, model: str, label: str) -> np.ndarray:
    """Prints the times, and returns the passages' vectors. Replies are in base64, as OpenAI's SDK asks by default."""

    async def post(inputs: object) -> bytes:
        body = {"model": model, "input": inputs, "encoding_format": "base64"}
        async with session.post(f"{url}/v1/embeddings", json=body) as reply:
            return await reply.read()

    words = PROSE.split()
    starts = range(0, len(words), (len(words) - PASSAGE_WORDS) // PASSAGES)[:PASSAGES]
    passages = [" ".join(word for word in words[at : at + PASSAGE_WORDS] if len(word) < 16) for at in starts]
    reply = msgspec.json.decode(await post(passages))
    many, one = await median_ms(lambda: post(passages), 1), await median_ms(lambda: post(QUERY), 201)
    tokens = reply["usage"]["prompt_tokens"]
    print(f"{label}: one query {one:.2f} ms; {PASSAGES:,} passages of {tokens:,} tokens in all {many:,.0f} ms")
    return np.array([np.frombuffer(base64.b64decode(row["embedding"]), "<f4") for row in reply["data"]])


@asynccontextmanager
async def peer_server(session: aiohttp.ClientSession, program: str, model: Path, settings: str) -> AsyncIterator[str]:
    server = ServerOptions(port=0).with_free_port()
    flags = ["-m", str(model), "--port", str(server.port), "--api-key", KEY, *PEER_FLAGS.split(), *settings.split()]
    process = await asyncio.create_subprocess_exec(
        program, *flags, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        assert await becomes_healthy(session, server.url, process), "llama-server did not start"
        yield server.url
    finally:
        process.kill()
        await process.wait()


async def main(options: argparse.Namespace) -> None:
    plan = make_plan(Overrides(model=options.text_model, vision_model=None))
    workers = {name: each for name, each in plan.workers.items() if each.role != "text" or options.text_model}
    plan = msgspec.structs.replace(plan, workers=workers | {"detector": Placement(options.detector, "detector")})
    if not options.text_model:
        plan = msgspec.structs.replace(plan, text_model=None)
    spec = plan.gateway_spec(ServerOptions(port=0).with_free_port(), KEY)
    url, headers = spec.server.url, {"Authorization": f"Bearer {KEY}"}
    async with Supervisor(spec, plan.options) as supervisor, aiohttp.ClientSession(headers=headers) as session:
        process = supervisor.workers["detector"]
        detector = WorkerTarget(process.status)
        detector.update(process.status, process.address)
        await time_detector(detector, options.text_model and (lambda: time_stream(session, url, options.text_model)))
        ours = await time_embeddings(session, url, options.embedder, "ours")
        for settings in PEER_SETTINGS if options.peer else ():
            async with peer_server(session, options.peer, Store().verify(options.embedder).path, settings) as peer_url:
                theirs = await time_embeddings(session, peer_url, options.embedder, f"llama-server {settings}")
            print(f"median cosine between the two: {np.median((ours * theirs).sum(axis=1)):.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--detector", default="privacy-filter")
    parser.add_argument("--embedder", default="all-minilm-l6-v2")
    parser.add_argument("--text-model", help="a model that streams a reply while the detector works")
    parser.add_argument("--peer", metavar="PROGRAM", help="llama-server")
    asyncio.run(main(parser.parse_args()))
