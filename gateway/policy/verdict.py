"""The data policies, and the permission without which nothing is sent outside the trust boundary."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Literal, TypeVar, get_args

from msgspec import Struct

from minicpm_runtime.core.errors import InvalidRequestError, MiniCPMError
from minicpm_runtime.gateway.settings import ClientSettings

Policy = Literal["cloud_allowed", "cloud_redacted", "local_only"]  # loosest first
LOOSEST: Policy = "cloud_allowed"  # also the policy of a route that declares none

MAX_INLINE_SCAN_BYTES = 64 << 10  # a scan of this size takes a few milliseconds
T = TypeVar("T")

Inspection = Callable[[bytes, Mapping[str, str]], None]  # reads a body and forwarded headers, and raises to refuse


class PolicyError(MiniCPMError):
    """The data policy forbids a call. The status is not 403, which clients take for a bad key."""

    code = "policy_denied"
    status = 422


def strictest(*policies: Policy) -> Policy:
    return max(policies, key=get_args(Policy).index, default=LOOSEST)


def check_continuation(history: Policy, policy: Policy, route: str) -> None:
    """Raises if stored history would continue under a looser policy than it was made under."""
    if strictest(history, policy) != policy:
        raise InvalidRequestError(
            f"This history was made under the policy {history}, and model {route!r} has a looser one. "
            "Continue it on a route that is at least as strict.",
            "model",
        )


async def run_scan(size: int, scan: Callable[[], T]) -> T:
    """Runs a scan of `size` bytes, in a thread if it is long, so that other callers' streams go on."""
    return await asyncio.to_thread(scan) if size > MAX_INLINE_SCAN_BYTES else scan()


class Verdict(Struct, frozen=True):
    """Authorises sending through one client. Making one under `local_only` raises."""

    policy: Policy
    client: ClientSettings
    inspect: Inspection | None = None  # under `cloud_redacted`, the final bytes must pass this

    def __post_init__(self) -> None:
        if self.policy == "local_only":
            raise PolicyError("The policy local_only lets nothing leave this machine.")
        if self.policy == "cloud_redacted" and self.inspect is None:
            raise PolicyError("The policy cloud_redacted lets nothing leave unredacted.")

    @property
    def redacted(self) -> bool:
        return self.inspect is not None
