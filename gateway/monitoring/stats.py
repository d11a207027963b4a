"""The JSON of /v1/stats: the metrics since the last reset, summed up for people."""

from typing import Any

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.gateway.monitoring.metrics import CLASSIFIER, TOKEN_KINDS, Histogram, Metrics


def summarise(metrics: Metrics) -> JsonObject:
    overheads = [found for series, found in metrics.histograms.items() if series[0] == "routing_overhead_ms"]
    return {
        **_calls(metrics, ""),
        "routing_overhead": _latency(sum(overheads[1:], overheads[0]) if overheads else None),
        "routing_fallbacks": {"context_window": 0, "unavailable": 0} | _by_labels(metrics, "routing_fallbacks_total"),
        "classifier": _calls(metrics, CLASSIFIER),
        "cloud": {
            "calls": _by_labels(metrics, "cloud_calls_total"),
            "tokens": _by_labels(metrics, "cloud_tokens_total"),
        },
        "algorithm_stats": {
            "stage_router": _stage_router(metrics),
            "advisor_gate": _advisor(metrics),
            "capability_router": _totalled(_by_labels(metrics, "capability_router_decisions_total"), "by_reason"),
        },
    }


def _calls(metrics: Metrics, prefix: str) -> JsonObject:
    """Sums up calls and tokens by model, for the series whose names start with `prefix`."""
    calls, errors = (_by_labels(metrics, f"{prefix}{name}_total") for name in ("requests", "errors"))
    tokens = {kind: _by_labels(metrics, f"{prefix}{kind}_tokens_total") for kind in TOKEN_KINDS}
    totals = {kind: sum(by_model.values()) for kind, by_model in tokens.items()}
    totals["total"] = totals["prompt"] + totals["completion"]
    requests = sum(calls.values()) + sum(errors.values())

    def of_model(model: str) -> JsonObject:
        def counted(name: str) -> int:
            return metrics.counters.get((prefix + name, model), 0)

        answered, used = calls.get(model, 0), {kind: tokens[kind].get(model, 0) for kind in TOKEN_KINDS}
        total = used["prompt"] + used["completion"]
        latencies = ("model_call_latency", "total_latency", "time_to_first_token", "queue_wait")
        return {
            "calls": answered,
            "errors": errors.get(model, 0),
            "request_pct": _ratio(100 * answered, requests),
            **{f"{kind}_tokens": count for kind, count in used.items()},
            "total_tokens": total,
            "token_pct": _ratio(100 * total, totals["total"]),
            "avg_prompt_tokens": _ratio(used["prompt"], answered),
            "avg_completion_tokens": _ratio(used["completion"], answered),
            "max_observed_context_tokens": counted("max_context_tokens"),
            "cache_hits": counted("cache_hits_total"),
            "cache_hit_rate": _ratio(used["cached"], used["prompt"]),
            "theoretical_cache_hit_rate": _ratio(counted("cacheable_tokens_total"), used["prompt"]),
            **{name: _latency(metrics.histograms.get((f"{prefix}{name}_ms", model))) for name in latencies},
        }

    return {
        "total_requests": requests,
        "total_errors": sum(errors.values()),
        "total_tokens": totals,
        "models": {model: of_model(model) for model in sorted(calls | errors)},
    }


def _stage_router(metrics: Metrics) -> JsonObject:
    def mean(name: str) -> JsonObject:
        histogram = metrics.histograms.get((f"stage_router_{name}",))
        count = sum(histogram.buckets) if histogram else 0
        return {"count": count, "mean": histogram.total / count if histogram else 0.0}

    dimensions = {name: mean(name) for name in ("severity", "spinning", "exploring", "production_intensity")}
    return {
        "routing_decisions": _totalled(_by_labels(metrics, "stage_router_routing_decisions_total"), "targets"),
        "scoring": {"probability": mean("probability"), "confidence": mean("confidence"), "dimensions": dimensions},
    }


def _advisor(metrics: Metrics) -> JsonObject:
    return {
        "reviews": _totalled(_by_labels(metrics, "advisor_gate_reviews_total"), "by_trigger"),
        "consult_failures": _by_labels(metrics, "advisor_gate_consult_failures_total"),
        "discarded": {
            "turns": metrics.counters.get(("advisor_gate_discarded_turns_total",), 0),
            "tokens": _by_labels(metrics, "advisor_gate_discarded_tokens_total"),
        },
    }


def _by_labels(metrics: Metrics, name: str) -> dict[str, Any]:
    """Returns a counter's values, nested one level for each label."""
    tree: dict[str, Any] = {}
    for (series_name, *labels), count in metrics.counters.items():
        if series_name == name:
            branch = tree
            for label in labels[:-1]:
                branch = branch.setdefault(label, {})
            branch[labels[-1]] = count
    return tree


def _totalled(tree: dict[str, dict[str, int]], inner: str) -> JsonObject:
    return {label: {"total": sum(counts.values()), inner: counts} for label, counts in tree.items()}


def _latency(histogram: Histogram | None) -> JsonObject:
    count, total = (sum(histogram.buckets), histogram.total) if histogram else (0, 0.0)
    recent = sorted(histogram.recent) if histogram else [0.0]
    ranks = {"min_ms": 0, "p50_ms": len(recent) // 2, "p99_ms": len(recent) * 99 // 100, "max_ms": -1}
    spread = {name: round(recent[rank], 2) for name, rank in ranks.items()}
    return {"count": count, "total_ms": round(total, 2), "avg_ms": _ratio(total, count), **spread}


def _ratio(part: float, whole: float) -> float:
    return round(part / whole, 2) if whole else 0.0
