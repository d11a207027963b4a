"""Error types by HTTP status, and a reader for the many shapes that upstreams' errors take."""

import re
from typing import Any

import msgspec

from minicpm_runtime.core.errors import ContextOverflowError
from minicpm_runtime.core.events import Failed

MAX_MESSAGE_CHARS = 2000
MAX_ERROR_DEPTH = 4
OVERFLOW = ContextOverflowError.code
OVERFLOW_WORDING = re.compile(
    r"maximum context length|context window|context[ _]length[ _]exceeded|prompt is too long"
    r"|exceeds the available context|exceed_context_size|input is too long|context size has been exceeded"
    r"|than the (model's )?context length|than the max context size|exceeds the maximum allowed (input )?length"
    r"|input token count.{0,20} exceeds|maximum prompt length|reduce the length of the messages"
    r"|exceeded model token limit|prompt too long",
    re.IGNORECASE,
)
OVERFLOW_STATUSES = (400, 413, 422, 500, None)  # llama.cpp says 500 when the window fills as it writes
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
    if isinstance(value, list) and value:  # Gemini wraps its error in a list
        value = value[0]
    return read_error((value.get("error") or value) if isinstance(value, dict) else value, status)


def read_error(error: Any, status: int | None = None) -> Failed:
    """Reads an upstream's error object. Inside a stream it has no `status`, so its code implies one."""
    fields = error if isinstance(error, dict) else {"message": error}
    message = _message(fields) or "The upstream failed and gave no reason"
    code, kind, field = fields.get("code"), str(fields.get("type")), fields.get("param")
    if status is None:
        numbered = code if isinstance(code, int) and 400 <= code < 600 else None
        status = numbered or STATUSES.get(str(code)) or STATUSES.get(kind)
    if status in OVERFLOW_STATUSES and OVERFLOW_WORDING.search(f"{code} {kind} {message}"):
        status, code = 400, OVERFLOW
    return Failed(
        status or 502,
        code if isinstance(code, str) else "upstream_error",
        message[:MAX_MESSAGE_CHARS],
        field if isinstance(field, str) else None,
    )


def _message(error: Any, depth: int = 0) -> str:
    """Returns an error's words. Mistral lists them by field, and OpenRouter puts more in `metadata`."""
    if not error or depth > MAX_ERROR_DEPTH:
        return ""
    if isinstance(error, list):
        return "; ".join(_message(each, depth + 1) for each in error)
    if not isinstance(error, dict):
        return str(error)
    if isinstance(place := error.get("loc"), list):
        return f"{'.'.join(str(step) for step in place if step != 'body')}: {error.get('msg')}"
    inner = error["metadata"].get("raw") if isinstance(error.get("metadata"), dict) else None
    words = (error.get("message") or error.get("detail") or error.get("error"), inner)
    return ": ".join(filter(None, (_message(each, depth + 1) for each in words)))
