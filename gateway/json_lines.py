"""An owner-only file of JSON lines, for the logs that programs read."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.errors import ConfigError


class JsonLines:
    """Appends to whatever file has this path now, so another program may delete or rotate it at any time."""

    def __init__(self, path: Path, title: str) -> None:
        self.path = path
        try:
            self._open().close()
        except OSError as error:
            raise ConfigError(f"{path}: cannot write the {title}: {error.strerror}") from None

    def append(self, record: JsonObject) -> None:
        """Writes the record as one line, with the time as `ts`. Raises OSError."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        line = json.dumps({"ts": now, **record}).encode() + b"\n"
        with self._open() as file:
            if file.seekable() and file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # a crash or a full disk cut the last line short
                    line = b"\n" + line
            file.write(line)

    def _open(self) -> BinaryIO:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return open(self.path, "a+b", opener=lambda path, flags: os.open(path, flags, 0o600))
