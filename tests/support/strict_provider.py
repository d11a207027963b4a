"""A MockUpstream handler that acts as one provider: it enforces its rules, signs reasoning, and counts cache hits."""

import hashlib
import json
from dataclasses import dataclass, field

from aiohttp import web

from support.gateway import CHAT, MESSAGES, RESPONSES, check_request
from support.provider_rules import (
    NEWEST_CLAUDE,
    OLDEST_CLAUDE,
    OPENAI,
    RULES,
    THINKING_BLOCKS,
    blocks_of,
    calls_of,
    objects_in,
    thinking_type,
)
from support.upstreams import PATHS, REPLIES, Call, Thought, pieces, send_stream, sse

# A provider, a protocol and a model.
SETUPS = [
    ("anthropic", MESSAGES, NEWEST_CLAUDE),
    ("anthropic", MESSAGES, OLDEST_CLAUDE),
    ("openai", RESPONSES, "gpt-5"),
    ("openai", CHAT, "gpt-5"),
    ("azure", CHAT, "my-deployment"),
    ("gemini", CHAT, "gemini-3-pro"),
    ("openrouter", CHAT, "anthropic/claude-opus-5.5"),
    ("deepseek", CHAT, "deepseek-v4-pro"),
    ("groq", CHAT, "openai/gpt-oss-120b"),
    ("mistral", CHAT, "magistral-medium"),
    ("ollama", CHAT, "qwen3"),
    ("lm-studio", CHAT, "qwen3"),
    ("vllm", CHAT, "qwen3"),
    ("sglang", CHAT, "qwen3"),
]
LOOKBACK = 20  # blocks before a marker at which Claude looks for a cached prefix
SKIP_VALIDATION = "skip_thought_signature_validator"
UNBOUND = (
    "messages.1.content.0: Invalid `signature` in `thinking` block. The block is bound to a different conversation."
)


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def prompt_blocks(body):
    """The prompt in the order that a model reads it: each block without its cache marker, and that marker."""
    system = body.get("system") or body.get("instructions")
    turns = body.get("messages") or body["input"]
    blocks = [tool for tool in body.get("tools", ()) if not tool.get("defer_loading")]  # those stay out of the prefix
    for turn in [{"role": "system", "content": system}, *([{"content": turns}] if isinstance(turns, str) else turns)]:
        blocks += [{"detail": detail, "type": "thinking"} for detail in turn.get("reasoning_details") or ()]
        turn = {key: value for key, value in turn.items() if (key, value) != ("type", "message")}
        if rest := {key: value for key, value in turn.items() if key not in ("role", "content", "reasoning_details")}:
            blocks.append(rest)
        blocks += [{"role": turn.get("role"), **block} for block in blocks_of(turn)]
    return [({k: v for k, v in block.items() if k != "cache_control"}, block.get("cache_control")) for block in blocks]


@dataclass
class StrictProvider:
    """`play` takes a request's body, and returns the parts of the reply."""

    name: str
    play: object
    refusals: list = field(default_factory=list)
    hits: list = field(default_factory=list)  # for each accepted request: its blocks read from the cache, and all
    returned: list = field(default_factory=list)  # for each accepted request: how many of our signatures it held
    _returned: int = 0
    _cached: set = field(default_factory=set)
    _signed: dict = field(default_factory=dict)  # each signature's reasoning, and the digest of its prompt

    async def __call__(self, request, body):
        protocol = PATHS[request.path]
        rules = [rule for rule in RULES if self.name in rule.providers and rule.protocol in (None, protocol)]
        blocks = prompt_blocks(body)
        problems = [*(problem for rule in rules for problem in rule.check(body)), *self._check_signatures(body, blocks)]
        if problems:
            self.refusals.append(problems[0])
            return self._refusal(problems[0])
        if self.name in OPENAI and protocol == CHAT:
            check_request(protocol, body)
        self._count_hits(body, blocks)
        whole, frames = self._reply(protocol, body, [block for block, _ in blocks])
        return await send_stream(request, sse(frames)) if body.get("stream") else web.json_response(whole)

    def _refusal(self, message):
        if self.name == "mistral":
            return web.json_response({"object": "error", "message": message}, status=400 + 22 * (type(message) is dict))
        error = {"error": {"type": "invalid_request_error", "message": message}}
        return web.json_response([error] if self.name == "gemini" else error, status=400)

    def _sign(self, text, prompt):
        signature = "Eq" + digest([text, len(self._signed)]).swapcase()[:30] + digest(prompt)[:30] + "/+=="
        self._signed[signature] = text, digest([block for block in prompt if block.get("type") not in THINKING_BLOCKS])
        return signature

    def _check_signatures(self, body, blocks):
        """Every provider checks that it issued a signature. Newer Claude models bind it to the prompt before it."""
        binds, before, count = "opus-5" in body["model"], [], 0
        for block, _ in blocks:
            if block.get("type") not in THINKING_BLOCKS:
                before.append(block)
            elif self.name in ("anthropic", "openrouter"):
                signed = block.get("detail", block)
                text, prompt = self._signed.get(signed.get("signature"), (None, None))
                if text != signed.get("thinking", signed.get("text")) or (binds and prompt != digest(before)):
                    yield UNBOUND
                count += 1
            else:
                count += 1
        for each in objects_in([body.get("input"), [calls_of(turn) for turn in body.get("messages", ())]]):
            signature = each.get("thought_signature") or each.get("encrypted_content")
            if signature in self._signed:
                count += 1
            elif signature not in (None, SKIP_VALIDATION):
                yield "Corrupted thought signature." if self.name == "gemini" else "invalid_encrypted_content"
        self._returned = count

    def _count_hits(self, body, blocks):
        """Claude caches only up to markers, and finds only prefixes near one. The others cache every prefix."""
        prefixes, prefix = [], ""
        for block, _ in blocks:
            prefixes.append(prefix := digest([prefix, block]))
        written = reachable = range(len(blocks))
        if "claude" in body["model"]:
            written = [index for index, (_, marker) in enumerate(blocks) if marker]
            written += [len(blocks) - 1] if "cache_control" in body else []
            reachable = [index for end in written for index in range(max(end - LOOKBACK, 0), end + 1)]
        hit = max((index + 1 for index in reachable if prefixes[index] in self._cached), default=0)
        self._cached |= {prefixes[index] for index in written}
        self.hits.append((hit, len(blocks)))
        self.returned.append(self._returned)

    def _reply(self, protocol, body, prompt):
        parts = self.play(body)
        if body["model"] == OLDEST_CLAUDE and thinking_type(body) != "enabled":
            parts = [part for part in parts if not isinstance(part, Thought)]
        parts = [Thought(part.text, self._sign(part.text, prompt)) if type(part) is Thought else part for part in parts]
        if self.name == "mistral":
            parts = [
                Call(digest(each.id)[:9], each.name, each.arguments) if type(each) is Call else each for each in parts
            ]
        thoughts = [part for part in parts if isinstance(part, Thought)]
        if protocol != CHAT or self.name not in (*OPENAI, "gemini", "openrouter", "mistral"):
            return REPLIES[protocol](parts)
        whole, frames = REPLIES[CHAT]([part for part in parts if not isinstance(part, Thought)])
        message, deltas = whole["choices"][0]["message"], []
        if self.name == "gemini":
            self._sign_first_call(whole, frames, prompt)
        for thought in thoughts if self.name == "openrouter" else ():
            detail = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
            message |= {"reasoning": thought.text}
            message |= {"reasoning_details": [detail | {"text": thought.text, "signature": thought.seal}]}
            deltas += [
                {"reasoning": each, "reasoning_details": [detail | {"text": each}]} for each in pieces(thought.text)
            ]
            deltas.append({"reasoning_details": [detail | {"signature": thought.seal}]})
        for thought in thoughts if self.name == "mistral" else ():
            message["content"] = [_thinking_part(thought.text), *blocks_of(message)]
            deltas += [{"content": [_thinking_part(each)]} for each in pieces(thought.text)]
        frames[1:1] = [frames[0] | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        return whole, frames

    def _sign_first_call(self, whole, frames, prompt):
        """Gemini also sends each call whole and with no index, and then finishes with `stop`."""
        if calls := calls_of(whole["choices"][0]["message"]):
            calls[0]["extra_content"] = {"google": {"thought_signature": self._sign("", prompt)}}
            said = [frame for frame in frames[:-3] if "tool_calls" not in frame["choices"][0]["delta"]]
            called = [frames[0] | {"choices": [{"index": 0, "delta": {"tool_calls": [call]}}]} for call in calls]
            frames[:-3] = said + called
            frames[-3]["choices"][0]["finish_reason"] = "stop"


def _thinking_part(text):
    return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}
