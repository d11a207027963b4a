"""Measures a rule on held-out trials, beside chance and the oracle."""

import math

from msgspec import Struct

from minicpm_runtime.gateway.strategies.deferral_rule import Rule
from minicpm_runtime.runtime.calibration.trials import Trial

Z_95 = 1.96
SIGNIFICANCE = 0.05


class HeldOutTask(Struct):
    id: str
    category: str
    correct: bool
    confidence: float | None  # None if the cloud would take over whatever the threshold
    kept: bool


class CalibrationReport(Struct):
    """Shares run from 0 to 1, and intervals are of 95%. Chance and the oracle are given the rule's own loss."""

    model: str
    rule_file: str
    max_loss_points: float
    fitting_tasks: int
    accuracy: float
    local_share: float
    local_share_interval: tuple[float, float]
    loss_points: float
    loss_points_interval: tuple[float, float]
    random_share: float
    oracle_share: float
    p_value: float  # that as many tasks, picked at random, would hold as few wrong answers
    beats_chance: bool
    held_out: list[HeldOutTask]


def measure_rule(
    rule: Rule, trials: list[Trial], *, model: str, rule_file: str, max_loss_points: float, fitting_tasks: int
) -> CalibrationReport:
    tasks = [_judge(rule, trial) for trial in trials]
    total, wrong = len(tasks), sum(not task.correct for task in tasks)
    kept, lost = sum(task.kept for task in tasks), sum(task.kept and not task.correct for task in tasks)
    low, high = _wilson_interval(lost, total)
    p_value = _fisher_test(total, wrong, kept, lost)
    return CalibrationReport(
        model=model,
        rule_file=rule_file,
        max_loss_points=max_loss_points,
        fitting_tasks=fitting_tasks,
        accuracy=1 - wrong / total,
        local_share=kept / total,
        local_share_interval=_wilson_interval(kept, total),
        loss_points=100 * lost / total,
        loss_points_interval=(100 * low, 100 * high),
        random_share=lost / wrong if wrong else 1.0,
        oracle_share=(total - wrong + lost) / total,
        p_value=p_value,
        beats_chance=p_value < SIGNIFICANCE,
        held_out=tasks,
    )


def table(report: CalibrationReport) -> str:
    share = "{:.1%} ({:.1%} to {:.1%})".format(report.local_share, *report.local_share_interval)
    loss = "{:.1f} ({:.1f} to {:.1f})".format(report.loss_points, *report.loss_points_interval)
    rows = [
        ("", "local share", "points of loss"),
        ("this rule", share, loss),
        ("chance", f"{report.random_share:.1%}", f"{report.loss_points:.1f}"),
        ("oracle", f"{report.oracle_share:.1%}", f"{report.loss_points:.1f}"),
    ]
    return "\n".join(
        [
            f"The rule for {report.model} was fitted to {report.fitting_tasks} tasks, "
            f"for a loss of {report.max_loss_points:g} points.",
            f"Of {len(report.held_out)} held-out tasks, the model alone gets {report.accuracy:.1%} right. "
            "On those, with 95% intervals:\n",
            *(f"{name:11}{kept:27}{lost}" for name, kept, lost in rows),
            f"\n{_verdict(report)}",
            f"It is stored in {report.rule_file}",
            "Routes use it from their next request. To go back to the classifier alone, delete that file.",
        ]
    )


def _verdict(report: CalibrationReport) -> str:
    if report.beats_chance:
        return f"The rule beats chance (p = {report.p_value:.1g})."
    verdict = f"The rule does not beat chance (p = {report.p_value:.1g})"
    if report.local_share == 0:
        return f"{verdict}: it keeps nothing local. Try more tasks, a larger --max-loss or a larger model."
    if 100 * (1 - report.accuracy) <= report.max_loss_points:
        return f"{verdict}: the model gets too few of these tasks wrong to learn from. Try harder ones, with --tasks."
    return f"{verdict}: it limits the loss, but may pick no better than a coin. Try more tasks or a larger model."


def _judge(rule: Rule, trial: Trial) -> HeldOutTask:
    signals = trial.signals
    confidence = rule.confidence(signals) if signals and signals.rating >= rule.min_rating else None
    kept = confidence is not None and confidence > rule.threshold
    return HeldOutTask(trial.id, trial.category, trial.correct, confidence, kept)


def _wilson_interval(count: int, total: int) -> tuple[float, float]:
    centre = count + Z_95**2 / 2
    margin = Z_95 * math.sqrt(count * (total - count) / total + Z_95**2 / 4)
    return max(0.0, (centre - margin) / (total + Z_95**2)), min(1.0, (centre + margin) / (total + Z_95**2))


def _fisher_test(total: int, wrong: int, kept: int, lost: int) -> float:
    """Returns the probability that `kept` tasks drawn from `total` include at most `lost` of the `wrong` ones."""
    draws = sum(math.comb(wrong, count) * math.comb(total - wrong, kept - count) for count in range(lost + 1))
    return draws / math.comb(total, kept)
