"""The command `redact`."""

from typing import BinaryIO

from click import File, argument, command, echo

from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.home import api_key


@command
@argument("file", type=File("rb"), default="-")
def redact(file: BinaryIO) -> None:
    """Print FILE, or standard input, as the running daemon's cloud would see it on a redacted route.

    Nothing is sent. The number of masks of each kind goes to standard error.
    """
    from minicpm_runtime.core.instance import running_daemon
    from minicpm_runtime.runtime.daemon_client import call_daemon

    if (daemon := running_daemon()) is None:
        raise MiniCPMError("no daemon is running; run `minicpm-runtime start` with a cloud_redacted route first")
    try:
        text = file.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise MiniCPMError(f"{file.name} is not UTF-8 text; save it as UTF-8") from None
    # There is no timeout, since a software adapter may take minutes.
    reply = call_daemon(daemon, "POST", "/v1/redact", api_key(), {"text": text}, timeout=None)
    echo(reply["text"].encode(), nl=False)
    counts = ", ".join(f"{count} {kind}" for kind, count in sorted(reply["redactions"].items()))
    line_end = "" if text.endswith("\n") else "\n"
    echo(f"{line_end}Masked: {counts or 'nothing'}.", err=True)
