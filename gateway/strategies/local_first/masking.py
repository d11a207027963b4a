"""The steps that redact a request without sending it. Under a policy that does not redact, they do nothing."""

from typing import TYPE_CHECKING

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.gateway.strategies.base import Call, Steps
from minicpm_runtime.gateway.strategies.history import without_media

if TYPE_CHECKING:
    from minicpm_runtime.gateway.redaction.redactor import Redacted


def masked(request: Request) -> Steps["Redacted | None"]:
    reply = yield Call((), request, masks=True)
    if reply.failure:
        raise reply.failure.to_error()
    return reply.redacted


def learn_secrets(request: Request) -> Steps[None]:
    """Of a turn that stays local: a later one may take a value to the cloud without the words that gave it away."""
    yield Call((), without_media(request), masks=True)
