"""The data policies, and the permission without which nothing is sent outside the trust boundary."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Literal, TypeVar, get_args

from msgspec import Struct

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.errors import InvalidRequestError, MiniCPMError

Policy = Literal["cloud_allowed", "cloud_redacted", "local_only"]  # loosest first
LOOSEST: Policy = "cloud_allowed"  # also that of every route which declares none

SCANNED_IN_PLACE = 64 << 10  # bytes, which take a few milliseconds
T = TypeVar("T")

Inspection = Callable[[bytes, Mapping[str, str]], None]  # of a body and the caller's headers; raises to refuse


class PolicyError(MiniCPMError):
    """Not a 403, which clients take for a bad key."""

    code = "policy_denied"
    status = 422


def strictest(*policies: Policy) -> Policy:
    return max(policies, key=get_args(Policy).index, default=LOOSEST)


def check_continuation(history: Policy, policy: Policy, route: str) -> None:
    if strictest(history, policy) != policy:
        raise InvalidRequestError(
            f"This history was made under the policy {history}, and model {route!r} has a looser one. "
            "Continue it on a route that is at least as strict.",
            "model",
        )


async def scanning(size: int, scan: Callable[[], T]) -> T:
    """A long scan runs beside the event loop, so that other callers' streams go on."""
    return await asyncio.to_thread(scan) if size > SCANNED_IN_PLACE else scan()


class Verdict(Struct, frozen=True):
    """Leave to send one request, that very object, to one client."""

    policy: Policy
    client: object
    request: Request | None = None  # None for bytes that are no conversation
    inspect: Inspection | None = None

    def __post_init__(self) -> None:
        if self.policy == "local_only":
            raise PolicyError("The policy local_only lets nothing leave this machine.")
        if self.policy == "cloud_redacted" and self.inspect is None:
            raise PolicyError("The policy cloud_redacted lets nothing leave unredacted.")

    @property
    def redacted(self) -> bool:
        return self.inspect is not None
