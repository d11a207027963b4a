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
from minicpm_runtime.core.wire import Role
from minicpm_runtime.store.digests import DigestCache
from minicpm_runtime.store.progress import Progress

RECORD_VERSION = 1
_LOCK_POLL_SECONDS = 0.2  # between progress reports, which let a waiting command be cancelled
# Only names of this form are ever deleted, so a file that a person puts in the folder is safe.
_STORE_FILE_NAME = re.compile(r"[0-9a-f]{12}\.(gguf|partial|checkpoint)")


class RecordedFile(msgspec.Struct, frozen=True):
    path: str  # relative if the store made it, absolute if it is a person's own
    size: int
    sha256: str


class _Versioned(msgspec.Struct, frozen=True):
    version: int


class Record(_Versioned, frozen=True, omit_defaults=True):
    """The content of record.json, whose presence makes a model loadable."""

    files: Annotated[tuple[RecordedFile, ...], msgspec.Meta(min_length=1)]  # the model, then any projector
    profile: Profile
    origin: str  # a hash that identifies the downloaded or converted source
    encoder: Role | None = None  # the role of an encoder

    @property
    def role(self) -> Role:
        return self.encoder or ("vision" if len(self.files) > 1 else "text")


@dataclass(frozen=True, slots=True)
class StoredModel:
    """A model whose files have been verified."""

    name: str
    path: Path
    profile: Profile
    mmproj: Path | None = None
    role: Role = "text"


class FileChangedError(ModelFileError):
    """A recorded file is missing or different. The caller adds the remedy to the message."""


def short_hash(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode([ascii(part) for part in parts])).hexdigest()[:12]


@dataclass(frozen=True)
class ModelDir:
    """The folder that holds one model's record and its downloaded or converted files."""

    path: Path
    digests: DigestCache

    @property
    def name(self) -> str:
        return self.path.name

    def record(self) -> Record | None:
        path = self.path / "record.json"
        try:
            data = path.read_bytes()
            if msgspec.json.decode(data, type=_Versioned).version > RECORD_VERSION:
                raise ModelFileError(f"{path} was written by a newer release. Upgrade minicpm-runtime.")
            return msgspec.json.decode(data, type=Record)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, UnicodeError, msgspec.DecodeError) as error:
            raise FileChangedError(f"The record {path} is damaged ({error}).") from error

    def paths(self, record: Record) -> list[Path]:
        return [self.path / file.path for file in record.files]

    def verified(self, record: Record, progress: Progress) -> StoredModel:
        """Checks each recorded file's size and digest, and returns the model."""
        paths = self.paths(record)
        for path, file in zip(paths, record.files, strict=True):
            try:
                if (size := path.stat().st_size) != file.size:
                    fault = "is cut off" if size < file.size else "has changed"
                    raise FileChangedError(f"{path} {fault}: it has {size:,} bytes, not {file.size:,}.")
                if self.digests.sha256(path, progress) != file.sha256:
                    raise FileChangedError(f"{path} has changed or is corrupt: its SHA-256 is not the approved one.")
            except OSError as error:
                raise FileChangedError(f"Cannot read {path}: {error.strerror}.") from error
        return self._stored(record)

    def _stored(self, record: Record) -> StoredModel:
        path, *projector = self.paths(record)
        return StoredModel(self.name, path, record.profile, next(iter(projector), None), record.role)

    def current(self, origin: str, progress: Progress) -> StoredModel | None:
        """Returns the stored model if it came from `origin` and is still intact."""
        with suppress(FileChangedError):
            if (record := self.record()) and record.origin == origin:
                return self.verified(record, progress)
        return None

    def file_record(self, path: Path, progress: Progress) -> RecordedFile:
        ours = path.parent == self.path and _STORE_FILE_NAME.fullmatch(path.name)
        return RecordedFile(path.name if ours else str(path), path.stat().st_size, self.digests.sha256(path, progress))

    def commit(
        self, files: Sequence[RecordedFile], profile: Profile, origin: str, encoder: Role | None = None
    ) -> StoredModel:
        """Writes the record atomically, and only then deletes the files that it replaces."""
        with suppress(FileChangedError):
            self.record()  # refuses to overwrite a newer release's
        record = Record(RECORD_VERSION, tuple(files), profile, origin, encoder)
        write_atomically(self.path / "record.json", msgspec.json.format(msgspec.json.encode(record)))
        self._delete(keep={*self.paths(record), *self._shared_files()})
        return self._stored(record)

    def remove(self) -> None:
        for path, other in self._shared_files().items():
            raise ModelFileError(f"{path} is also approved as {other}. First run: minicpm-runtime remove {other}")
        (self.path / "record.json").unlink(missing_ok=True)
        self._delete(keep=set())

    def exists(self) -> bool:
        return (self.path / "record.json").exists() or bool(self._store_files())

    def disk_bytes(self) -> int:
        return sum(path.stat().st_size for entry in self._store_files() for path in _files_in(entry))

    def require_space(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self.path).free):
            raise self._disk_full(f"{self.name} needs {needed / 1e6:,.0f} MB more, and {free / 1e6:,.0f} MB are free")

    @contextmanager
    def locked(self, progress: Progress) -> Iterator[None]:
        """Holds the folder's write lock. Readers need none, since the record is replaced atomically."""
        lock = filelock.FileLock(self.path.with_name(f".{self.name}.lock"))
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            while not lock.is_locked:
                try:
                    lock.acquire(timeout=_LOCK_POLL_SECONDS)
                except filelock.Timeout:
                    progress("wait", 0, 0)
            try:
                self.path.mkdir(exist_ok=True)
                yield
            finally:
                with suppress(OSError):
                    self.path.rmdir()  # only if it is empty
                lock.release()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise self._disk_full(f"{self.name} does not fit ({error.strerror})") from error
            if error.errno is None:  # raised by the progress callback
                raise
            place = error.filename or self.path
            raise ModelFileError(f"Cannot use {place}: {error.strerror}. Check it and its permissions.") from error

    def _disk_full(self, detail: str) -> ModelFileError:
        return ModelFileError(
            f"The disk that holds {self.path.parent} is too full: {detail}. "
            f"Free some space or set {HOME_VARIABLE}, and try again."
        )

    def _store_files(self) -> list[Path]:
        return [path for path in self.path.glob("*") if _STORE_FILE_NAME.fullmatch(path.name)]

    def _shared_files(self) -> dict[Path, str]:
        """Maps each of this folder's files that is also approved under another name to that name."""
        ours = {path.resolve(): path for path in self._store_files()}
        shared: dict[Path, str] = {}
        for other in (ModelDir(folder, self.digests) for folder in self.path.parent.iterdir() if folder != self.path):
            with suppress(ModelFileError):
                paths = other.paths(record) if (record := other.record()) else []
                shared |= {ours[path.resolve()]: other.name for path in paths if path.resolve() in ours}
        return shared

    def _delete(self, keep: set[Path]) -> None:
        for entry in set(self._store_files()) - keep:
            for path in _files_in(entry):
                path.unlink()
                self.digests.forget(path)
            if entry.is_dir():
                shutil.rmtree(entry)


def _files_in(entry: Path) -> list[Path]:
    return [path for path in entry.rglob("*") if not path.is_dir()] if entry.is_dir() else [entry]
