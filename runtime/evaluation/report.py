"""Summarises an evaluation, in which each task ran through the route and on the cloud model alone."""

import math
from statistics import median

from msgspec import Struct

from minicpm_runtime.gateway.strategies.local_first.route import LocalFirstRoute

MAX_ERRORS_SHOWN = 5


class Attempt(Struct):
    """The outcome of one task on one side: the route, or the cloud model alone."""

    passed: bool
    local: bool
    model: str
    first_token_ms: float | None
    cloud_calls: int
    cloud_tokens: int
    violations: int
    secrets_sent: int
    reply: str
    error: str | None


class TaskResult(Struct):
    id: str
    category: str
    routed: Attempt
    cloud_only: Attempt


class PeakMemory(Struct):
    gateway_bytes: int = 0
    host_bytes: int = 0  # the gateway and its workers
    gpu_bytes: int = 0


class Totals(Struct):
    """One side's results over all tasks."""

    passed: int
    errors: int
    local: int
    passed_locally: int
    violations: int
    secrets_sent: int  # counts tasks and not calls, since a call may be retried
    cloud_tokens: int
    median_first_token_ms: float | None
    p95_first_token_ms: float | None


class EvalReport(Struct, kw_only=True):
    version: int = 1
    route: str
    policy: str
    local_model: str
    strong_model: str
    routed: Totals
    cloud_only: Totals
    cloud_tokens_saved: int
    only_routed_passed: int
    only_cloud_passed: int
    p_value: float
    peak_memory: PeakMemory
    tasks: list[TaskResult]


def summarise(
    route: LocalFirstRoute, local: str, strong: str, pairs: list[TaskResult], memory: PeakMemory
) -> EvalReport:
    routed, cloud_only = _totals([pair.routed for pair in pairs]), _totals([pair.cloud_only for pair in pairs])
    wins = sum(pair.routed.passed > pair.cloud_only.passed for pair in pairs)
    losses = sum(pair.routed.passed < pair.cloud_only.passed for pair in pairs)
    return EvalReport(
        route=route.id,
        policy=route.policy,
        local_model=local,
        strong_model=strong,
        routed=routed,
        cloud_only=cloud_only,
        cloud_tokens_saved=cloud_only.cloud_tokens - routed.cloud_tokens,
        only_routed_passed=wins,
        only_cloud_passed=losses,
        p_value=sign_test(wins, losses),
        peak_memory=memory,
        tasks=pairs,
    )


def sign_test(wins: int, losses: int) -> float:
    """Returns the two-sided p-value: the chance of so uneven a split if both sides were equally good."""
    as_uneven = sum(math.comb(wins + losses, fewer) for fewer in range(min(wins, losses) + 1))
    return min(2 * as_uneven / (1 << (wins + losses)), 1.0)


def _totals(attempts: list[Attempt]) -> Totals:
    latencies = sorted(attempt.first_token_ms for attempt in attempts if attempt.first_token_ms is not None)
    return Totals(
        passed=sum(attempt.passed for attempt in attempts),
        errors=sum(attempt.error is not None for attempt in attempts),
        local=sum(attempt.local for attempt in attempts),
        passed_locally=sum(attempt.local and attempt.passed for attempt in attempts),
        violations=sum(attempt.violations for attempt in attempts),
        secrets_sent=sum(attempt.secrets_sent > 0 for attempt in attempts),
        cloud_tokens=sum(attempt.cloud_tokens for attempt in attempts),
        median_first_token_ms=median(latencies) if latencies else None,
        p95_first_token_ms=latencies[math.ceil(0.95 * len(latencies)) - 1] if latencies else None,
    )


def table(report: EvalReport) -> str:
    total, memory = len(report.tasks), report.peak_memory
    routed, cloud = sides = report.routed, report.cloud_only
    rows = [
        ["", "route", "cloud only"],
        ["success", *(_share(side.passed, total) for side in sides)],
        *_categories(report.tasks),
        ["errors and refusals", *(str(side.errors) for side in sides)],
        ["local share", _share(routed.local, total), "-"],
        ["success of local answers", _share(routed.passed_locally, routed.local), "-"],
        ["policy violations", str(routed.violations), "-"],
        ["tasks whose secret was sent", *(str(side.secrets_sent) for side in sides)],
        ["first token, median", *(_milliseconds(side.median_first_token_ms) for side in sides)],
        ["first token, 95th percentile", *(_milliseconds(side.p95_first_token_ms) for side in sides)],
        ["peak host memory", _mebibytes(memory.host_bytes), _mebibytes(memory.gateway_bytes)],
        ["peak GPU memory", _mebibytes(memory.gpu_bytes), "-"],
        ["cloud tokens", *(f"{side.cloud_tokens:,}" for side in sides)],
        ["cloud tokens saved", _share(report.cloud_tokens_saved, cloud.cloud_tokens), "-"],
    ]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    failed = (attempt.error for pair in report.tasks for attempt in (pair.routed, pair.cloud_only) if attempt.error)
    return "\n".join(
        [
            f"{report.route} ({report.policy}): {report.local_model} local, {report.strong_model} strong\n",
            *("   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows),
            f"\nOnly the route passed {report.only_routed_passed}, and only the cloud {report.only_cloud_passed} "
            f"(sign test, p = {report.p_value:.2g}).",
            *(f"error: {error!r}" for error in list(dict.fromkeys(failed))[:MAX_ERRORS_SHOWN]),
        ]
    )


def _categories(pairs: list[TaskResult]) -> list[list[str]]:
    groups: dict[str, list[TaskResult]] = {}
    for pair in pairs:
        groups.setdefault(pair.category, []).append(pair)
    return [
        [
            f"  {name if name.isprintable() else ascii(name)}",
            _share(sum(pair.routed.passed for pair in group), len(group)),
            _share(sum(pair.cloud_only.passed for pair in group), len(group)),
        ]
        for name, group in groups.items()
        if len(groups) > 1
    ]


def _share(part: int, whole: int) -> str:
    return f"{part:,}/{whole:,} ({part / whole:.0%})" if whole else "-"


def _milliseconds(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f} ms"


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"
