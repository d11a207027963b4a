"""Reads a route as the class that its `type` and `mode` name, in Switchyard 0.3.0's spelling or 0.2.0's."""

from collections.abc import Collection, Mapping
from typing import Any

from minicpm_runtime.gateway.config.reader import INVALID, TableReader, keys_of
from minicpm_runtime.gateway.strategies.advisor import AdvisorRoute
from minicpm_runtime.gateway.strategies.base import Route, Subagents
from minicpm_runtime.gateway.strategies.capability import CapabilityRoute
from minicpm_runtime.gateway.strategies.composite import CompositeRoute
from minicpm_runtime.gateway.strategies.custom import CustomRoute, SubagentClassifier
from minicpm_runtime.gateway.strategies.escalation import EscalationRoute
from minicpm_runtime.gateway.strategies.local_first.route import LocalFirstRoute
from minicpm_runtime.gateway.strategies.noop import NoopRoute
from minicpm_runtime.gateway.strategies.passthrough import PassthroughRoute
from minicpm_runtime.gateway.strategies.plan_execute import PlanExecuteRoute
from minicpm_runtime.gateway.strategies.random_split import RandomRoute
from minicpm_runtime.gateway.strategies.redacted_passthrough import RedactedPassthroughRoute
from minicpm_runtime.gateway.strategies.stage import AutoRoute, StageClassifier, StageRoute

_TYPES: dict[str, type[Route]] = {
    "noop": NoopRoute,
    "passthrough": PassthroughRoute,
    "random": RandomRoute,
    "stage_router": StageRoute,
    "auto": AutoRoute,
    "composite": CompositeRoute,
    "plan_execute": PlanExecuteRoute,
    "advisor": AdvisorRoute,
    "capability_router": LocalFirstRoute,
}
_CLASSIFIER = "llm_classifier"
_MODES: dict[str, type[Route]] = {"capability": CapabilityRoute, "escalation": EscalationRoute, "custom": CustomRoute}
_IGNORED_BESIDE_ESCALATION = ("base_threshold", "threshold_step", "message_hash_fallback", "recent_turn_window")

Raw = dict[str, Any]


class RouteReader(TableReader):
    """A reader that also knows the route types."""

    def __init__(self, known_names: Mapping[Any, Collection[str]]) -> None:
        super().__init__(known_names)
        self.readers[Route] = self._route
        self.readers[Subagents] = self._subagents
        self.readers[StageClassifier] = lambda raw, key: self.table(
            self._upgrade_trigger(raw, key), StageClassifier, key
        )

    def _route(self, raw: Raw, key: str) -> Any:
        if raw.get("type") == "prefill_router":
            return self.note(f"{key}.type", "prefill_router is not supported; use llm_classifier or stage_router")
        kind, raw = self._pop_choice(raw, "type", [*_TYPES, _CLASSIFIER], key)
        if kind == _CLASSIFIER:
            return self._classifier(self._upgrade_trigger(raw, key), key)
        if kind == "passthrough" and "policy" in raw:
            return self.table(raw, RedactedPassthroughRoute, key)
        return INVALID if kind is INVALID else self.table(raw, _TYPES[kind], key)

    def _classifier(self, raw: Raw, key: str) -> Any:
        if "mode" not in raw and "escalation" in raw:
            raw = _without(raw, *_IGNORED_BESIDE_ESCALATION) | {"mode": "escalation"}
        mode, raw = self._pop_choice({"mode": "capability"} | raw, "mode", _MODES, key)
        if mode is INVALID:
            return INVALID
        advice = {
            name: f'belongs to mode = "{other}", and this route is in {mode} mode; remove it or change the mode'
            for other, kind in reversed(_MODES.items())
            for name in keys_of(kind)
        }
        return self.table(_upgrade_targets(raw) if mode == "custom" else raw, _MODES[mode], key, advice)

    def _subagents(self, raw: Raw, key: str) -> Any:
        kind, raw = self._pop_choice(raw, "type", ["passthrough", _CLASSIFIER], key)
        for name in (*keys_of(Route), "subagents"):
            if name in raw:
                self.note(f"{key}.{name}", "belongs to the route itself; move it there or remove it")
        raw = _without(raw, *keys_of(Route), "subagents") | {"id": "subagents"}
        if kind != _CLASSIFIER:
            return INVALID if kind is INVALID else self.table(raw, PassthroughRoute, key)
        mode, raw = self._pop_choice(self._upgrade_trigger(raw, key), "mode", ["custom"], key)
        return INVALID if mode is INVALID else self.table(_upgrade_targets(raw), SubagentClassifier, key)

    def _pop_choice(self, raw: Raw, name: str, options: Collection[str], key: str) -> tuple[Any, Raw]:
        if name not in raw:
            return self.note(f"{key}.{name}", f"is required; add it, as one of: {', '.join(options)}"), raw
        return self.choice(raw[name], options, f"{key}.{name}"), _without(raw, name)

    def _upgrade_trigger(self, raw: Raw, key: str) -> Raw:
        """Rewrites Switchyard 0.2.0's `session_affinity` as 0.3.0's `classify_trigger`."""
        if "session_affinity" not in raw:
            return raw
        if "classify_trigger" in raw:
            self.note(f"{key}.session_affinity", "is the older form of classify_trigger; remove it")
        elif self.value(raw["session_affinity"], bool, f"{key}.session_affinity") is True and "escalation" not in raw:
            raw = raw | {"classify_trigger": "new_session"}
        return _without(raw, "session_affinity")


def _upgrade_targets(raw: Raw) -> Raw:
    """Rewrites the `targets` of Switchyard 0.2.0's custom mode as 0.3.0's `models` groups."""
    targets = raw.get("targets")
    if "models" in raw or "classifier_target" not in raw or not isinstance(targets, list):
        return raw
    models = {str(name): [name] for name in targets} | {"any": targets, "judge": [raw["classifier_target"]]}
    return _without(raw, "targets", "classifier_target") | {"models": models}


def _without(raw: Raw, *names: str) -> Raw:
    return {name: value for name, value in raw.items() if name not in names}
