"""The library's own errors, and the conversion of a Failed event to an exception."""

import re

from minicpm_runtime.core import errors
from minicpm_runtime.core.events import Failed

_BY_CODE = {
    error.code: error
    for error in (
        errors.InvalidOutputError,
        errors.OverloadedError,
        errors.UnavailableError,
        errors.ModelFileError,
        errors.DeviceError,
        errors.DeviceLostError,
    )
}


class BusyError(errors.MiniCPMError):
    """A second turn was started on one session, or a second run on one agent."""

    code = "busy"
    status = 409


class LoadCancelledError(errors.MiniCPMError):
    code = "load_cancelled"


class UnknownRouteError(errors.InvalidRequestError):
    """The daemon has no route of that name."""


def rebuild_error(failed: Failed) -> errors.MiniCPMError:
    sizes = re.search(r"(\d+) tokens > (\d+)", failed.message)
    if failed.code == errors.ContextOverflowError.code and sizes:
        return errors.ContextOverflowError(int(sizes[1]), int(sizes[2]))
    if failed.code in _BY_CODE:
        return _BY_CODE[failed.code](failed.message)
    if failed.status in (400, 404):
        return errors.InvalidRequestError(failed.message, failed.field)
    return (errors.UnavailableError if failed.status in (502, 503) else errors.MiniCPMError)(failed.message)
