"""The text of /metrics."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from minicpm_runtime.gateway.database import StorageError
from minicpm_runtime.gateway.monitoring.ledger import Ledger
from minicpm_runtime.gateway.monitoring.metrics import COUNTERS, HISTOGRAMS, Metrics

# The ledger's amounts by name, and their help. Each has the labels route and key.
LEDGER_COUNTERS = {
    "local_answers": "Answers written inside the trust boundary",
    "cloud_answers": "Answers written outside it",
    "cloud_calls": "Calls that left it, however they ended",
    "unpriced_calls": "Cloud calls to targets with no prices",
    "prompt_tokens": "Prompt tokens of cloud calls, cached ones included",
    "cached_tokens": "Prompt tokens read from a provider's cache",
    "cache_creation_tokens": "Prompt tokens written to a provider's cache",
    "completion_tokens": "Tokens that cloud calls generated",
    "spend": "The cost of those tokens, at the targets' prices",
    "estimated_saving": "What the local answers would have cost in the cloud",
}
LEDGER_GAUGES = {
    "local_share": "The share of answers that were local",
    "unreported_calls": "Cloud calls with no final token count, those in flight included",
}


def exposition(metrics: Metrics) -> bytes:
    return generate_latest(_Collector(metrics))


def ledger_exposition(ledger: Ledger) -> bytes:
    """Returns the series that survive a restart, or none if their file cannot be read. It waits for the disk."""
    with suppress(StorageError):
        return generate_latest(_LedgerCollector(ledger))
    return b""


@dataclass
class _LedgerCollector:
    ledger: Ledger

    def collect(self) -> Iterator[Metric]:
        accounts = self.ledger.statement().accounts
        for name, meaning in (LEDGER_COUNTERS | LEDGER_GAUGES).items():
            kind = CounterMetricFamily if name in LEDGER_COUNTERS else GaugeMetricFamily
            family = kind(f"switchyard_ledger_{name}", meaning, labels=["route", "key"])
            for account, totals in accounts.items():
                if (amount := getattr(totals, name)) is not None:
                    family.add_metric(account, float(amount))
            yield family


@dataclass
class _Collector:
    metrics: Metrics

    def collect(self) -> Iterator[Metric]:
        counters, histograms = self.metrics.since_start()
        answers = sum(count for series, count in counters.items() if series[0] == "requests_total")
        errors = sum(count for series, count in counters.items() if series[0] == "errors_total")
        yield GaugeMetricFamily("switchyard_total_requests", "Answer calls", answers + errors)
        yield GaugeMetricFamily("switchyard_total_errors", "Answer calls that failed", errors)
        build = GaugeMetricFamily("switchyard_build_info", "The running version", labels=["version"])
        build.add_metric([version("minicpm-runtime")], 1)
        yield build
        running = GaugeMetricFamily("switchyard_algorithms_in_flight", "Requests being routed", labels=["algorithm"])
        for algorithm, count in self.metrics.in_flight.items():
            running.add_metric([algorithm], count)
        yield running
        for name, (labels, meaning) in COUNTERS.items():
            counter = CounterMetricFamily(f"switchyard_{name}", meaning, labels=labels.split())
            for series, count in counters.items():
                if series[0] == name:
                    counter.add_metric(series[1:], count)
            yield counter
        for name, (labels, meaning, bounds) in HISTOGRAMS.items():
            family = HistogramMetricFamily(f"switchyard_{name}", meaning, labels=labels.split())
            limits = [*(f"{bound:g}" for bound in bounds), "+Inf"]
            for series, histogram in histograms.items():
                if series[0] == name:
                    buckets = list(zip(limits, accumulate(histogram.buckets), strict=True))
                    family.add_metric(series[1:], buckets, histogram.total)
            yield family
