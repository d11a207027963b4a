"""Failures that a user can act on. Each message says what happened and what to do."""

import logging
import traceback

TIMED_OUT = "upstream_timeout"  # the code of a call that passed its deadline


def is_transient(status: int) -> bool:
    """Says whether the same HTTP request may succeed later."""
    return status in (408, 429) or status >= 500


class MiniCPMError(Exception):
    """The base of our errors. It is shown as one line with no traceback, or sent with its `status` and `code`."""

    code = "internal_error"
    status = 500


class RequestFailedError(MiniCPMError):
    """A failure known only by its status and code, such as one that an upstream or a worker reported."""

    def __init__(self, status: int, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.field = field


class InvalidRequestError(MiniCPMError):
    code = "invalid_request"
    status = 400

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextOverflowError(MiniCPMError):
    code = "context_length_exceeded"
    status = 400

    def __init__(self, required: int, capacity: int) -> None:
        super().__init__(f"prompt is too long: {required} tokens > {capacity} maximum")
        self.required = required
        self.capacity = capacity


class InvalidOutputError(MiniCPMError):
    """The model's reply breaks the request's rules, such as a tool's schema."""

    code = "invalid_output"
    status = 502


class OverloadedError(MiniCPMError):
    code = "overloaded"
    status = 429


class UnavailableError(MiniCPMError):
    code = "unavailable"
    status = 503


class ConfigError(MiniCPMError):
    code = "invalid_config"


class ModelFileError(MiniCPMError):
    """A model file is missing, corrupt, unapproved or unsupported."""

    code = "model_file"


class DeviceError(MiniCPMError):
    """There is no usable GPU adapter, or it has too little memory, or it gave a wrong result."""

    code = "device_error"
    status = 503


class DeviceLostError(DeviceError):
    code = "device_lost"


def as_user_error(error: Exception) -> MiniCPMError:
    """Returns an error that is safe to show. An unexpected one is logged without its text, which may quote a prompt."""
    if isinstance(error, MiniCPMError):
        return error
    kind, place = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger(__name__).error("A request failed unexpectedly with %s:\n%s", kind, place)
    return MiniCPMError(f"The request failed unexpectedly with {kind}; the log says where.")
