"""What became of a recent request. Kept in memory alone, and free of its content."""

from msgspec import Struct

from minicpm_runtime.events import Timings, Usage

KEPT = 200


class Activity(Struct, gc=False):
    ended_at: float  # Unix time
    duration_ms: float
    route: str
    policy: str | None
    model: str
    rationale: str
    sent_to: list[str]  # the models outside the trust boundary that were called for it, judges included
    outcome: str  # ok, cancelled, or an error's code
    usage: Usage | None
    timings: Timings | None
