"""systemd's notify protocol. Outside a unit, it does nothing."""

import asyncio
import os
import re
import socket
from contextlib import suppress


def notify(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(state.encode(), socket.MSG_DONTWAIT, re.sub("^@", "\0", address))


def announce_ready() -> None:
    """Tells systemd that we are ready, and starts feeding its watchdog from the event loop."""
    notify("READY=1")
    if microseconds := os.environ.get("WATCHDOG_USEC"):
        _feed_watchdog(int(microseconds) / 1e6 / 2)  # twice in each timeout, as systemd advises


def _feed_watchdog(seconds: float) -> None:
    notify("WATCHDOG=1")
    asyncio.get_running_loop().call_later(seconds, _feed_watchdog, seconds)
