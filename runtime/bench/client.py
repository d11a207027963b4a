"""Sends timed Chat Completions requests to any server, and makes prompts of an exact token length."""

import random
import re
import time
from dataclasses import dataclass

import aiohttp
import msgspec

from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.runtime.bench.servers import Server

Messages = list[dict[str, str]]

SAMPLING = {"temperature": 1.0, "top_k": 40, "top_p": 0.95, "min_p": 0.0}
WORDS = ("the", "of", "and", "to", "in", "is", "that", "water", "time", "house", "a", "I")
ANSWER = {"role": "assistant", "content": "Yes"}
HAS_TEXT = re.compile(rb'"(?:reasoning_)?content": ?"[^"]')


@dataclass(frozen=True)
class TimedReply:
    """The times of one request, from `perf_counter`, and the server's token counts for it."""

    sent: float
    first_text: float  # equals `sent` if no text came, which can only understate a speed
    ended: float
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Client:
    def __init__(self, session: aiohttp.ClientSession, server: Server, model: str) -> None:
        self._session = session
        self._url = f"{server.url.rstrip('/').removesuffix('/v1')}/v1/chat/completions"
        self._headers = {"Authorization": f"Bearer {server.key}", "Content-Type": "application/json"}
        self._model = model
        self._extra_fields = server.extra_fields

    async def complete(self, messages: Messages, max_tokens: int) -> TimedReply:
        """Streams a reply. Nothing is parsed until it ends, so that the client costs the server no time."""
        body = msgspec.json.encode(
            {
                "model": self._model,
                "messages": messages,
                "max_tokens": max_tokens,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
                "chat_template_kwargs": {"enable_thinking": False},
                **SAMPLING,
                **self._extra_fields,
            }
        )
        stream, first_text = bytearray(), None
        sent = time.perf_counter()
        try:
            async with self._session.post(self._url, data=body, headers=self._headers, allow_redirects=False) as reply:
                async for chunk in reply.content.iter_any():
                    stream += chunk
                    if first_text is None and HAS_TEXT.search(stream):
                        first_text = time.perf_counter()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise MiniCPMError(f"{self._url}: {error or 'timed out'}") from None
        return TimedReply(sent, first_text or sent, time.perf_counter(), *read_usage(bytes(stream)))


def read_usage(stream: bytes) -> tuple[int, int, int]:
    """Returns the prompt, cached and completion tokens that the server reported at the end of a stream."""
    for line in reversed(stream.splitlines()):
        if line.startswith(b"data: {") and (usage := msgspec.json.decode(line[6:]).get("usage")):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
            return usage["prompt_tokens"], cached, usage["completion_tokens"]
    last_line = stream.replace(b"data: [DONE]", b"").strip().rpartition(b"\n")[2]
    raise MiniCPMError(f"the server answered: {last_line[:300].decode(errors='replace')}")


class PromptGenerator:
    """Makes prompts of an exact token length from random words, so that no prefix cache holds them."""

    def __init__(self, word_tokens: dict[str, int], first_turn_tokens: int, turn_tokens: int) -> None:
        self._word_tokens = word_tokens
        self._first_turn_tokens = first_turn_tokens
        self._turn_tokens = turn_tokens

    @classmethod
    async def measure(cls, client: Client) -> "PromptGenerator":
        """Asks the server how many tokens each word and each turn's template take."""

        async def count(*messages: dict[str, str]) -> int:
            return (await client.complete(list(messages), 1)).prompt_tokens

        empty_prompt = await count(user([]))
        words = {word: await count(user([word])) - empty_prompt for word in WORDS}
        return cls(words, empty_prompt, await count(user([]), ANSWER, user([])) - empty_prompt)

    def first_turn(self, tokens: int) -> Messages:
        return [self._user(tokens - self._first_turn_tokens)]

    def next_turn(self, tokens: int) -> Messages:
        return [ANSWER, self._user(tokens - self._turn_tokens)]

    def _user(self, tokens: int) -> dict[str, str]:
        words = []
        while fitting := [word for word, cost in self._word_tokens.items() if 0 < cost <= tokens]:
            words.append(random.choice(fitting))
            tokens -= self._word_tokens[words[-1]]
        return user(words)


def user(words: list[str]) -> dict[str, str]:
    return {"role": "user", "content": " ".join(["Continue", *words])}
