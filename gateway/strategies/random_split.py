"""`random`: a weighted draw picks each request's target, for A/B tests and baselines."""

import math
from collections.abc import Sequence
from itertools import accumulate
from random import Random
from typing import ClassVar

from minicpm_runtime.gateway.settings import Count, Mistakes, TargetName
from minicpm_runtime.gateway.strategies.base import Decision, Route, Strategy, with_fallbacks


class RandomRoute(Route):
    algorithm: ClassVar[str] = "random"

    targets: list[TargetName]
    weights: list[float] | None = None
    seed: Count | None = None

    def mistakes(self) -> Mistakes:
        if not self.targets:
            yield "targets", "is empty; list at least one target"
        if len(set(self.targets)) < len(self.targets):
            yield "targets", "repeats a target; list it once and raise its weight"
        if self.weights is None:
            return
        if len(self.weights) != len(self.targets):
            yield "weights", f"has {len(self.weights)} entries for {len(self.targets)} targets; give one for each"
        if not math.isfinite(sum(self.weights)) or any(weight < 0 for weight in self.weights):
            yield "weights", "must be finite and not negative"
        elif not any(self.weights):
            yield "weights", "are all zero; make at least one positive"

    @property
    def answer_targets(self) -> Sequence[str]:
        return list(self._shares())

    def strategy(self) -> Strategy:
        shares, random = self._shares(), Random(self.seed)
        orders = [with_fallbacks([target], list(shares)) for target in shares]
        bounds = list(accumulate(shares.values()))
        return lambda inputs: Decision(random.choices(orders, cum_weights=bounds)[0], "random draw", inputs.request)

    def _shares(self) -> dict[str, float]:
        weights = self.weights or [1.0] * len(self.targets)
        return {target: weight for target, weight in zip(self.targets, weights, strict=False) if weight > 0}
