"""Counters and histograms under Switchyard's Prometheus names.

A request updates some fifteen series, so they are plain dictionaries; prometheus_client only writes them out.
"""

from bisect import bisect_left
from collections import Counter, defaultdict, deque

from minicpm_runtime.core.errors import is_transient
from minicpm_runtime.core.events import Finished, Usage
from minicpm_runtime.gateway.monitoring.activity import Activity
from minicpm_runtime.gateway.monitoring.ledger import Ledger
from minicpm_runtime.gateway.monitoring.seen_prefixes import SeenPrefixes

Series = tuple[str, ...]  # a name, then its labels' values
RECENT_SAMPLES = 1000
RECENT_REQUESTS = 200
CLIENT_LEFT = 499  # nginx's status for a request whose caller went away
TOKEN_KINDS = ("prompt", "completion", "cached", "cache_creation", "reasoning")
CLASSIFIER = "classifier_"  # starts the names of series about calls that did not become the answer

_MS = (0, 5, 10, 25, 50, 75, 100, 250, 500, 750, 1000, 2500, 5000, 7500, 10000, 15000, 30000, 60000, 120000, 300000)
_SHORT_MS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000)
_SHARE = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 1)
_EIGHTHS = tuple(step / 8 for step in range(9))
_CALL = "algorithm selected_model outcome"

# name: (labels, help)
COUNTERS = {
    "requests_total": ("model", "Answers completed"),
    "errors_total": ("model", "Answer calls that failed"),
    "prompt_tokens_total": ("model", "Prompt tokens of answers, cached ones included"),
    "completion_tokens_total": ("model", "Tokens generated for answers, reasoning included"),
    "cached_tokens_total": ("model", "Prompt tokens read from a cache"),
    "cache_creation_tokens_total": ("model", "Prompt tokens written to a provider's cache"),
    "reasoning_tokens_total": ("model", "Reasoning tokens of answers"),
    "cache_hits_total": ("model", "Answers that reused a cached prefix"),
    "llm_calls_total": (_CALL, "Model calls, judges included"),
    "cloud_calls_total": ("model purpose", "Calls that left the trust boundary, however they ended"),
    "cloud_tokens_total": ("model kind", "Tokens that those calls reported"),
    "runs_total": ("algorithm outcome", "Routing runs"),
    "decisions_total": ("algorithm selected_model", "Targets chosen"),
    "routing_fallbacks_total": ("reason", "Targets passed over for the next one"),
    "classifier_fail_open_total": ("judge_model reason", "Judge calls that gave no usable verdict"),
    "client_responses_total": ("outcome", "Responses to callers"),
    "upstream_attempts_total": ("outcome code", "HTTP attempts on upstreams"),
    "router_retry_recovered_total": ("", "Calls that succeeded on a retry"),
    "stage_router_routing_decisions_total": ("decision_source target_name", "Stage decisions by deciding rule"),
    "capability_router_decisions_total": ("tier reason", "Local answers, takeovers and refusals, by reason"),
    "advisor_gate_reviews_total": ("verdict trigger", "Advisor reviews"),
    "advisor_gate_consult_failures_total": ("reason", "Advisor calls that failed"),
    "advisor_gate_discarded_turns_total": ("", "Executor turns discarded"),
    "advisor_gate_discarded_tokens_total": ("kind", "Tokens of discarded turns"),
}
# name: (labels, help, bucket bounds)
HISTOGRAMS: dict[str, tuple[str, str, tuple[float, ...]]] = {
    "model_call_latency_ms": ("model", "Duration of an answer call", _MS),
    "total_latency_ms": ("model", "Duration of a request, routing included", _MS),
    "time_to_first_token_ms": ("model", "From a request's arrival to its first output", _MS),
    "queue_wait_ms": ("model", "Wait in a local worker's queue", _SHORT_MS + _MS[-6:]),
    "llm_call_duration_ms": (_CALL, "Duration of a model call, judges included", _MS),
    "run_duration_ms": ("algorithm outcome", "Duration of a routing run", _MS),
    "routing_overhead_ms": ("algorithm", "Time spent choosing a target", _SHORT_MS),
    "stage_router_probability": ("", "Stage score, scaled to 0..1", _EIGHTHS),
    "stage_router_confidence": ("", "Size of the stage score", _SHARE),
    "stage_router_severity": ("", "Severity of recent tool failures", _SHARE),
    "stage_router_spinning": ("", "Turns with no sign of progress", _SHARE),
    "stage_router_exploring": ("", "Turns that only read or plan", _SHARE),
    "stage_router_production_intensity": ("", "Share of recent tool calls that write", _SHARE),
}


class Histogram:
    """Bucket counts for Prometheus, and the latest samples for percentiles."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.buckets = [0] * (len(bounds) + 1)
        self.total = 0.0
        self.recent: deque[float] = deque(maxlen=RECENT_SAMPLES)

    def __add__(self, other: "Histogram") -> "Histogram":
        both = Histogram(self.bounds)
        both.buckets = [ours + theirs for ours, theirs in zip(self.buckets, other.buckets, strict=True)]
        both.total = self.total + other.total
        both.recent.extend([*self.recent, *other.recent])
        return both


class Metrics:
    """Holds all that the gateway counts. A series that the tables above do not name appears only in /v1/stats."""

    def __init__(self, ledger: Ledger | None = None) -> None:
        self.ledger = ledger or Ledger()
        self.counters: defaultdict[Series, int] = defaultdict(int)
        self.histograms: dict[Series, Histogram] = {}
        self.in_flight: defaultdict[str, int] = defaultdict(int)  # by algorithm
        self.activity: deque[Activity] = deque(maxlen=RECENT_REQUESTS)
        self.prefixes = SeenPrefixes.if_enabled()
        # Resetting the stats must not make Prometheus counters fall.
        self._earlier_counters: Counter[Series] = Counter({("router_retry_recovered_total",): 0})
        self._earlier_histograms: dict[Series, Histogram] = {}

    def count(self, *series: str, amount: int = 1) -> None:
        self.counters[series] += amount

    def observe(self, value: float, *series: str) -> None:
        histogram = self.histograms.get(series)
        if histogram is None:
            bounds = HISTOGRAMS[series[0]][2] if series[0] in HISTOGRAMS else ()
            histogram = self.histograms[series] = Histogram(bounds)
        histogram.buckets[bisect_left(histogram.bounds, value)] += 1
        histogram.total += value
        histogram.recent.append(value)

    def model_call(self, algorithm: str, model: str, outcome: str, duration_ms: float) -> None:
        self.count("llm_calls_total", algorithm, model, outcome)
        self.observe(duration_ms, "llm_call_duration_ms", algorithm, model, outcome)

    def model_reply(self, model: str, end: Finished, duration_ms: float, is_answer: bool) -> None:
        """Counts a reply that finished. Its tokens are counted by `model_usage`."""
        usage, prefix = end.usage, "" if is_answer else CLASSIFIER
        self.count(f"{prefix}requests_total", model)
        self.count(f"{prefix}cache_hits_total", model, amount=usage.cached_tokens > 0)
        longest = f"{prefix}max_context_tokens", model
        self.counters[longest] = max(self.counters[longest], usage.prompt_tokens + usage.completion_tokens)
        self.observe(duration_ms, f"{prefix}model_call_latency_ms", model)
        if end.timings:
            self.observe(end.timings.queue_ms, f"{prefix}queue_wait_ms", model)

    def model_usage(self, model: str, usage: Usage, is_answer: bool) -> None:
        prefix = "" if is_answer else CLASSIFIER
        for kind in TOKEN_KINDS:
            self.count(f"{prefix}{kind}_tokens_total", model, amount=getattr(usage, f"{kind}_tokens"))

    def cloud_call(self, activity: Activity, model: str, purpose: str) -> None:
        """Counts a call that is about to leave the trust boundary, and shows it in the request's row."""
        self.count("cloud_calls_total", model, purpose)
        if activity.operation not in ("answer", "embed") and not activity.sent_to:  # those are listed from their start
            activity.model, activity.rationale = model, activity.operation
            self.activity.append(activity)
        if model not in activity.sent_to:
            activity.sent_to.append(model)

    def cloud_usage(self, activity: Activity, model: str, usage: Usage) -> None:
        activity.cloud_usage += usage
        self.count("cloud_tokens_total", model, "prompt", amount=usage.prompt_tokens)
        self.count("cloud_tokens_total", model, "completion", amount=usage.completion_tokens)

    def upstream_attempt(self, status: int | None) -> None:
        """Counts one HTTP attempt. The status is None if no response came."""
        self.count("upstream_attempts_total", _outcome(status or 502), str(status or "none"))

    def client_response(self, status: int) -> None:
        self.count("client_responses_total", _outcome(status))

    def reset(self) -> None:
        self._earlier_counters, self._earlier_histograms = self.since_start()
        self.counters.clear()
        self.histograms.clear()
        self.prefixes = SeenPrefixes.if_enabled()

    def since_start(self) -> tuple[Counter[Series], dict[Series, Histogram]]:
        """Returns the counters and histograms as if the stats had never been reset."""
        counters, histograms = self._earlier_counters.copy(), dict(self._earlier_histograms)
        counters.update(self.counters)
        for series, histogram in self.histograms.items():
            histograms[series] = histograms[series] + histogram if series in histograms else histogram
        return counters, histograms


def _outcome(status: int) -> str:
    if status < 400:
        return "ok"
    if status == CLIENT_LEFT:
        return "client_disconnected"
    return "retryable_error" if is_transient(status) else "other_error"
