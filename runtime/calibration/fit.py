"""Fits a deferral rule to trials."""

import math

import numpy as np
from msgspec.structs import astuple, replace
from numpy.typing import NDArray

from minicpm_runtime.gateway.strategies.deferral_rule import Rule, Signals
from minicpm_runtime.runtime.calibration.trials import Trial

RIDGE = 2.0  # the L2 penalty on standardised weights, which keeps a fit to few tasks from trusting any one signal
NEWTON_STEPS = 25
MIN_SPREAD = 1e-3  # a signal that varies less than this is rounding noise, which standardising must not blow up
KEEP_NOTHING = Rule(Signals(*[0.0] * len(Signals.__struct_fields__)), bias=0, threshold=1, min_rating=1)


def fit_rule(trials: list[Trial], max_loss: float) -> Rule:
    """Returns the rule that keeps the most trials while the wrong ones that it keeps are at most `max_loss` of all."""
    scored = [(trial.signals, trial.correct) for trial in trials if trial.signals]
    # Conformal risk control: counting one more task, and a wrong one, makes up for having seen only a sample.
    allowed_wrong = math.floor(max_loss * (len(trials) + 1)) - 1
    if not scored or allowed_wrong < 0:
        return KEEP_NOTHING
    weights, bias = _logistic_regression(
        np.array([astuple(signals) for signals, _ in scored]), np.array([float(correct) for _, correct in scored])
    )
    rule = replace(KEEP_NOTHING, weights=Signals(*weights), bias=bias)
    wrong = sorted((rule.confidence(signals) for signals, correct in scored if not correct), reverse=True)
    threshold = wrong[allowed_wrong] if allowed_wrong < len(wrong) else 0.0
    kept = [signals for signals, _ in scored if rule.confidence(signals) > threshold]
    # The rule has no evidence about requests that are rated harder than all that it kept.
    lowest_rating = min((signals.rating for signals in kept), default=1.0)
    return replace(rule, threshold=threshold, min_rating=math.floor(100 * lowest_rating) / 100)


def _logistic_regression(features: NDArray[np.float64], labels: NDArray[np.float64]) -> tuple[list[float], float]:
    """Returns the weights and the bias, found by Newton's method."""
    mean, spread = features.mean(axis=0), features.std(axis=0)
    spread[spread < MIN_SPREAD] = np.inf
    design = np.column_stack([(features - mean) / spread, np.ones(len(features))])
    fitted = np.zeros(design.shape[1])
    for _ in range(NEWTON_STEPS):
        predicted = (1 + np.tanh(design @ fitted / 2)) / 2
        gradient = design.T @ (predicted - labels) + RIDGE * fitted
        hessian = design.T * (predicted * (1 - predicted)) @ design + RIDGE * np.eye(len(fitted))
        fitted -= np.linalg.solve(hessian, gradient)
    weights = fitted[:-1] / spread
    return weights.tolist(), float(fitted[-1] - weights @ mean)
