"""Error types by HTTP status, and a reader for the many shapes that upstreams' errors take."""

import re
from typing import Any

import msgspec

from minicpm_runtime.core.errors import ContextOverflowError
from minicpm_runtime.core.events import Failed

MAX_MESSAGE_CHARS = 2000
OVERFLOW = ContextOverflowError.code
OVERFLOW_WORDING = re.compile(
    r"maximum context length|context window|context[ _]length[ _]exceeded|prompt is too long"
    r"|exceeds the available context|exceed_context_size|input is too long",
    re.IGNORECASE,
)
ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
STATUSES = {kind: status for status, kind in ERROR_TYPES.items()} | {
    OVERFLOW: 400,
    "content_policy_violation": 400,
    "invalid_prompt": 400,
    "insufficient_quota": 429,
    "rate_limit_exceeded": 429,
}


def error_type(status: int) -> str:
    return ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")


def read_error_body(status: int, body: bytes) -> Failed:
    try:
        value = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        value = body.decode(errors="replace").strip()
    return read_error(value.get("error", value) if isinstance(value, dict) else value, status)


def read_error(error: Any, status: int | None = None) -> Failed:
    """Reads an upstream's error object. Inside a stream it has no `status`, so its code implies one."""
    fields = error if isinstance(error, dict) else {"message": error}
    message = str(fields.get("message") or fields.get("detail") or "The upstream failed and gave no reason")
    code, kind, field = fields.get("code"), str(fields.get("type")), fields.get("param")
    if status is None:
        numbered = code if isinstance(code, int) and 400 <= code < 600 else None
        status = numbered or STATUSES.get(str(code)) or STATUSES.get(kind)
    if status in (400, None) and OVERFLOW_WORDING.search(f"{code} {kind} {message}"):
        status, code = 400, OVERFLOW
    return Failed(
        status or 502,
        code if isinstance(code, str) else "upstream_error",
        message[:MAX_MESSAGE_CHARS],
        field if isinstance(field, str) else None,
    )
