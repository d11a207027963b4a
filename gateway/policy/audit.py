"""The audit log: each decision and each cloud call of the routes that have a policy, never any content."""

import logging
from contextlib import suppress
from pathlib import Path

from minicpm_runtime.core.errors import UnavailableError
from minicpm_runtime.gateway.json_lines import JsonLines

VERSION = 1
MAX_BYTES = 64 << 20  # past this, the file is renamed to NAME.1, replacing any earlier one


class AuditLog:
    def __init__(self, path: Path) -> None:
        self._lines = JsonLines(path, "audit log")

    def write(self, event: str, **fields: object) -> bool:
        """Appends an event, and says whether that worked."""
        try:
            self._rotate_if_full()
            self._lines.append({"v": VERSION, "event": event, **fields})
        except OSError as error:
            logging.getLogger(__name__).warning("cannot write the audit log: %s", error)
            return False
        return True

    def write_or_refuse(self, event: str, **fields: object) -> None:
        """Appends an event that must not happen unrecorded, and raises if it cannot."""
        if not self.write(event, **fields):
            raise UnavailableError(f"Nothing was sent to the cloud, because {self._lines.path} cannot be written.")

    def _rotate_if_full(self) -> None:
        path = self._lines.path
        with suppress(FileNotFoundError):
            if path.stat().st_size > MAX_BYTES:
                path.replace(path.with_name(f"{path.name}.1"))
