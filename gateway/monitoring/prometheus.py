"""The text of /metrics."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from minicpm_runtime.gateway.monitoring.metrics import COUNTERS, HISTOGRAMS, Metrics


def exposition(metrics: Metrics) -> bytes:
    return generate_latest(_Collector(metrics))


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
