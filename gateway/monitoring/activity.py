"""The rows of /v1/activity: what became of recent requests. They are kept in memory alone, and hold no content."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from time import time

from msgspec import Struct, field

from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.events import Failed, Timings, Usage
from minicpm_runtime.core.logs import log

PENDING = "pending"
ERROR_CODE = re.compile(r"[a-z_]{1,40}")  # an upstream may put any text in its code


class Activity(Struct, kw_only=True):
    """One request's row, which is filled in while the request runs."""

    id: str  # the request's
    key_id: str  # of the caller's API key
    operation: str  # answer, decision, count, compact, embed or proxy
    route: str
    policy: str | None = None
    model: str = PENDING
    rationale: str = PENDING
    outcome: str = PENDING  # then ok, cancelled, or an error's code
    started_at: float = field(default_factory=time)  # Unix time
    ended_at: float | None = None
    duration_ms: float | None = None
    sent_to: list[str] = []  # the models outside the trust boundary that were called, judges included
    cloud_usage: Usage = field(default_factory=Usage)  # the sum of what those models reported
    redactions: dict[str, int] = {}  # the values masked in the answer's request, counted by kind
    usage: Usage | None = None  # of the answer, even one that was withheld
    timings: Timings | None = None

    def finish(self, outcome: str) -> None:
        self.outcome, self.ended_at = outcome, time()
        self.duration_ms = max(self.ended_at - self.started_at, 0) * 1000


def log_failure(failure: Failed, **facts: str) -> None:
    """Logs a failed turn. Its message is left out, since that may quote the request or the reply."""
    code = failure.code if ERROR_CODE.fullmatch(failure.code) else "upstream_error"
    log.warning("request failed", status=failure.status, code=code, **facts)


@contextmanager
def finishing(activity: Activity) -> Iterator[None]:
    """Finishes the row with the outcome of the block."""
    outcome = "cancelled"
    try:
        yield
        outcome = "ok"
    except Exception as error:
        outcome = error.code if isinstance(error, MiniCPMError) else MiniCPMError.code
        raise
    finally:
        activity.finish(outcome)
