"""Joins the answers to a request for several choices, or with several prompts, into one reply."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from minicpm_runtime.core.events import Batches, Choice, Event, Failed, Finished, UpstreamReply, Usage
from minicpm_runtime.gateway.monitoring.activity import Activity
from minicpm_runtime.gateway.routing.answer import Answer


class Choices:
    """Is delivered like one Answer. Its events are Choices, and then one Finished with the usage of all, or a Failed.

    Each prompt's first choice is routed. Once that has begun, the same model writes the others, so that a local one
    finds the prompt in its prefix cache.
    """

    def __init__(self, firsts: list[Answer], n: int, another: Callable[[Answer, int], Answer], relays: bool) -> None:
        """`another` starts a choice after the first. `relays` says that an upstream which got the body serves `n`."""
        self._firsts = firsts
        self._n = n
        self._another = another
        self._relays = relays
        self._answers = {position * n: answer for position, answer in enumerate(firsts)}
        self._reading: dict[asyncio.Future[list[Event]], int] = {}  # each choice's next batch, and its index
        self.prompt_usage = Usage()
        self.events = self._merged()

    @property
    def model(self) -> str:
        return ", ".join(dict.fromkeys(answer.model for answer in self._firsts))

    @property
    def rationale(self) -> str:
        return " | ".join({answer.model: answer.rationale for answer in self._firsts}.values())

    @property
    def headers(self) -> dict[str, str]:
        return self._firsts[0].headers

    @property
    def activity(self) -> Activity:
        return self._firsts[0].activity

    async def _merged(self) -> Batches:
        unrouted, usage = set(self._answers), Usage()
        head: list[Event] = []
        batch: list[Event] = []
        try:
            for index in self._answers:
                self._read(index)
            while self._reading:
                done, _ = await asyncio.wait(self._reading, return_when=asyncio.FIRST_COMPLETED)
                for index, events in sorted((self._reading.pop(future), future.result()) for future in done):
                    if index in unrouted and isinstance(upstream := events[0], UpstreamReply):
                        if upstream.verbatim and self._relays:
                            yield events
                            async for events in self._answers[index].events:
                                yield events
                            return
                        head = [replace(upstream, verbatim=False)]
                    if isinstance(end := events[-1], Failed):
                        yield [end]
                        return
                    if index in unrouted:
                        unrouted.remove(index)
                        self._start_others(index)
                    batch.append(Choice(index, events))
                    if not isinstance(end, Finished):
                        self._read(index)
                    else:  # a prompt counts once
                        usage += _without_prompt(end.usage) if index % self._n else end.usage
                if not unrouted:  # until then, nobody knows which models answer
                    yield head + batch
                    head, batch = [], []
            yield [Finished("stop", usage)]
        finally:
            for future in self._reading:
                future.cancel()
            await asyncio.gather(*self._reading, return_exceptions=True)
            for answer in self._answers.values():
                await answer.events.aclose()

    def _start_others(self, first: int) -> None:
        for offset in range(1, self._n):
            self._answers[first + offset] = self._another(self._answers[first], offset)
            self._read(first + offset)

    def _read(self, index: int) -> None:
        self._reading[asyncio.ensure_future(anext(self._answers[index].events))] = index


def _without_prompt(usage: Usage) -> Usage:
    return Usage(completion_tokens=usage.completion_tokens, reasoning_tokens=usage.reasoning_tokens)
