"""Failures that a user can act on. Each message says what happened and what to do."""

TIMED_OUT = "upstream_timeout"  # the code of a call that passed its deadline


def is_transient(status: int) -> bool:
    """Whether the same HTTP request may succeed later."""
    return status in (408, 429) or status >= 500


class MiniCPMError(Exception):
    """Shown as one line, with no traceback."""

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
    """The model broke a rule that it could not be held to."""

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
    """No usable adapter, too little memory on it, or a wrong result from it."""

    code = "device_error"
    status = 503


class DeviceLostError(DeviceError):
    code = "device_lost"
