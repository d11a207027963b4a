"""Many streams at once through the installed command, some slow and some leaving. LOAD_SECONDS sets for how long."""

import asyncio
import json
import os
import random
import re
import statistics
import time
from collections import Counter
from contextlib import suppress
from itertools import count

import aiohttp
import psutil
import pytest

from support.daemon import Installation
from support.gateway import CHAT, MESSAGES, RESPONSES, Callers, greeting, upstream_config
from support.upstreams import FORMATS, PATHS, REPLIES, Call, MockUpstream, send_stream, sse

SECONDS = float(os.environ.get("LOAD_SECONDS", 120))
UPSTREAM_CLIENTS, BULK_CLIENTS, LOCAL_CLIENTS = 256, 6, 32  # the bulk ones are among the first
FRAME_SECONDS = 0.25
BULK_PIECE, BULK_BYTES = 20_000, 4_000_000  # more than the sockets hold, so that the gateway has to wait
WAVE_SECONDS = 10  # local requests come together, and so share the worker's steps
ENDINGS = ("[DONE]", "message_stop", "response.completed", "response.incomplete")
GREEDY = {
    CHAT: {"max_tokens": 16, "reasoning_effort": "none"},
    RESPONSES: {"max_output_tokens": 16, "reasoning": {"effort": "none"}},
    MESSAGES: {"max_tokens": 16},
}
ROUTE_TO_THE_WORKER = """
[targets.tiny]
id = "tiny"
llm_client = "runtime"
[routes.tiny]
id = "tiny"
type = "passthrough"
target = "tiny"
"""


def scripted(tag):
    """The text and the arguments of a call, which no other request gets."""
    return f"{tag} 你好 " * 4 + "~" * tag.startswith("bulk"), json.dumps({"tag": tag})


def in_bulk(tag, text):
    return text.replace("~", tag.ljust(BULK_PIECE, ".") * (BULK_BYTES // BULK_PIECE))


class TaggedUpstream(MockUpstream):
    streaming = 0

    async def _handle(self, request):
        tag = re.search(r"<(.*?)>", await request.text())[1]
        text, arguments = scripted(tag)
        frames = sse(REPLIES[PATHS[request.path]]([text, Call("call_0", "note", arguments)])[1])
        if bulk := next((frame for frame in frames if b"~" in frame), None):
            before, after = bulk.split(b"~")
            start = before.rindex(b'"') + 1
            piece = before[:start] + tag.ljust(BULK_PIECE, ".").encode() + after
            at = frames.index(bulk)
            frames[at : at + 1] = [before + after, *[piece] * (BULK_BYTES // BULK_PIECE)]
        self.streaming += 1
        try:
            return await send_stream(request, frames, pause=0 if bulk else FRAME_SECONDS)
        finally:
            self.streaming -= 1


def content_of(data):
    """The text and arguments in the whole frames of a stream, and whether it ends once, at its end."""
    lines = [line[6:] for line in data[: data.rfind(b"\n") + 1].split(b"\n") if line.startswith(b"data: ")]
    frames = [{"type": "[DONE]"} if line == b"[DONE]" else json.loads(line) for line in lines]
    pieces = []
    for frame in frames:
        assert not frame.get("error") and frame.get("type") != "response.failed", frame
        delta = frame["choices"][0]["delta"] if frame.get("choices") else frame.get("delta", "")
        if isinstance(delta, dict):
            arguments = [call["function"]["arguments"] for call in delta.get("tool_calls", ())]
            delta = delta.get("content") or delta.get("text") or delta.get("partial_json") or "".join(arguments)
        pieces.append(delta)
    endings = [number for number, frame in enumerate(frames) if frame.get("type") in ENDINGS]
    return "".join(pieces), endings == [len(frames) - 1]


async def read_stream(callers, protocol, body, patience=None, pause=0.0):
    """What had come by the end, or by the time that the caller left."""
    data = bytearray()
    with suppress(TimeoutError):
        async with asyncio.timeout(patience), callers.stream(protocol, body) as response:
            assert response.status == 200, await response.text()
            while piece := await response.content.read(1 << 16):
                data += piece
                await asyncio.sleep(pause)
    return content_of(data)


def streamed(protocol, model, words, **fields):
    unstored = {"store": False} if protocol == RESPONSES else {}  # the store is meant to grow, up to its own limit
    return greeting(protocol, model, words, stream=True, **unstored, **fields)


def local_request(protocol, number):
    return streamed(protocol, "tiny", f"Say {number * 7919}", temperature=0, **GREEDY[protocol])


async def client(callers, number, references, end, tally):
    rng = random.Random(number)
    kind = "bulk" if number < BULK_CLIENTS else "upstream" if number < UPSTREAM_CLIENTS else "local"
    for turn in count():
        protocol = rng.choice((CHAT, MESSAGES) if kind == "bulk" else FORMATS)  # Responses must hold a reply whole
        leaves, slow = rng.random() < 0.2, kind == "bulk" or rng.random() < 0.15
        if kind == "local":
            await asyncio.sleep(-time.monotonic() % WAVE_SECONDS)
            prompt = rng.randrange(len(references))
            body, expected, patience = local_request(protocol, prompt), references[prompt], rng.uniform(0, 1.5)
        else:
            await asyncio.sleep(0 if turn else rng.uniform(0, 10))
            tag = f"{kind}-{number}-{turn}"
            body, patience = streamed(protocol, rng.choice(FORMATS), f"<{tag}>"), rng.uniform(0, 6)
            expected = in_bulk(tag, "".join(scripted(tag)))
        if time.monotonic() > end:
            return
        pause = 0.1 if kind == "bulk" else 3 if slow else 0
        content, ended = await read_stream(callers, protocol, body, patience if leaves else None, pause)
        intact = content == expected if ended else leaves and expected.startswith(content)
        assert intact, f"{protocol} {body}: {content[:300]!r}"
        tally[kind, "left" if not ended else "slow" if slow else "whole"] += 1


async def watch(processes, end):
    """Resident megabytes of each process, over time."""
    samples = {name: [] for name in processes}
    while time.monotonic() < end:
        for name, process in processes.items():
            samples[name].append(process.memory_info().rss / 1e6)
        await asyncio.sleep(1)
    return samples


def by_quarter(sizes):
    return [statistics.median(sizes[len(sizes) * n // 4 : len(sizes) * (n + 1) // 4]) for n in range(4)]


@pytest.mark.slow
async def test_nothing_is_lost_or_crossed_and_memory_stays_flat(tmp_path):
    config, tally = tmp_path / "routes.toml", Counter()
    installation = Installation(tmp_path).with_model(layers=1, hidden=64, ffn=128, heads=2, kv_heads=1)
    connector = aiohttp.TCPConnector(limit=0)
    async with TaggedUpstream() as upstream, aiohttp.ClientSession(connector=connector) as session:
        config.write_text(f"schema_version = 1\n{upstream_config(upstream.url)}{ROUTE_TO_THE_WORKER}")
        with installation.start("--config", config, model=None) as daemon:
            callers = Callers(daemon.url, session, daemon.key)
            worker = psutil.Process(daemon.worker()["pid"])
            [gateway] = [child for child in daemon.children() if child != worker]
            processes = {"gateway": gateway, "worker": worker, "supervisor": psutil.Process(daemon.process.pid)}
            references = [(await read_stream(callers, CHAT, local_request(CHAT, n)))[0] for n in range(48)]
            assert len(set(references)) > 40, "the stand-in's replies must tell requests apart"
            idle_files, end = gateway.num_fds(), time.monotonic() + SECONDS
            clients = [client(callers, n, references, end, tally) for n in range(UPSTREAM_CLIENTS + LOCAL_CLIENTS)]
            samples, *_ = await asyncio.gather(watch(processes, end), *clients)
            await asyncio.sleep(1)
            assert upstream.streaming == 0, "work went on for a caller who had left"
            await session.close()
            await asyncio.sleep(31)  # idle upstream connections are swept every 15 s
            print(f"\n{sum(tally.values())} streams:", *(f"{n} {' '.join(key)};" for key, n in sorted(tally.items())))
            for name, process in processes.items():
                sizes = " ".join(f"{size:.1f}" for size in by_quarter(samples[name]))
                print(f"{name}: MB by quarter {sizes}, peak {max(samples[name]):.0f}; {sum(process.cpu_times()):.0f} s")
            assert gateway.num_fds() <= idle_files
            assert '"level": "error"' not in daemon.log
    assert len(tally) == 8
    for sizes in map(by_quarter, samples.values()):
        assert sizes[3] < max(sizes[:2]) * 1.1
