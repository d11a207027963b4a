"""One JSON line for each answer or judge call: who, which model and how many tokens, never any content."""

import json
import logging
from collections import Counter, defaultdict
from pathlib import Path

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.events import Usage
from minicpm_runtime.gateway.json_lines import JsonLines
from minicpm_runtime.gateway.monitoring.metrics import TOKEN_KINDS
from minicpm_runtime.gateway.session import Session

_TOKEN_FIELDS = [f"{kind}_tokens" for kind in TOKEN_KINDS]


class RoutingLog:
    def __init__(self, path: Path) -> None:
        self._lines = JsonLines(path, "routing log")

    def write(self, route_id: str, algorithm: str, session: Session, model: str, tier: str, usage: Usage) -> None:
        record = {
            "route_id": route_id,
            "algorithm": algorithm,
            "origin": session.header("x-switchyard-origin"),
            "task": session.header("x-switchyard-intake-task") or session.task,
            "trial_id": session.header("x-switchyard-trial-id"),
            "session_id": session.id or session.header("proxy_x_session_id"),
            "model": model,
            "tier": tier,
            **{field: getattr(usage, field) for field in _TOKEN_FIELDS},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        try:
            self._lines.append(record)
        except OSError as error:  # a full disk must not cost the caller an answer
            logging.getLogger(__name__).warning("cannot write the routing log: %s", error.strerror)

    def session_stats(self, session_id: str) -> JsonObject | None:
        """Sums one session's lines. It reads the whole file, so run it off the event loop."""
        models: defaultdict[str, Counter[str]] = defaultdict(Counter)
        quoted = json.dumps(session_id).encode()
        try:
            with self._lines.path.open("rb") as lines:
                for record in (_parsed(line) for line in lines if quoted in line):
                    if record.get("session_id") == session_id:
                        models[record["model"]].update({field: record[field] for field in _TOKEN_FIELDS}, calls=1)
        except FileNotFoundError:
            return None
        totals = {f"total_{name}": sum(used[name] for used in models.values()) for name in ("calls", *_TOKEN_FIELDS)}
        by_model = {model: dict(used) for model, used in models.items()}
        return {"session_id": session_id, **totals, "models": by_model} if models else None


def _parsed(line: bytes) -> JsonObject:
    try:
        return dict(json.loads(line))
    except ValueError:
        return {}
