"""Replaces a conversation's older turns with a model's notes on them."""

from collections import deque
from collections.abc import Callable
from itertools import accumulate
from urllib.parse import quote

from msgspec import Struct

from minicpm_runtime.core.conversation import Message, Request, Sampling, Text, ToolCall, ToolResult
from minicpm_runtime.core.errors import ContextOverflowError, RequestFailedError
from minicpm_runtime.core.events import Finished, Usage
from minicpm_runtime.gateway.session import IDLE_SECONDS, Memory
from minicpm_runtime.gateway.strategies import transcript
from minicpm_runtime.gateway.strategies.base import Call, Reply, Route, Steps, Turn
from minicpm_runtime.gateway.strategies.history import with_messages
from minicpm_runtime.gateway.strategies.local_first.masking import learn_secrets, masked
from minicpm_runtime.gateway.strategies.local_first.prompts import SUMMARISE, SUMMARY_HEADING
from minicpm_runtime.gateway.strategies.local_first.route import LocalFirstRoute
from minicpm_runtime.gateway.strategies.local_first.size import count, estimate, estimate_parts, estimate_text
from minicpm_runtime.protocols.failures import OVERFLOW
from minicpm_runtime.protocols.reply import collect

MAX_CALLS = 32  # for one request
PROMPT_TOKENS = 200
ASSUMED_WINDOW = 8192


class Compressed(Struct):
    instructions: list[Message]
    summary: str
    recent: list[Message]
    replaced: int  # messages
    model: str
    usage: Usage | None = None  # None for a summary from an earlier turn

    @property
    def headers(self) -> dict[str, str]:
        report = f"messages={self.replaced}; by={quote(self.model, safe='@/:')}; reused={str(not self.usage).lower()}"
        return {"x-minicpm-compressed": report}

    def applied_to(self, request: Request) -> Request:
        notes, recent = Text(SUMMARY_HEADING + self.summary), self.recent
        joins = recent[0].role == "user"  # some templates refuse two user turns in a row
        opening = Message("user", [notes, *recent[0].parts] if joins else [notes])
        return with_messages(request, [*self.instructions, opening, *recent[joins:]])


class Job(Struct):
    turn: Turn
    target: str
    window: int
    tokens: int  # of the whole request
    in_cloud: bool = False

    @property
    def scale(self) -> float:
        """This model's tokens for each estimated one."""
        return self.tokens / max(estimate(self.turn.request), 1)

    @property
    def overflow(self) -> ContextOverflowError:
        return ContextOverflowError(self.tokens, self.window)


class Compression:
    """One for each route and target, so that a summary never reaches a looser policy. Failures are raised."""

    def __init__(self, budget: int, keep_recent: int) -> None:
        self._budget = budget
        self._keep_recent = keep_recent
        self._summaries = Memory[str](IDLE_SECONDS)

    def to_fit(self, job: Job, fits: Callable[[Request], Steps[bool]]) -> Steps[Compressed]:
        """An earlier turn's summary serves for as long as the rest fits beside it, which keeps the prefix cached."""
        request, now = job.turn.request, job.turn.now
        keys, cuts = _prefix_keys(request.messages), _cuts(request.messages)
        start = next((cut for cut in reversed(cuts) if self._summaries.recall(keys[cut], now)), 0)
        earlier = self._summaries.recall(keys[start], now) or ""
        if earlier and (yield from fits((reused := _keeping(job, start, earlier)).applied_to(request))):
            return reused
        cut = self._choose_cut(job, [cut for cut in cuts if cut > start])
        # No call is spent on a request whose instructions and last turn alone are too long.
        if cut is None or not (yield from fits(_keeping(job, cut, "").applied_to(request))):
            raise job.overflow
        compressed = _keeping(job, cut, *(yield from self._summarise(job, earlier, request.messages[start:cut])))
        if not (yield from fits(compressed.applied_to(request))):
            raise job.overflow
        self._summaries.keep(keys[cut], compressed.summary, now)
        return compressed

    def on_request(self, job: Job) -> Steps[Compressed | None]:
        """Whether or not the request fits. None if it has no older turn."""
        messages = job.turn.request.messages
        cut = self._choose_cut(job, _cuts(messages))
        return None if cut is None else _keeping(job, cut, *(yield from self._summarise(job, "", messages[:cut])))

    def _summary_tokens(self, job: Job) -> int:
        return min(self._budget, job.window // 8)

    def _choose_cut(self, job: Job, cuts: list[int]) -> int | None:
        """Keeps the recent messages, or fewer if those would take over half of the room for turns."""
        request, scale = job.turn.request, job.scale
        instructions = [message for message in request.messages if message.role == "system"]
        room = (job.window - self._summary_tokens(job)) / scale - estimate(with_messages(request, instructions))
        before = [0, *accumulate(estimate_parts(m.parts) if m.role != "system" else 0 for m in request.messages)]
        first = max((cut for cut in cuts if cut <= len(request.messages) - self._keep_recent), default=0)
        fitting = (cut for cut in cuts if cut >= first and before[-1] - before[cut] <= room / 2)
        return next(fitting, cuts[-1] if cuts else None)

    def _summarise(self, job: Job, earlier: str, messages: list[Message]) -> Steps[tuple[str, Usage]]:
        """Reads the turns a window at a time, carrying its notes forward."""
        limit, usage = self._summary_tokens(job), Usage()
        source = [Message("user", [Text(SUMMARY_HEADING + earlier)])] if earlier else []
        source += [message for message in messages if message.role != "system"]
        # Quoting or cutting a secret could hide it from the detectors, so it is masked first, in its own context.
        redacted = (yield from masked(Request("", source))) if job.in_cloud else None
        entries = [transcript.entry(message) for message in (redacted.request.messages if redacted else source)]
        room = int((job.window - 2 * limit - PROMPT_TOKENS) / job.scale * 0.8)
        lines = deque(_lines(entries, max(room // 2, 100)))
        if room <= 0 or sum(map(estimate_text, lines)) > room * MAX_CALLS:
            raise job.overflow
        notes = ""
        for _ in range(2 * MAX_CALLS):
            taken = _take(lines, room)
            reply = yield self._call(job, [transcript.line("earlier notes", notes), *taken] if notes else taken)
            if reply.failure and reply.failure.code == OVERFLOW and len(taken) > 1:
                lines.extendleft(reversed(taken))
                room //= 2
                continue
            notes = _validated(reply)
            usage.prompt_tokens += reply.usage.prompt_tokens
            usage.completion_tokens += reply.usage.completion_tokens
            if not lines:
                if len(notes) >= sum(len(text) for _, text in entries):
                    raise _invalid("is no shorter than the turns that it stands for")
                return redacted.restore_text(notes) if redacted else notes, usage
        raise job.overflow

    def _call(self, job: Job, lines: list[str]) -> Call:
        limit = self._summary_tokens(job)
        instructions = Message("system", [Text(SUMMARISE.format(words=limit // 3))])
        request = Request(job.turn.request.model, [instructions, Message("user", [Text("\n".join(lines))])])
        request.max_tokens = limit
        if not job.in_cloud:
            request.sampling, request.thinking = Sampling(0), False
        return Call((job.target,), request, dispensable=False)


def compact(turn: Turn, route: Route, target: str) -> Steps[Compressed | None]:
    """For a caller who asks for it, on a route of any type."""
    keys = route if isinstance(route, LocalFirstRoute) else LocalFirstRoute  # whose attributes are the defaults
    yield from learn_secrets(turn.request)
    job = Job(turn, target, turn.live.state(target).window or ASSUMED_WINDOW, (yield from count(turn.request, target)))
    return (yield from Compression(keys.control_budget, keys.keep_recent_messages).on_request(job))


def _cuts(messages: list[Message]) -> list[int]:
    """Where the recent part may begin: after some turn, and not between a tool call and its result."""
    first = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
    called = {part.id for message in messages for part in message.parts if type(part) is ToolCall}
    cuts, awaited = [], set[str]()
    for index in range(len(messages) - 1, first, -1):
        message = messages[index]
        awaited |= called & {part.call_id for part in message.parts if type(part) is ToolResult}
        awaited -= {part.id for part in message.parts if type(part) is ToolCall}
        if not awaited and message.role in ("user", "assistant"):
            cuts.append(index)
    return cuts[::-1]


def _prefix_keys(messages: list[Message]) -> list[int]:
    """For each index, a name for what a summary of the messages before it would be made from."""
    return [
        *accumulate(messages, lambda key, m: key if m.role == "system" else hash((key, transcript.entry(m))), initial=0)
    ]


def _keeping(job: Job, cut: int, summary: str, usage: Usage | None = None) -> Compressed:
    """All system messages stay, and so does the user's last one, which a long tool loop may have left far behind."""
    older, recent = job.turn.request.messages[:cut], job.turn.request.messages[cut:]
    instructions = [message for message in older if message.role == "system"]
    task = [] if any(m.role == "user" for m in recent) else [m for m in older if m.role == "user"][-1:]
    task = [message for message in task if estimate_parts(message.parts) <= job.window // 4]
    replaced = len(older) - len(instructions) - len(task)
    return Compressed(instructions, summary, task + recent, replaced, job.turn.targets[job.target].id, usage)


def _lines(entries: list[transcript.Entry], chars: int) -> list[str]:
    return [transcript.line(role, text[at : at + chars]) for role, text in entries for at in range(0, len(text), chars)]


def _take(lines: deque[str], room: int) -> list[str]:
    taken: list[str] = []
    while lines and ((room := room - estimate_text(lines[0])) >= 0 or not taken):
        taken.append(lines.popleft())
    return taken


def _validated(reply: Reply) -> str:
    whole = collect(reply.events)
    if not isinstance(whole.end, Finished):
        raise whole.end.to_error()
    if whole.end.reason != "stop":
        raise _invalid("was not finished")
    if not whole.text.strip():
        raise _invalid("is empty")
    return whole.text.strip()


def _invalid(why: str) -> RequestFailedError:
    return RequestFailedError(502, "invalid_output", f"The conversation was not compressed: the model's summary {why}.")
