"""An owner-only file of JSON lines, for the logs that programs read."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.errors import ConfigError

FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)  # Windows would rewrite line ends


class JsonLines:
    def __init__(self, path: Path, title: str) -> None:
        self.path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = os.open(path, FLAGS, 0o600)
            self.size = os.fstat(self._file).st_size
            if self.size:
                os.lseek(self._file, -1, os.SEEK_END)
            self._inside_line = bool(self.size) and os.read(self._file, 1) != b"\n"  # a crash cut it short
        except OSError as error:
            raise ConfigError(f"{path}: cannot write the {title}: {error.strerror}") from None

    def append(self, record: JsonObject) -> None:
        """Adds the time as `ts`. Raises OSError."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        line = b"\n" * self._inside_line + json.dumps({"ts": now, **record}).encode() + b"\n"
        self._inside_line = True
        self.size += len(line)
        while line:
            line = line[os.write(self._file, line) :]
        self._inside_line = False

    def close(self) -> None:
        if self._file >= 0:
            os.close(self._file)
            self._file = -1
