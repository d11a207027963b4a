"""The strategy of a `capability_router`: answer locally where the model can, and else take over in the cloud.

This file only chooses. Whatever it chooses, the gate enforces the data policy on every call.
"""

from collections.abc import Hashable
from functools import cached_property, partial

from msgspec import Struct
from msgspec.structs import replace

from minicpm_runtime.core.conversation import Request, media_in
from minicpm_runtime.core.errors import ContextOverflowError, InvalidOutputError, MiniCPMError
from minicpm_runtime.core.events import AnswerScores, Failed
from minicpm_runtime.gateway.policy.verdict import PolicyError
from minicpm_runtime.gateway.session import IDLE_SECONDS, SessionCache
from minicpm_runtime.gateway.strategies.base import Decision, RoutingInput, allows_fallback
from minicpm_runtime.gateway.strategies.deferral_rule import Rule, Signals
from minicpm_runtime.gateway.strategies.effects import Effects, ReadRule, Redact
from minicpm_runtime.gateway.strategies.history import text_of
from minicpm_runtime.gateway.strategies.local_first.classifier import Classifier, Rating
from minicpm_runtime.gateway.strategies.local_first.compression import (
    ESTIMATE_MARGIN,
    Compressed,
    CompressionJob,
    Compressor,
    learn_secrets,
)
from minicpm_runtime.gateway.strategies.local_first.hold import UNSURE, Hold
from minicpm_runtime.gateway.strategies.local_first.output_validator import OutputValidator
from minicpm_runtime.gateway.strategies.local_first.settings import LocalFirstSettings
from minicpm_runtime.gateway.strategies.local_first.tool_loop import ToolLoop, current_loop
from minicpm_runtime.gateway.strategies.token_estimate import count_tokens, estimate_tokens

REPLY_TOKENS = 1024  # a prompt that leaves less room than this is moved or compressed, where the route can
REPLY_SHARE_OF_WINDOW = 1 / 8  # the same, for small windows
ASSUMED_FIT = 3 / 4  # the share of a request taken to fit, once a model of unknown window has refused it


class Reason(Struct, frozen=True):
    """Why a request goes where it does."""

    label: str  # one word, which is also a metric's label
    detail: str


class LocalFirstStrategy:
    """Holds what a route remembers between requests."""

    def __init__(self, route: LocalFirstSettings) -> None:
        self.route = route
        self.classifier = Classifier(route)
        # A task whose local stream broke gets a lease: its next request goes straight to the cloud.
        self.leases = SessionCache[bool](IDLE_SECONDS)
        # A tool loop that has reached the cloud stays there, since coming back would waste the cloud's prompt cache.
        self.cloud_loops = SessionCache[bool](IDLE_SECONDS)
        self.local_compressor = Compressor(route.control_budget, route.keep_recent_messages)
        self.cloud_compressor = Compressor(route.control_budget, route.keep_recent_messages)

    def __call__(self, inputs: RoutingInput) -> Effects[Decision]:
        return RequestFlow(self, inputs).decide()


class RequestFlow:
    """Decides one request, and decides again if its answer fails."""

    def __init__(self, strategy: LocalFirstStrategy, inputs: RoutingInput) -> None:
        self._strategy = strategy
        self._route = route = strategy.route
        self._inputs = inputs
        self._request = inputs.request
        self._media = {media.kind for media in media_in(inputs.request)}
        cannot_be_masked = self._media and route.policy == "cloud_redacted"
        self._cloud = None if cannot_be_masked else route.cloud_target  # None if this request may not leave
        self._calibrated: tuple[Rule, float] | None = None  # the rule that judges the local reply, and the rating

    def decide(self) -> Effects[Decision]:
        route, state = self._route, self._inputs.state_of(self._route.text_target)
        if self._cloud and self._use_lease():
            return (yield from self._take_over(Reason("lease", "the task's last turn failed locally")))
        if self._cloud and self._loop_is_in_cloud():
            return (yield from self._take_over(Reason("tool_loop", "an earlier turn of this task went to the cloud")))
        if self._media and route.vision_target and "audio" not in self._media:
            reason = Reason("media", " and ".join(sorted(self._media)))
            return (yield from self._answer_locally(route.vision_target, reason))
        if missing := self._missing_capability():
            failure = Failed(400, "unsupported_capability", f"{missing}, and {self._policy_in_words}.")
            return (yield from self._take_over(Reason("unsupported", missing), failure))
        if self._cloud and not state.healthy:
            return (yield from self._take_over(Reason("down", "the local model is not running")))
        if self._cloud and state.in_flight >= route.max_local_requests:
            return (yield from self._take_over(Reason("busy", f"{state.in_flight} local requests are under way")))
        overflow = yield from self._local_overflow(self._request)
        if overflow and not route.compress:
            return (yield from self._take_over_overflow(overflow))
        reason = Reason("attempt", "attempt_locally is set")
        if not route.attempt_locally:
            rating = yield from self._strategy.classifier.rate(self._inputs)
            reason = yield from self._weigh(rating, state.digest)
            if reason.label in ("hard", "uncertain"):
                # A refusal by policy would hide from the caller that trying again may help.
                retryable = rating.failure if rating.failure and _is_retryable(rating.failure) else None
                return (yield from self._take_over(reason, retryable))
        if overflow:
            return (yield from self._compress_locally(overflow, reason))
        return (yield from self._answer_locally(route.text_target, reason))

    def _weigh(self, rating: Rating, digest: str | None) -> Effects[Reason]:
        """Turns a rating into a reason. Under a calibrated rule, a request that passes is judged again by its reply."""
        rule = (yield from ReadRule(digest)) if digest and self._cloud and self._route.use_calibration else None
        if rule is None or (simple := rating.probability_simple) is None:
            return Reason(rating.label, rating.detail)
        if simple < rule.min_rating:
            return Reason("hard", f"rated {simple:.2f} simple, and the calibrated rule needs {rule.min_rating:.2f}")
        self._calibrated = rule, simple
        return Reason("calibrated", f"a reply needs a confidence above {rule.threshold:.2f}")

    def _missing_capability(self) -> str | None:
        route, request = self._route, self._request
        if self._media:
            return "no local model takes audio" if route.vision_target else "vision is unavailable on this route"
        if route.max_local_tools is not None and len(request.tools) > route.max_local_tools:
            return f"{len(request.tools)} tools are more than max_local_tools"
        if request.output_format and not route.local_structured_output:
            return "local_structured_output is off"
        return None

    def _local_overflow(self, request: Request) -> Effects[ContextOverflowError | None]:
        """Returns the overflow, if the request is too long for the text target."""
        window = self._inputs.state_of(self._route.text_target).context_window
        if window is None:
            return None
        reply_room = min(request.max_tokens or REPLY_TOKENS, REPLY_TOKENS, int(window * REPLY_SHARE_OF_WINDOW))
        limit = window - (reply_room if self._cloud or self._route.compress else 1)
        if 2 * estimate_tokens(request) <= limit:
            return None  # not worth counting; if it is too long after all, `_after_local_failure` handles that
        tokens = yield from count_tokens(request, self._route.text_target)
        return ContextOverflowError(tokens, window if tokens > window else limit) if tokens > limit else None

    def _answer_locally(self, target: str, reason: Reason, compressed: Compressed | None = None) -> Effects[Decision]:
        if self._route.policy == "cloud_redacted":
            yield from learn_secrets(self._request)
        decision = replace(
            self._decision("local", target, reason, compressed),
            validator=OutputValidator(self._request, local=True, replaceable=self._cloud is not None),
            on_failure=partial(self._after_local_failure, target, reason, compressed is not None),
            takeover_target=self._cloud,
            on_broken_stream=self._grant_lease if self._cloud else None,
        )
        return self._with_hold(decision, *self._calibrated) if self._calibrated else decision

    def _with_hold(self, decision: Decision, rule: Rule, rating: float) -> Decision:
        """Makes a local answer wait for its scores, and fail unseen unless the rule keeps it."""
        remarks: list[str] = []

        def objection(scores: AnswerScores, text: str) -> str | None:
            confidence = rule.confidence(Signals.measure(self._loop.prompt, rating, scores, text))
            if confidence > rule.threshold:
                remarks.append(f"it has {confidence:.2f}")
                return None
            return f"the local reply has a confidence of {confidence:.2f}, and needs above {rule.threshold:.2f}"

        assert decision.validator
        request = replace(decision.request, score_tokens=rule.hold_tokens)
        return replace(decision, request=request, validator=Hold(decision.validator, objection), remarks=remarks)

    def _after_local_failure(
        self, target: str, reason: Reason, was_compressed: bool, failure: Failed
    ) -> Effects[Decision] | None:
        window = self._inputs.state_of(target).context_window
        if _is_overflow(failure) and self._route.compress and window and not (was_compressed or self._media):
            overflow = ContextOverflowError(max(estimate_tokens(self._request), window + 1), window)
            return self._compress_locally(overflow, reason)
        return self._take_over(_reason_for(failure)) if self._cloud else None

    def _compress_locally(self, overflow: ContextOverflowError, reason: Reason) -> Effects[Decision]:
        def fits(request: Request) -> Effects[bool]:
            return (yield from self._local_overflow(request)) is None

        job = CompressionJob(self._inputs, self._route.text_target, overflow.capacity, overflow.required)
        try:
            compressed = yield from self._strategy.local_compressor.compress_to_fit(job, fits)
        except MiniCPMError:
            return (yield from self._take_over_overflow(overflow, ", and could not be compressed"))
        return (yield from self._answer_locally(job.target, reason, compressed))

    def _take_over_overflow(self, overflow: ContextOverflowError, remark: str = "") -> Effects[Decision]:
        reason = Reason("overflow", f"{overflow.required} tokens are too many for the local model{remark}")
        return self._take_over(reason, Failed.from_error(overflow))

    def _take_over(self, reason: Reason, failure: Failed | None = None) -> Effects[Decision]:
        """Chooses the strong target. Where the policy forbids that, the caller gets `failure` or a policy error."""
        if self._cloud is None:
            return self._refuse(reason, failure or self._policy_denial(reason))
        tokens, window = estimate_tokens(self._request), self._inputs.state_of(self._cloud).context_window
        if window and tokens > window and self._route.compress:
            return (yield from self._compress_in_cloud(self._cloud, tokens, window, reason))
        if window and tokens > window:
            too_long = Reason("overflow", f"about {tokens} tokens are too many for the strong model")
            return self._refuse(too_long, Failed.from_error(ContextOverflowError(tokens, window)))
        decision = self._answer_in_cloud(self._cloud, reason)
        return replace(decision, on_failure=partial(self._after_cloud_failure, self._cloud, reason))

    def _after_cloud_failure(self, cloud: str, reason: Reason, failure: Failed) -> Effects[Decision] | None:
        if not (_is_overflow(failure) and self._route.compress):
            return None
        tokens, window = estimate_tokens(self._request), self._inputs.state_of(cloud).context_window
        return self._compress_in_cloud(cloud, max(tokens, window or 0), window or int(tokens * ASSUMED_FIT), reason)

    def _compress_in_cloud(self, cloud: str, tokens: int, window: int, reason: Reason) -> Effects[Decision]:
        def fits(request: Request) -> Effects[bool]:
            yield from ()  # it needs no effect, since a count would be one more cloud call
            return estimate_tokens(request) * job.scale <= window * ESTIMATE_MARGIN

        if self._inputs.context.dry_run:
            detail = f"{reason.detail}; the strong model would compress it first"
            return self._answer_in_cloud(cloud, Reason(reason.label, detail))
        yield from Redact(self._request)  # so that a secret found in any turn is masked in the summarised ones too
        job = CompressionJob(self._inputs, cloud, window, tokens, in_cloud=True)
        compressed = yield from self._strategy.cloud_compressor.compress_to_fit(job, fits)
        return self._answer_in_cloud(cloud, reason, compressed)

    def _answer_in_cloud(self, cloud: str, reason: Reason, compressed: Compressed | None = None) -> Decision:
        if not self._inputs.context.dry_run:
            self._strategy.cloud_loops.put(self._loop_key, True, self._inputs.now)
        decision = self._decision("cloud", cloud, reason, compressed)
        return replace(decision, validator=OutputValidator(self._request, local=False, replaceable=False))

    def _refuse(self, reason: Reason, failure: Failed) -> Decision:
        return Decision.refuse(failure, self._record_rationale("refused", reason), self._request)

    def _decision(self, tier: str, target: str, reason: Reason, compressed: Compressed | None) -> Decision:
        rationale = self._record_rationale(tier, reason)
        if compressed is None:
            return Decision((target,), rationale, self._request)
        rationale += f"; {compressed.replaced} messages compressed"
        return Decision((target,), rationale, compressed.applied_to(self._request), headers=compressed.headers)

    def _record_rationale(self, tier: str, reason: Reason) -> str:
        """Counts the outcome in the metrics, and returns it in words."""
        if not self._inputs.context.dry_run:
            self._inputs.metrics.count("capability_router_decisions_total", tier, reason.label)
        policy = "" if tier == "local" else f"; {self._route.policy}"
        return f"{tier} by {reason.label}: {reason.detail}{policy}"

    def _grant_lease(self) -> None:
        self._strategy.leases.put(self._task_key, True, self._inputs.now)

    def _use_lease(self) -> bool:
        """Says whether the task has a lease, and uses it up."""
        leased = self._strategy.leases.get(self._task_key, self._inputs.now)
        if not self._inputs.context.dry_run:
            self._strategy.leases.discard(self._task_key)
        return bool(leased)

    def _loop_is_in_cloud(self) -> bool:
        """Says whether the request continues a tool loop that has reached the cloud. A new loop starts afresh."""
        loops = self._strategy.cloud_loops
        if self._loop.has_results:
            return bool(loops.get(self._loop_key, self._inputs.now))
        if not self._inputs.context.dry_run:
            loops.discard(self._loop_key)
        return False

    @cached_property
    def _loop(self) -> ToolLoop:
        return current_loop(self._request)

    @property
    def _loop_key(self) -> Hashable:
        return self._task_key, self._loop.prompt

    @cached_property
    def _task_key(self) -> Hashable:
        """Identifies the task. Without a task id, its first user message tells it from the session's side requests."""
        session = self._inputs.session
        opening = next((text_of(message) for message in self._request.messages if message.role == "user"), "")
        return session.id, session.agent, session.task, "" if session.task else opening

    def _policy_denial(self, reason: Reason) -> Failed:
        rated = f"The local model rates this request as {reason.label} ({reason.detail})"
        advice = "Use a route that may reach a stronger model, or set attempt_locally = true on this one."
        return Failed.from_error(PolicyError(f"{rated}, and {self._policy_in_words}. {advice}"))

    @property
    def _policy_in_words(self) -> str:
        kept = "media" if self._route.policy == "cloud_redacted" else "everything"
        return f"the policy {self._route.policy} keeps {kept} on this machine"


def _is_overflow(failure: Failed) -> bool:
    return failure.code == ContextOverflowError.code


def _is_retryable(failure: Failed) -> bool:
    return not _is_overflow(failure) and (failure.status == 504 or allows_fallback(failure))


def _reason_for(failure: Failed) -> Reason:
    if _is_overflow(failure):
        return Reason("overflow", "the local model found the request too long")
    if failure.code == UNSURE:
        return Reason("unsure", failure.message)
    if failure.code == InvalidOutputError.code:
        return Reason("invalid_output", "the local reply failed validation")
    return Reason("busy" if failure.status == 429 else "failure", f"the local model failed with {failure.status}")
