"""Asks the text target whether a task is simple. On our own worker that is one token after a cached prefix."""

import json
import math
import re
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from minicpm_runtime.core.conversation import GREEDY, Message, OutputFormat, Request, Text
from minicpm_runtime.core.events import Failed, Finished, TokenLogprob
from minicpm_runtime.gateway.session import IDLE_SECONDS, SessionCache
from minicpm_runtime.gateway.strategies import transcript
from minicpm_runtime.gateway.strategies.base import RoutingInput
from minicpm_runtime.gateway.strategies.effects import BufferedReply, ControlCall, Effects
from minicpm_runtime.gateway.strategies.history import text_of
from minicpm_runtime.gateway.strategies.judge import without_fence
from minicpm_runtime.gateway.strategies.local_first import prompts
from minicpm_runtime.gateway.strategies.local_first.settings import LocalFirstSettings
from minicpm_runtime.gateway.strategies.token_estimate import estimate_tokens
from minicpm_runtime.protocols.reply import collect

WORD_TOKENS = 8  # enough for `true` or `false` in any tokenizer
MIN_JSON_TOKENS = 64
EXAMPLE_CONFIDENCE = 0.9
TOP_LOGPROBS = 20
USER_TURNS_SHOWN = 3
CONTEXT_CHARS = 160  # of the system text, and of the tools' names

_BOOLEAN_FORMAT = OutputFormat({"type": "boolean"}, "simple", strict=True)
_FIELDS = {"simple": {"type": "boolean"}, "confidence": {"type": "number"}}
_JSON_FORMAT = OutputFormat(
    {"type": "object", "properties": _FIELDS, "required": [*_FIELDS], "additionalProperties": False}, "rating", True
)
# Agents put their own notes into user turns, each wrapped whole in one tag.
_WRAPPED = re.compile(r"\s*<([\w-]{1,40})>")


class ClassifierOutput(Struct):
    simple: bool
    confidence: Annotated[float, Meta(ge=0, le=1)]


class Rating(Struct, frozen=True):
    """How hard a request is for the local model."""

    label: Literal["simple", "hard", "uncertain"]
    detail: str
    failure: Failed | None = None
    probability_simple: float | None = None  # None if the classifier gave no usable answer


class Classifier:
    """Rates requests for one route, and caches the ratings."""

    def __init__(self, route: LocalFirstSettings) -> None:
        self._route = route
        self._ratings = SessionCache[Rating](IDLE_SECONDS)  # a tool loop shows the same view on every turn

    def rate(self, inputs: RoutingInput) -> Effects[Rating]:
        """Rates a request. A failed or unusable classification is `uncertain`."""
        route, model = self._route, inputs.targets[self._route.text_target]
        view = classifier_view(inputs.request, route.classifier_view_chars)
        if rating := self._ratings.get(view, inputs.now):
            return rating
        reply = yield from self._rating_call(inputs, view, brief=False)
        if _was_cut_off(reply):
            shorter = classifier_view(inputs.request, route.classifier_view_chars // 2)
            reply = yield from self._rating_call(inputs, shorter, brief=True)
        if reply.failure:
            inputs.metrics.count("classifier_fail_open_total", model.id, reply.failure_label)
            return Rating("uncertain", f"the classifier failed with {reply.failure.status}", reply.failure)
        output = None if _was_cut_off(reply) else _read_word(reply) if model.local else _read_object(reply)
        if output is None:
            inputs.metrics.count("classifier_fail_open_total", model.id, "parse_error")
            return Rating("uncertain", "the classifier's answer was unusable")
        label: Literal["simple", "hard"] = "simple" if output.simple else "hard"
        probability = output.confidence if output.simple else 1 - output.confidence
        rating = Rating(label, f"confidence {output.confidence:.2f}", probability_simple=probability)
        if output.confidence < route.min_confidence:
            rating = replace(rating, label="uncertain", detail=f"{label} with {rating.detail}")
        self._ratings.put(view, rating, inputs.now)
        return rating

    def _rating_call(self, inputs: RoutingInput, view: str, brief: bool) -> ControlCall:
        route, own_worker = self._route, inputs.targets[self._route.text_target].local
        form = prompts.ANSWER_WITH_A_WORD if own_worker else prompts.ANSWER_WITH_JSON
        messages = [Message("system", [Text(f"{prompts.CLASSIFY_BRIEFLY if brief else prompts.CLASSIFY}\n\n{form}")])]
        for example, simple in () if brief else prompts.EXAMPLES:
            output = json.dumps(simple if own_worker else {"simple": simple, "confidence": EXAMPLE_CONFIDENCE})
            messages += [_question(transcript.line("user", example)), Message("assistant", [Text(output)])]
        request = Request(inputs.request.model, [*messages, _question(view)], sampling=GREEDY, thinking=False)
        if own_worker:
            request = replace(
                request,
                output_format=_BOOLEAN_FORMAT,
                max_tokens=WORD_TOKENS,
                top_logprobs=TOP_LOGPROBS,
                cache_pool="scratch",
            )
        else:  # another server may reason even when told not to, so it gets the rest of the budget
            window = inputs.state_of(route.text_target).context_window
            budget = min(route.control_budget, window or route.control_budget)
            max_tokens = max(budget - 2 * estimate_tokens(request), MIN_JSON_TOKENS)
            request = replace(request, output_format=_JSON_FORMAT, max_tokens=max_tokens)
        # With nowhere else to go, the request does better to wait for a model that is busy or loading.
        timeout = route.classifier_timeout_ms / 1000 if route.cloud_target else None
        return ControlCall((route.text_target,), request, timeout)


def classifier_view(request: Request, limit: int) -> str:
    """Renders the user's latest words, and whatever else fits in `limit` characters. Tool traffic is left out."""
    said: list[transcript.Entry] = []
    for message in reversed(request.messages):
        if message.role == "user" and (words := _typed_text(message)):
            said.insert(0, ("user", words))
            if len(said) == USER_TURNS_SHOWN:
                break
    system = next((text_of(message) for message in request.messages if message.role == "system"), "")
    context = ("system", system), ("tools", ", ".join(tool.name for tool in request.tools))
    room = CONTEXT_CHARS if said else limit
    entries = [(role, transcript.shorten(text, room)) for role, text in context if text]
    entries += [(role, transcript.shorten(text, limit)) for role, text in said]
    return transcript.render([], entries, limit, 0)


def _typed_text(message: Message) -> str:
    """Returns what the user typed, without the notes that an agent added, unless there is nothing else."""
    texts = [part.text for part in message.parts if type(part) is Text]
    return "\n".join([text for text in texts if not _is_agents_note(text)] or texts)


def _is_agents_note(text: str) -> bool:
    tag = _WRAPPED.match(text)
    return tag is not None and text.rstrip().endswith(f"</{tag[1]}>")


def _question(view: str) -> Message:
    return Message("user", [Text(f"{view}\n{prompts.QUESTION}")])


def _was_cut_off(reply: BufferedReply) -> bool:
    return isinstance(reply.end, Finished) and reply.end.reason in ("max_tokens", "context", "repetition")


def _read_object(reply: BufferedReply) -> ClassifierOutput | None:
    try:
        return msgspec.json.decode(without_fence(reply.text), type=ClassifierOutput)
    except (ValueError, RecursionError):
        return None


def _read_word(reply: BufferedReply) -> ClassifierOutput | None:
    whole = collect(reply.events)
    if whole.text not in ("true", "false") or not whole.logprobs or not whole.logprobs[0].top:
        return None
    return ClassifierOutput(whole.text == "true", _confidence(whole.logprobs[0], whole.text.encode()))


def _confidence(first: TokenLogprob, word: bytes) -> float:
    """Returns P(word) / (P(true) + P(false)). A word missing from the top logprobs counts as the last one listed."""
    chances = {token: math.exp(logprob) for token, logprob in (*first.top, (first.token, first.logprob))}
    other_word = b"false" if word == b"true" else b"true"
    chosen = sum(chance for token, chance in chances.items() if token == first.token or token.strip().lower() == word)
    rejected = sum(chance for token, chance in chances.items() if token.strip().lower() == other_word)
    rejected = rejected or math.exp(first.top[-1][1])
    return chosen / (chosen + rejected) if chosen else 0.0
