"""What a caller is told when one request meets a fault of ours."""

import logging
import traceback

from minicpm_runtime.core.errors import MiniCPMError

log = logging.getLogger(__name__)


def explained(error: Exception) -> MiniCPMError:
    """The log gets the kind and the place of an unexpected error, but not its text, which may quote a prompt."""
    if isinstance(error, MiniCPMError):
        return error
    kind = type(error).__name__
    log.error("A request failed unexpectedly with %s:\n%s", kind, "".join(traceback.format_tb(error.__traceback__)))
    return MiniCPMError(f"The request failed unexpectedly with {kind}; the log says where.")
