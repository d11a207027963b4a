"""Replaces a conversation's older turns with a model's summary of them."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace

from minicpm_runtime.core.conversation import GREEDY, Message, Request, Text
from minicpm_runtime.core.errors import ContextOverflowError, InvalidOutputError, MiniCPMError
from minicpm_runtime.core.events import Finished, Usage
from minicpm_runtime.gateway.session import IDLE_SECONDS, SessionCache
from minicpm_runtime.gateway.strategies import transcript
from minicpm_runtime.gateway.strategies.base import Route, RoutingInput
from minicpm_runtime.gateway.strategies.effects import BufferedReply, ControlCall, Effects, Redact
from minicpm_runtime.gateway.strategies.history import cut_points, with_messages, without_media
from minicpm_runtime.gateway.strategies.local_first.prompts import SUMMARISE, SUMMARY_HEADING
from minicpm_runtime.gateway.strategies.local_first.settings import LocalFirstSettings
from minicpm_runtime.gateway.strategies.token_estimate import (
    count_tokens,
    estimate_parts,
    estimate_text,
    estimate_tokens,
)
from minicpm_runtime.protocols.reply import collect

MAX_WINDOWS = 32  # of history that one request may have summarised
PROMPT_TOKENS = 200  # more than the summariser's instructions take
ASSUMED_WINDOW = 8192  # of a target that states none
ESTIMATE_MARGIN = 0.8  # the share of a window to fill when sizes are only estimated
SUMMARY_SHARE = 1 / 8  # of the window, at most
RECENT_SHARE = 1 / 2  # of the room for turns, which the messages that are kept whole may take
TASK_SHARE = 1 / 4  # of the window; a last user message that is longer is summarised with the rest
TOKENS_PER_WORD = 3  # generous, so that a summary of the length asked for is never cut off
MIN_LINE_CHARS = 100


class Compressed(Struct, frozen=True):
    """A conversation with its older turns summarised."""

    instructions: list[Message]
    summary: str
    recent: list[Message]
    replaced: int  # how many messages the summary stands for
    model: str
    usage: Usage | None = None  # None for a summary from an earlier turn

    @property
    def headers(self) -> dict[str, str]:
        report = f"messages={self.replaced}; by={quote(self.model, safe='@/:')}; reused={str(not self.usage).lower()}"
        return {"x-minicpm-compressed": report}

    def applied_to(self, request: Request) -> Request:
        summary, recent = Text(SUMMARY_HEADING + self.summary), self.recent
        joins = recent[0].role == "user"  # some templates refuse two user turns in a row
        opening = Message("user", [summary, *recent[0].parts] if joins else [summary])
        return with_messages(request, [*self.instructions, opening, *recent[joins:]])


class CompressionJob(Struct, frozen=True):
    """A request to compress, and the target that summarises it and whose window it must fit."""

    inputs: RoutingInput
    target: str
    context_window: int
    tokens: int  # of the whole request
    in_cloud: bool = False

    @property
    def scale(self) -> float:
        """The ratio of this model's token counts to our estimates."""
        return self.tokens / max(estimate_tokens(self.inputs.request), 1)

    @property
    def overflow(self) -> ContextOverflowError:
        return ContextOverflowError(self.tokens, self.context_window)


class Compressor:
    """Summarises histories, and caches the summaries. No two routes share one, so none reaches a looser policy."""

    def __init__(self, budget: int, keep_recent: int) -> None:
        self._budget = budget
        self._keep_recent = keep_recent
        self._summaries = SessionCache[str](IDLE_SECONDS)

    def compress_to_fit(self, job: CompressionJob, fits: Callable[[Request], Effects[bool]]) -> Effects[Compressed]:
        """Compresses the request until `fits` accepts it, or raises.

        An earlier summary is reused for as long as the rest fits beside it, which keeps the model's prefix cache warm.
        """
        request, now = job.inputs.request, job.inputs.now
        keys, cuts = _prefix_hashes(request.messages), cut_points(request.messages)
        start = next((cut for cut in reversed(cuts) if self._summaries.get(keys[cut], now)), 0)
        earlier = self._summaries.get(keys[start], now) or ""
        if earlier and (yield from fits((reused := _split_at(job, start, earlier)).applied_to(request))):
            return reused
        cut = self._choose_cut(job, [cut for cut in cuts if cut > start])
        # No call is spent on a request whose instructions and last turn alone are too long.
        if cut is None or not (yield from fits(_split_at(job, cut, "").applied_to(request))):
            raise job.overflow
        compressed = _split_at(job, cut, *(yield from self._summarise(job, earlier, request.messages[start:cut])))
        if not (yield from fits(compressed.applied_to(request))):
            raise job.overflow
        self._summaries.put(keys[cut], compressed.summary, now)
        return compressed

    def compress(self, job: CompressionJob) -> Effects[Compressed | None]:
        """Compresses the request whether or not it fits. Returns None if it has no older turn."""
        messages = job.inputs.request.messages
        cut = self._choose_cut(job, cut_points(messages))
        if cut is None:
            return None
        try:
            return _split_at(job, cut, *(yield from self._summarise(job, "", messages[:cut])))
        except InvalidOutputError:  # turns that are too short to summarise can stand for themselves
            whole = "\n".join(transcript.line(*transcript.entry(m)) for m in messages[:cut] if m.role != "system")
            if estimate_text(whole) > self._summary_tokens(job):
                raise
            return _split_at(job, cut, whole, Usage())

    def _summary_tokens(self, job: CompressionJob) -> int:
        return min(self._budget, int(job.context_window * SUMMARY_SHARE))

    def _choose_cut(self, job: CompressionJob, cuts: list[int]) -> int | None:
        """Picks the cut that keeps the recent messages, or a later one if those would take too much room."""
        request, scale = job.inputs.request, job.scale
        instructions = [message for message in request.messages if message.role == "system"]
        instruction_tokens = estimate_tokens(with_messages(request, instructions))
        room = (job.context_window - self._summary_tokens(job)) / scale - instruction_tokens
        before = [0, *accumulate(estimate_parts(m.parts) if m.role != "system" else 0 for m in request.messages)]
        first = max((cut for cut in cuts if cut <= len(request.messages) - self._keep_recent), default=0)
        fitting = (cut for cut in cuts if cut >= first and before[-1] - before[cut] <= room * RECENT_SHARE)
        return next(fitting, cuts[-1] if cuts else None)

    def _summarise(self, job: CompressionJob, earlier: str, messages: list[Message]) -> Effects[tuple[str, Usage]]:
        """Has the model read the messages a window at a time, carrying its summary forward."""
        limit, usage = self._summary_tokens(job), Usage()
        source = [Message("user", [Text(SUMMARY_HEADING + earlier)])] if earlier else []
        source += [message for message in messages if message.role != "system"]
        # Quoting or cutting a secret could hide it from the detectors, so it is masked first, in its own context.
        redacted = (yield from Redact(Request("", source))) if job.in_cloud else None
        entries = [transcript.entry(message) for message in (redacted.request.messages if redacted else source)]
        room = int((job.context_window - 2 * limit - PROMPT_TOKENS) / job.scale * ESTIMATE_MARGIN)
        lines = deque(_quoted_lines(entries, max(room // 2, MIN_LINE_CHARS)))
        if room <= 0 or sum(map(estimate_text, lines)) > room * MAX_WINDOWS:
            raise job.overflow
        summary = ""
        for _ in range(2 * MAX_WINDOWS):  # a window that is refused as too long is halved
            taken = _take_lines(lines, room)
            reply = yield from self._summary_call(
                job, [transcript.line("earlier notes", summary), *taken] if summary else taken
            )
            if reply.failure and reply.failure.code == ContextOverflowError.code and len(taken) > 1:
                lines.extendleft(reversed(taken))
                room //= 2
                continue
            summary = _summary_text(reply)
            usage += reply.usage
            if not lines:
                if len(summary) >= sum(len(text) for _, text in entries):
                    raise _invalid_summary("is no shorter than the turns that it stands for")
                return redacted.restore_text(summary) if redacted else summary, usage
        raise job.overflow

    def _summary_call(self, job: CompressionJob, lines: list[str]) -> ControlCall:
        limit = self._summary_tokens(job)
        instructions = Message("system", [Text(SUMMARISE.format(words=limit // TOKENS_PER_WORD))])
        messages = [instructions, Message("user", [Text("\n".join(lines))])]
        request = Request(job.inputs.request.model, messages, max_tokens=limit)
        return ControlCall(
            (job.target,), request if job.in_cloud else replace(request, sampling=GREEDY, thinking=False)
        )


def compact(inputs: RoutingInput, route: Route, target: str) -> Effects[Compressed | None]:
    """Compresses a request for /v1/responses/compact, on a route of any type."""
    settings = route if isinstance(route, LocalFirstSettings) else LocalFirstSettings  # for the defaults
    yield from learn_secrets(inputs.request)
    job = CompressionJob(
        inputs,
        target,
        inputs.state_of(target).context_window or ASSUMED_WINDOW,
        (yield from count_tokens(inputs.request, target)),
    )
    return (yield from Compressor(settings.control_budget, settings.keep_recent_messages).compress(job))


def learn_secrets(request: Request) -> Effects[None]:
    """Scans a request that stays local, since a later one may take its secrets out with nothing to mark them."""
    with suppress(MiniCPMError):  # nothing leaves, so a request that cannot be scanned is still served
        yield from Redact(without_media(request), stays_local=True)


def _prefix_hashes(messages: list[Message]) -> list[int]:
    """Returns, for each index, a hash of the turns before it. These are the keys of cached summaries."""
    return [
        *accumulate(messages, lambda key, m: key if m.role == "system" else hash((key, transcript.entry(m))), initial=0)
    ]


def _split_at(job: CompressionJob, cut: int, summary: str, usage: Usage | None = None) -> Compressed:
    """Puts the summary in place of the messages before the cut, except system messages and the user's last one."""
    older, recent = job.inputs.request.messages[:cut], job.inputs.request.messages[cut:]
    instructions = [message for message in older if message.role == "system"]
    task = [] if any(m.role == "user" for m in recent) else [m for m in older if m.role == "user"][-1:]
    task = [message for message in task if estimate_parts(message.parts) <= job.context_window * TASK_SHARE]
    replaced = len(older) - len(instructions) - len(task)
    return Compressed(instructions, summary, task + recent, replaced, job.inputs.targets[job.target].id, usage)


def _quoted_lines(entries: list[transcript.Entry], chars: int) -> list[str]:
    """Renders the entries as transcript lines, splitting each text into pieces of `chars` characters."""
    return [transcript.line(role, text[at : at + chars]) for role, text in entries for at in range(0, len(text), chars)]


def _take_lines(lines: deque[str], room: int) -> list[str]:
    """Removes and returns the leading lines that fit in `room` tokens, and at least one."""
    taken: list[str] = []
    while lines and ((room := room - estimate_text(lines[0])) >= 0 or not taken):
        taken.append(lines.popleft())
    return taken


def _summary_text(reply: BufferedReply) -> str:
    whole = collect(reply.events)
    if not isinstance(whole.end, Finished):
        raise whole.end.to_error()
    if whole.end.reason != "stop":
        raise _invalid_summary("was not finished")
    if not whole.text.strip():
        raise _invalid_summary("is empty")
    return whole.text.strip()


def _invalid_summary(why: str) -> InvalidOutputError:
    return InvalidOutputError(f"The conversation was not compressed: the model's summary {why}.")
