"""One model's folder: the files that the store made for it, and the record of what was verified."""

import errno
import hashlib
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import filelock
import msgspec

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.core.home import HOME_VARIABLE, write_atomically
from minicpm_runtime.core.profile import Profile
from minicpm_runtime.manifests import Role
from minicpm_runtime.store.progress import Progress
from minicpm_runtime.store.verification import Digests

RECORD_VERSION = 1
# Only names of this form are ever deleted, so a file that a person puts in the folder is safe.
_OURS = re.compile(r"[0-9a-f]{12}\.(gguf|partial|checkpoint)")


class RecordedFile(msgspec.Struct, frozen=True):
    path: str  # relative if the store made it, absolute if it is a person's own
    size: int
    sha256: str


class _Versioned(msgspec.Struct, frozen=True):
    version: int


class Record(_Versioned, frozen=True):
    files: Annotated[tuple[RecordedFile, ...], msgspec.Meta(min_length=1)]  # the model, then any projector
    profile: Profile
    origin: str  # stands for the content that the files came from


@dataclass(frozen=True, slots=True)
class StoredModel:
    name: str
    path: Path
    profile: Profile
    mmproj: Path | None = None

    @property
    def role(self) -> Role:
        return "vision" if self.mmproj else "text"


class ChangedError(ModelFileError):
    """A recorded file is missing or different. Whoever catches this knows how to put it right."""


def tag(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode([ascii(part) for part in parts])).hexdigest()[:12]


@dataclass(frozen=True)
class Slot:
    folder: Path
    digests: Digests

    @property
    def name(self) -> str:
        return self.folder.name

    def record(self) -> Record | None:
        path = self.folder / "record.json"
        try:
            data = path.read_bytes()
            if msgspec.json.decode(data, type=_Versioned).version > RECORD_VERSION:
                raise ModelFileError(f"{path} was written by a newer release. Upgrade minicpm-runtime.")
            return msgspec.json.decode(data, type=Record)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, UnicodeError, msgspec.DecodeError) as error:
            raise ChangedError(f"The record {path} is damaged ({error}).") from error

    def paths(self, record: Record) -> list[Path]:
        return [self.folder / file.path for file in record.files]

    def verified(self, record: Record, progress: Progress) -> StoredModel:
        paths = self.paths(record)
        for path, file in zip(paths, record.files, strict=True):
            try:
                if (size := path.stat().st_size) != file.size:
                    fault = "is cut off" if size < file.size else "has changed"
                    raise ChangedError(f"{path} {fault}: it has {size:,} bytes, not {file.size:,}.")
                if self.digests.sha256(path, progress) != file.sha256:
                    raise ChangedError(f"{path} has changed or is corrupt: its SHA-256 is not the approved one.")
            except OSError as error:
                raise ChangedError(f"Cannot read {path}: {error.strerror}.") from error
        return StoredModel(self.name, paths[0], record.profile, *paths[1:2])

    def current(self, origin: str, progress: Progress) -> StoredModel | None:
        """The stored model, if it came from `origin` and is still whole."""
        with suppress(ChangedError):
            if (record := self.record()) and record.origin == origin:
                return self.verified(record, progress)
        return None

    def describe(self, path: Path, progress: Progress) -> RecordedFile:
        ours = path.parent == self.folder and _OURS.fullmatch(path.name)
        return RecordedFile(path.name if ours else str(path), path.stat().st_size, self.digests.sha256(path, progress))

    def commit(self, files: Sequence[RecordedFile], profile: Profile, origin: str) -> StoredModel:
        """The one step that makes files loadable. What they replace is deleted only afterwards."""
        with suppress(ChangedError):
            self.record()  # refuses to overwrite a newer release's
        record = Record(RECORD_VERSION, tuple(files), profile, origin)
        write_atomically(self.folder / "record.json", msgspec.json.format(msgspec.json.encode(record)))
        paths = self.paths(record)
        self._delete(keep={*paths, *self._borrowed()})
        return StoredModel(self.name, paths[0], profile, *paths[1:2])

    def remove(self) -> None:
        for path, borrower in self._borrowed().items():
            raise ModelFileError(f"{path} is also approved as {borrower}. First run: minicpm-runtime remove {borrower}")
        (self.folder / "record.json").unlink(missing_ok=True)
        self._delete(keep=set())

    def exists(self) -> bool:
        return (self.folder / "record.json").exists() or bool(self._our_entries())

    def held_bytes(self) -> int:
        files = [path for entry in self._our_entries() for path in (entry.iterdir() if entry.is_dir() else [entry])]
        return sum(path.stat().st_size for path in files)

    def require_space(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise self._disk_full(f"{self.name} needs {needed / 1e6:,.0f} MB more, and {free / 1e6:,.0f} MB are free")

    @contextmanager
    def changing(self, progress: Progress) -> Iterator[None]:
        """Shuts out other writers. Readers need no lock, since a record appears whole or not at all."""
        lock = filelock.FileLock(self.folder.with_name(f".{self.name}.lock"))
        try:
            self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            while not lock.is_locked:
                try:
                    lock.acquire(timeout=0.2)
                except filelock.Timeout:
                    progress("wait", 0, 0)
            try:
                self.folder.mkdir(exist_ok=True)
                yield
            finally:
                with suppress(OSError):
                    self.folder.rmdir()  # only if it is empty
                lock.release()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise self._disk_full(f"{self.name} does not fit ({error.strerror})") from error
            if error.errno is None:  # raised by the progress callback
                raise
            place = error.filename or self.folder
            raise ModelFileError(f"Cannot use {place}: {error.strerror}. Check it and its permissions.") from error

    def _disk_full(self, detail: str) -> ModelFileError:
        return ModelFileError(
            f"The disk that holds {self.folder.parent} is too full: {detail}. "
            f"Free some space or set {HOME_VARIABLE}, and try again."
        )

    def _our_entries(self) -> list[Path]:
        return [path for path in self.folder.glob("*") if _OURS.fullmatch(path.name)]

    def _borrowed(self) -> dict[Path, str]:
        """Our files that are approved under other names too."""
        ours = {path.resolve(): path for path in self._our_entries()}
        borrowed: dict[Path, str] = {}
        for other in (Slot(folder, self.digests) for folder in self.folder.parent.iterdir() if folder != self.folder):
            with suppress(ModelFileError):
                paths = other.paths(record) if (record := other.record()) else []
                borrowed |= {ours[path.resolve()]: other.name for path in paths if path.resolve() in ours}
        return borrowed

    def _delete(self, keep: set[Path]) -> None:
        for entry in set(self._our_entries()) - keep:
            for path in entry.iterdir() if entry.is_dir() else [entry]:
                path.unlink()
                self.digests.forget(path)
            if entry.is_dir():
                entry.rmdir()
