"""Asks the text target whether a task is simple. On our own worker that is one token after a cached prefix."""

import json
import math
import re
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from minicpm_runtime.core.conversation import Message, OutputFormat, Request, Sampling, Text
from minicpm_runtime.core.events import Failed, Finished, TokenLogprob
from minicpm_runtime.gateway.session import IDLE_SECONDS, Memory
from minicpm_runtime.gateway.strategies import transcript
from minicpm_runtime.gateway.strategies.base import Call, Reply, Steps, Turn
from minicpm_runtime.gateway.strategies.history import text_of
from minicpm_runtime.gateway.strategies.judge import without_fence
from minicpm_runtime.gateway.strategies.local_first import prompts
from minicpm_runtime.gateway.strategies.local_first.route import LocalFirstRoute
from minicpm_runtime.gateway.strategies.local_first.size import estimate
from minicpm_runtime.protocols.reply import collect

WORD_TOKENS = 8
ALTERNATIVES = 20
USER_TURNS_SHOWN = 3
CONTEXT_CHARS = 160  # of the system text, and of the tools' names

_WORD = OutputFormat({"type": "boolean"}, "simple", strict=True)
_FIELDS = {"simple": {"type": "boolean"}, "confidence": {"type": "number"}}
_OBJECT = OutputFormat(
    {"type": "object", "properties": _FIELDS, "required": [*_FIELDS], "additionalProperties": False}, "rating", True
)
# Agents put their own notes into user turns, each wrapped whole in one tag.
_WRAPPED = re.compile(r"\s*<([\w-]{1,40})>")


class Answer(Struct):
    simple: bool
    confidence: Annotated[float, Meta(ge=0, le=1)]


class Rating(Struct, frozen=True):
    label: Literal["simple", "hard", "uncertain"]
    detail: str
    failure: Failed | None = None


class Classifier:
    def __init__(self, route: LocalFirstRoute) -> None:
        self._route = route
        self._ratings = Memory[Rating](IDLE_SECONDS)  # a tool loop shows the same view on every turn

    def rate(self, turn: Turn) -> Steps[Rating]:
        route, model = self._route, turn.targets[self._route.text_target]
        view = task_view(turn.request, route.classifier_view_chars)
        if rating := self._ratings.recall(view, turn.now):
            return rating
        reply = yield self._call(turn, view, compact=False)
        if _was_cut_off(reply):
            reply = yield self._call(turn, task_view(turn.request, route.classifier_view_chars // 2), compact=True)
        if reply.failure:
            turn.metrics.count("classifier_fail_open_total", model.id, reply.failure_kind)
            return Rating("uncertain", f"the classifier failed with {reply.failure.status}", reply.failure)
        answer = None if _was_cut_off(reply) else _read_word(reply) if model.local else _read_object(reply)
        if answer is None:
            turn.metrics.count("classifier_fail_open_total", model.id, "parse_error")
            return Rating("uncertain", "the classifier's answer was unusable")
        label: Literal["simple", "hard"] = "simple" if answer.simple else "hard"
        rating = Rating(label, f"confidence {answer.confidence:.2f}")
        if answer.confidence < route.min_confidence:
            rating = Rating("uncertain", f"{label} with {rating.detail}")
        self._ratings.keep(view, rating, turn.now)
        return rating

    def _call(self, turn: Turn, view: str, compact: bool) -> Call:
        route, own_worker = self._route, turn.targets[self._route.text_target].local
        form = prompts.ANSWER_WITH_A_WORD if own_worker else prompts.ANSWER_WITH_JSON
        messages = [Message("system", [Text(f"{prompts.CLASSIFY_BRIEFLY if compact else prompts.CLASSIFY}\n\n{form}")])]
        for example, simple in () if compact else prompts.EXAMPLES:
            answer = json.dumps(simple if own_worker else {"simple": simple, "confidence": 0.9})
            messages += [_question(transcript.line("user", example)), Message("assistant", [Text(answer)])]
        request = Request(turn.request.model, [*messages, _question(view)], sampling=Sampling(0), thinking=False)
        if own_worker:
            request.output_format, request.max_tokens, request.top_logprobs = _WORD, WORD_TOKENS, ALTERNATIVES
            request.transient = True
        else:  # another server may think whatever it is told, so it gets the rest of the budget
            budget = min(route.control_budget, turn.live.state(route.text_target).window or route.control_budget)
            request.output_format, request.max_tokens = _OBJECT, max(budget - 2 * estimate(request), 64)
        # With nowhere else to go, the request does better to wait for a model that is busy or loading.
        timeout = route.classifier_timeout_ms / 1000 if route.cloud_target else None
        return Call((route.text_target,), request, dispensable=False, timeout=timeout)


def task_view(request: Request, limit: int) -> str:
    """The user's latest words, and as much as then fits of what came before. Tool traffic does not change it."""
    said: list[transcript.Entry] = []
    for message in reversed(request.messages):
        if message.role == "user" and (words := _own_words(message)):
            said.insert(0, ("user", words))
            if len(said) == USER_TURNS_SHOWN:
                break
    system = next((text_of(message) for message in request.messages if message.role == "system"), "")
    context = ("system", system), ("tools", ", ".join(tool.name for tool in request.tools))
    room = CONTEXT_CHARS if said else limit
    entries = [(role, transcript.shorten(text, room)) for role, text in context if text]
    entries += [(role, transcript.shorten(text, limit)) for role, text in said]
    return transcript.render([], entries, limit, 0)


def _own_words(message: Message) -> str:
    texts = [part.text for part in message.parts if type(part) is Text]
    return "\n".join([text for text in texts if not _is_agents_note(text)] or texts)


def _is_agents_note(text: str) -> bool:
    tag = _WRAPPED.match(text)
    return tag is not None and text.rstrip().endswith(f"</{tag[1]}>")


def _question(view: str) -> Message:
    return Message("user", [Text(f"{view}\n{prompts.QUESTION}")])


def _was_cut_off(reply: Reply) -> bool:
    end = reply.batches[-1][-1]
    return isinstance(end, Finished) and end.reason in ("max_tokens", "context", "repetition")


def _read_object(reply: Reply) -> Answer | None:
    try:
        return msgspec.json.decode(without_fence(reply.text), type=Answer)
    except (ValueError, RecursionError):
        return None


def _read_word(reply: Reply) -> Answer | None:
    whole = collect(reply.events)
    if whole.text not in ("true", "false") or not whole.logprobs or not whole.logprobs[0].top:
        return None
    return Answer(whole.text == "true", _confidence(whole.logprobs[0], whole.text.encode()))


def _confidence(first: TokenLogprob, word: bytes) -> float:
    """The word's share of what the model gives to either word. One that is not listed gets the most it could have."""
    chances = {token: math.exp(logprob) for token, logprob in (*first.top, (first.token, first.logprob))}
    rival = b"false" if word == b"true" else b"true"
    ours = sum(chance for token, chance in chances.items() if token == first.token or token.strip().lower() == word)
    theirs = sum(chance for token, chance in chances.items() if token.strip().lower() == rival)
    theirs = theirs or math.exp(first.top[-1][1])
    return ours / (ours + theirs) if ours else 0.0
