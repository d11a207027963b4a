"""The audit log: each decision and each cloud call of the routes that have a policy, never any content."""

import logging
from pathlib import Path

from minicpm_runtime.core.errors import ConfigError, UnavailableError
from minicpm_runtime.gateway.json_lines import JsonLines

VERSION = 1
MAX_BYTES = 64 << 20  # then the file becomes NAME.1, in place of the one before


class AuditLog:
    def __init__(self, path: Path) -> None:
        self._lines = JsonLines(path, "audit log")

    def require(self, event: str, **fields: object) -> None:
        """For what must not happen unrecorded."""
        if not self.note(event, **fields):
            raise UnavailableError(f"Nothing was sent to the cloud, because {self._lines.path} cannot be written.")

    def note(self, event: str, **fields: object) -> bool:
        try:
            if self._lines.size > MAX_BYTES:
                self._rotate()
            self._lines.append({"v": VERSION, "event": event, **fields})
        except (OSError, ConfigError) as error:
            logging.getLogger(__name__).warning("cannot write the audit log: %s", error)
            return False
        return True

    def close(self) -> None:
        self._lines.close()

    def _rotate(self) -> None:
        path = self._lines.path
        self._lines.close()
        if path.exists():
            path.replace(path.with_name(f"{path.name}.1"))
        self._lines = JsonLines(path, "audit log")
