"""The steps of a `capability_router`: lease, requirements, capability gate, classifier, local answer, takeover.

This only chooses. The policy is enforced again, and finally, by the gate that every call passes.
"""

from collections.abc import Hashable
from functools import cached_property

from minicpm_runtime.core.conversation import Request, media_in
from minicpm_runtime.core.errors import ContextOverflowError, MiniCPMError
from minicpm_runtime.core.events import Failed
from minicpm_runtime.gateway.policy.verdict import PolicyError
from minicpm_runtime.gateway.session import IDLE_SECONDS, Memory
from minicpm_runtime.gateway.strategies.base import Decision, Steps, Turn, another_may_answer
from minicpm_runtime.gateway.strategies.history import text_of
from minicpm_runtime.gateway.strategies.local_first.classifier import Classifier
from minicpm_runtime.gateway.strategies.local_first.compression import Compressed, Compression, Job
from minicpm_runtime.gateway.strategies.local_first.masking import learn_secrets, masked
from minicpm_runtime.gateway.strategies.local_first.route import LocalFirstRoute
from minicpm_runtime.gateway.strategies.local_first.screen import INVALID_OUTPUT, Screen
from minicpm_runtime.gateway.strategies.local_first.size import count, estimate
from minicpm_runtime.protocols.failures import OVERFLOW

REPLY_TOKENS = 1024  # a prompt that leaves less room than this is moved or compressed, where the route can


class LocalFirst:
    """What a route remembers between requests."""

    def __init__(self, route: LocalFirstRoute) -> None:
        self.route = route
        self.classifier = Classifier(route)
        self.leases = Memory[bool](IDLE_SECONDS)
        self.local_compression = Compression(route.control_budget, route.keep_recent_messages)
        self.cloud_compression = Compression(route.control_budget, route.keep_recent_messages)

    def decide(self, turn: Turn) -> Steps[Decision]:
        return Flow(self, turn).decide()


class Flow:
    def __init__(self, memory: LocalFirst, turn: Turn) -> None:
        self._memory = memory
        self._route = route = memory.route
        self._turn = turn
        self._request = turn.request
        self._media = {media.kind for media in media_in(turn.request)}
        unscannable = self._media and route.policy == "cloud_redacted"
        self._cloud = None if unscannable else route.cloud_target

    def decide(self) -> Steps[Decision]:
        route, text = self._route, self._route.text_target
        if self._cloud and self._use_lease():
            return (yield from self._take_over("lease", "the task's last turn failed locally"))
        if self._media and route.vision_target and "audio" not in self._media:
            return (yield from self._local(route.vision_target, "media", " and ".join(sorted(self._media))))
        if lack := self._lack():
            failure = Failed(400, "unsupported_capability", f"{lack}, and {self._bar}.")
            return (yield from self._take_over("unsupported", lack, failure))
        state = self._turn.live.state(text)
        if self._cloud and not state.healthy:
            return (yield from self._take_over("down", "the local model is not running"))
        if self._cloud and state.requests >= route.max_local_requests:
            return (yield from self._take_over("busy", f"{state.requests} local requests are under way"))
        excess = yield from self._excess(self._request)
        if excess and not route.compress:
            return (yield from self._overflowed(excess))
        reason, detail = "attempt", "attempt_locally is set"
        if not route.attempt_locally:
            rating = yield from self._memory.classifier.rate(self._turn)
            reason, detail = rating.label, rating.detail
            if rating.label != "simple":
                passing = rating.failure if rating.failure and _is_passing(rating.failure) else None
                return (yield from self._take_over(reason, detail, passing))
        if excess:
            return (yield from self._compress_locally(excess, reason, detail))
        return (yield from self._local(text, reason, detail))

    def _lack(self) -> str | None:
        route, request = self._route, self._request
        if self._media:
            return "no local model takes audio" if route.vision_target else "vision is unavailable on this route"
        if route.max_local_tools is not None and len(request.tools) > route.max_local_tools:
            return f"{len(request.tools)} tools are more than max_local_tools"
        if request.output_format and not route.local_structured_output:
            return "local_structured_output is off"
        return None

    def _excess(self, request: Request) -> Steps[ContextOverflowError | None]:
        """Where a request is not counted and turns out too long, the target's own refusal leads to the same steps."""
        window = self._turn.live.state(self._route.text_target).window
        if window is None:
            return None
        limit = self._prompt_limit(window) if self._cloud or self._route.compress else window - 1
        if 2 * estimate(request) <= limit:
            return None
        tokens = yield from count(request, self._route.text_target)
        return ContextOverflowError(tokens, window if tokens > window else limit) if tokens > limit else None

    def _prompt_limit(self, window: int) -> int:
        return window - min(self._request.max_tokens or REPLY_TOKENS, REPLY_TOKENS, window // 8)

    def _local(self, target: str, reason: str, detail: str, compressed: Compressed | None = None) -> Steps[Decision]:
        def otherwise(failure: Failed) -> Steps[Decision] | None:
            window = self._turn.live.state(target).window
            if failure.code == OVERFLOW and self._route.compress and window and not (compressed or self._media):
                excess = ContextOverflowError(max(estimate(self._request), window + 1), window)
                return self._compress_locally(excess, reason, detail)
            return self._take_over(*_describe(failure)) if self._cloud else None

        if self._route.policy == "cloud_redacted":
            yield from learn_secrets(self._request)
        decision = self._decision("local", target, reason, detail, compressed)
        decision.screen = Screen(self._request, local=True, replaceable=self._cloud is not None).feed
        decision.otherwise = otherwise
        if self._cloud:
            decision.on_broken = lambda: self._memory.leases.keep(self._task, True, self._turn.now)
            decision.reserve = self._cloud
        return decision

    def _compress_locally(self, excess: ContextOverflowError, reason: str, detail: str) -> Steps[Decision]:
        def fits(request: Request) -> Steps[bool]:
            return (yield from self._excess(request)) is None

        job = Job(self._turn, self._route.text_target, excess.capacity, excess.required)
        try:
            compressed = yield from self._memory.local_compression.to_fit(job, fits)
        except MiniCPMError:
            return (yield from self._overflowed(excess, ", and could not be compressed"))
        return (yield from self._local(job.target, reason, detail, compressed))

    def _overflowed(self, excess: ContextOverflowError, more: str = "") -> Steps[Decision]:
        detail = f"{excess.required} tokens are too many for the local model{more}"
        return self._take_over("overflow", detail, Failed.from_error(excess))

    def _take_over(self, reason: str, detail: str, failure: Failed | None = None) -> Steps[Decision]:
        """`failure` is what the caller gets if the policy forbids the cloud."""
        cloud = self._cloud
        if cloud is None:
            advice = "Use a route that may reach a stronger model, or set attempt_locally = true on this one."
            denial = PolicyError(
                f"The local model rates this request as {reason} ({detail}), and {self._bar}. {advice}"
            )
            rationale = self._rationale("refused", reason, f"{detail}; {self._route.policy}")
            return Decision.refusal(failure or Failed.from_error(denial), rationale, self._request)

        def otherwise(failure: Failed) -> Steps[Decision] | None:
            if failure.code != OVERFLOW:
                return None
            return self._compress_in_cloud(cloud, max(tokens, window or 0), window or tokens * 3 // 4, reason, detail)

        tokens, window = estimate(self._request), self._turn.live.state(cloud).window
        if window and tokens > window:
            return (yield from self._compress_in_cloud(cloud, tokens, window, reason, detail))
        decision = self._in_cloud(cloud, reason, detail)
        decision.otherwise = otherwise
        return decision

    def _compress_in_cloud(self, cloud: str, tokens: int, window: int, reason: str, detail: str) -> Steps[Decision]:
        def fits(request: Request) -> Steps[bool]:
            yield from ()
            return estimate(request) * job.scale <= window * 0.8  # it is only an estimate, and a reply needs room

        if self._turn.live.rehearsal:
            return self._in_cloud(cloud, reason, f"{detail}; the strong model would compress it first")
        yield from masked(self._request)  # what is found in any turn stays masked in all, and in the summary
        job = Job(self._turn, cloud, window, tokens, in_cloud=True)
        compressed = yield from self._memory.cloud_compression.to_fit(job, fits)
        return self._in_cloud(cloud, reason, detail, compressed)

    def _in_cloud(self, cloud: str, reason: str, detail: str, compressed: Compressed | None = None) -> Decision:
        decision = self._decision("cloud", cloud, reason, f"{detail}; {self._route.policy}", compressed)
        decision.screen = Screen(self._request, local=False, replaceable=False).feed
        return decision

    def _decision(self, tier: str, target: str, reason: str, detail: str, compressed: Compressed | None) -> Decision:
        decision = Decision((target,), self._rationale(tier, reason, detail), self._request)
        if compressed:
            decision.request = compressed.applied_to(self._request)
            decision.rationale += f"; {compressed.replaced} messages compressed"
            decision.headers = compressed.headers
        return decision

    def _rationale(self, tier: str, reason: str, detail: str) -> str:
        if not self._turn.live.rehearsal:
            self._turn.metrics.count("capability_router_decisions_total", tier, reason)
        return f"{tier} by {reason}: {detail}"

    def _use_lease(self) -> bool:
        leases = self._memory.leases
        if not leases or not leases.recall(self._task, self._turn.now):
            return False
        if not self._turn.live.rehearsal:
            leases.forget(self._task)
        return True

    @cached_property
    def _task(self) -> Hashable:
        """Without a task id, the opening message tells a task from its session's side requests and sub-agents."""
        session = self._turn.session
        opening = next((text_of(message) for message in self._request.messages if message.role == "user"), "")
        return session.id, session.agent, session.task, "" if session.task else opening

    @property
    def _bar(self) -> str:
        kept = "media" if self._route.policy == "cloud_redacted" else "everything"
        return f"the policy {self._route.policy} keeps {kept} on this machine"


def _is_passing(failure: Failed) -> bool:
    """Whether trying again may help, which a refusal by policy would hide from the caller."""
    return failure.code != OVERFLOW and (failure.status == 504 or another_may_answer(failure))


def _describe(failure: Failed) -> tuple[str, str]:
    if failure.code == OVERFLOW:
        return "overflow", "the local model found the request too long"
    if failure.code == INVALID_OUTPUT:
        return INVALID_OUTPUT, "the local reply failed validation"
    return "busy" if failure.status == 429 else "failure", f"the local model failed with {failure.status}"
