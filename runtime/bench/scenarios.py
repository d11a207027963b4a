"""What is measured. Each scenario yields one figure a run, for as many runs as are taken."""

import asyncio
import statistics
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass

from msgspec import Struct

from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.runtime.bench.client import Client, Prompts, Timed

SHORT_PROMPT = 64
NEW_TOKENS = 50
TURN_TOKENS = 1000
SIDE_CONVERSATIONS = 2

Runs = AsyncGenerator[tuple[float, Timed], None]


async def decode(client: Client, prompts: Prompts, depth: int, tokens: int) -> Runs:
    messages = prompts.opening(depth)  # read once: only what follows the first token is timed
    while True:
        reply = await client.complete(messages, tokens)
        yield decode_speed([reply]), reply


async def streams(client: Client, prompts: Prompts, count: int, tokens: int) -> Runs:
    while True:
        conversations = [prompts.opening(SHORT_PROMPT) for _ in range(count)]
        replies = await asyncio.gather(*(client.complete(messages, tokens) for messages in conversations))
        yield decode_speed(replies), replies[0]


async def prefill(client: Client, prompts: Prompts, length: int, _tokens: int) -> Runs:
    while True:
        reply = await client.complete(prompts.opening(length), 1)
        yield (reply.prompt_tokens - reply.cached_tokens) / (reply.ended - reply.sent), reply


async def cached(client: Client, prompts: Prompts, length: int, _tokens: int) -> Runs:
    turns = max(length // TURN_TOKENS, 1) - 1
    messages = prompts.opening(length - turns * TURN_TOKENS)
    for _ in range(turns):
        messages += prompts.turn(TURN_TOKENS)
    await client.complete(messages, 1)
    while True:
        for _ in range(SIDE_CONVERSATIONS):
            await client.complete(prompts.opening(min(length, TURN_TOKENS)), 8)
        messages += prompts.turn(NEW_TOKENS)
        reply = await client.complete(messages, 1)
        yield 1000 * (reply.ended - reply.sent), reply


def decode_speed(replies: list[Timed]) -> float:
    elapsed = max(reply.ended for reply in replies) - min(reply.first_text for reply in replies)
    return sum(reply.completion_tokens - 1 for reply in replies) / elapsed


class Result(Struct):
    median: float | None = None
    runs: list[float] = []
    prompt_tokens: int | None = None  # these three as the server counted them, in the last run
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    error: str | None = None


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    runs: Callable[[Client, Prompts, int, int], Runs]
    size: int
    longest_prompt: int
    conversations: int = 1
    unit: str = "tok/s"

    async def measure(self, client: Client, prompts: Prompts, tokens: int, count: int) -> Result:
        figures = []
        async with aclosing(self.runs(client, prompts, self.size, tokens)) as runs:
            try:
                await anext(runs)  # the warm-up, in which pipelines compile
                for _ in range(count):
                    figure, last = await anext(runs)
                    figures.append(round(figure, 2))
            except MiniCPMError as error:
                return Result(error=str(error))
        median = round(statistics.median(figures), 2)
        return Result(median, figures, last.prompt_tokens, last.cached_tokens, last.completion_tokens)


def parse_scenario(name: str, runs: int) -> Scenario:
    kind, _, digits = name.partition(":")
    size = int(digits) if digits.isdecimal() and len(digits) < 8 else 0
    if name == "decode":
        return Scenario(name, "decode", decode, SHORT_PROMPT, SHORT_PROMPT)
    if size and kind == "prefill":
        return Scenario(name, f"prefill, {size:,} tokens", prefill, size, size)
    if size and kind == "depth":
        return Scenario(name, f"decode after {size:,} tokens", decode, size, size)
    if size and kind == "streams":
        return Scenario(name, f"{size} streams in all", streams, size, SHORT_PROMPT, size)
    if size and kind == "cached":
        title = f"first token, {NEW_TOKENS} new after {size:,} cached"
        return Scenario(name, title, cached, size, size + (runs + 1) * NEW_TOKENS, 1 + SIDE_CONVERSATIONS, "ms")
    raise MiniCPMError(f"{name!r} is no scenario; use decode, prefill:N, depth:N, streams:N or cached:N")
