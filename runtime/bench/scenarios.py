"""The benchmark's scenarios. Each is a generator that yields one measurement for each run."""

import asyncio
import statistics
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass

from msgspec import Struct

from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.runtime.bench.client import Client, PromptGenerator, TimedReply

SHORT_PROMPT_TOKENS = 64
MAX_SIZE_DIGITS = 7
# The `cached` scenario builds a conversation in turns, and adds to it after serving other conversations.
TURN_TOKENS = 1000
NEW_TOKENS = 50
SIDE_CONVERSATIONS = 2
SIDE_REPLY_TOKENS = 8

Measurements = AsyncGenerator[tuple[float, TimedReply], None]


async def decode(client: Client, prompts: PromptGenerator, depth: int, tokens: int) -> Measurements:
    messages = prompts.first_turn(depth)  # prefilled once; only what follows the first token is timed
    while True:
        reply = await client.complete(messages, tokens)
        yield decode_speed([reply]), reply


async def streams(client: Client, prompts: PromptGenerator, count: int, tokens: int) -> Measurements:
    while True:
        conversations = [prompts.first_turn(SHORT_PROMPT_TOKENS) for _ in range(count)]
        replies = await asyncio.gather(*(client.complete(messages, tokens) for messages in conversations))
        yield decode_speed(replies), replies[0]


async def prefill(client: Client, prompts: PromptGenerator, length: int, _tokens: int) -> Measurements:
    while True:
        reply = await client.complete(prompts.first_turn(length), 1)
        yield (reply.prompt_tokens - reply.cached_tokens) / (reply.ended - reply.sent), reply


async def cached(client: Client, prompts: PromptGenerator, length: int, _tokens: int) -> Measurements:
    turns = max(length // TURN_TOKENS, 1) - 1
    messages = prompts.first_turn(length - turns * TURN_TOKENS)
    for _ in range(turns):
        messages += prompts.next_turn(TURN_TOKENS)
    await client.complete(messages, 1)
    while True:
        for _ in range(SIDE_CONVERSATIONS):
            await client.complete(prompts.first_turn(min(length, TURN_TOKENS)), SIDE_REPLY_TOKENS)
        messages += prompts.next_turn(NEW_TOKENS)
        reply = await client.complete(messages, 1)
        yield 1000 * (reply.ended - reply.sent), reply


def decode_speed(replies: list[TimedReply]) -> float:
    elapsed = max(reply.ended for reply in replies) - min(reply.first_text for reply in replies)
    return sum(reply.completion_tokens - 1 for reply in replies) / elapsed


class ScenarioResult(Struct):
    median: float | None = None
    runs: list[float] = []
    prompt_tokens: int | None = None  # the token counts are the server's, from the last run
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    error: str | None = None


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    runs: Callable[[Client, PromptGenerator, int, int], Measurements]
    size: int
    longest_prompt: int
    conversations: int = 1
    unit: str = "tok/s"

    async def measure(self, client: Client, prompts: PromptGenerator, tokens: int, count: int) -> ScenarioResult:
        figures = []
        async with aclosing(self.runs(client, prompts, self.size, tokens)) as runs:
            try:
                await anext(runs)  # the warm-up, in which pipelines compile
                for _ in range(count):
                    figure, last = await anext(runs)
                    figures.append(round(figure, 2))
            except MiniCPMError as error:
                return ScenarioResult(error=str(error))
        median = round(statistics.median(figures), 2)
        return ScenarioResult(median, figures, last.prompt_tokens, last.cached_tokens, last.completion_tokens)


def parse_scenario(name: str, runs: int) -> Scenario:
    kind, _, digits = name.partition(":")
    size = int(digits) if digits.isdecimal() and len(digits) <= MAX_SIZE_DIGITS else 0
    if name == "decode":
        return Scenario(name, "decode", decode, SHORT_PROMPT_TOKENS, SHORT_PROMPT_TOKENS)
    if size and kind == "prefill":
        return Scenario(name, f"prefill, {size:,} tokens", prefill, size, size)
    if size and kind == "depth":
        return Scenario(name, f"decode after {size:,} tokens", decode, size, size)
    if size and kind == "streams":
        return Scenario(name, f"{size} streams in all", streams, size, SHORT_PROMPT_TOKENS, size)
    if size and kind == "cached":
        title = f"first token, {NEW_TOKENS} new after {size:,} cached"
        return Scenario(name, title, cached, size, size + (runs + 1) * NEW_TOKENS, 1 + SIDE_CONVERSATIONS, "ms")
    raise MiniCPMError(f"{name!r} is no scenario; use decode, prefill:N, depth:N, streams:N or cached:N")
