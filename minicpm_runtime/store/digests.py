"""Computes SHA-256 digests of model files, and caches each for as long as its file is provably unchanged."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.core.home import write_atomically
from minicpm_runtime.store.progress import Progress, no_progress

_CHUNK_BYTES = 8 << 20
_CLOCK_TICK_NS = 10_000_000  # the longest tick of the clock that stamps files


class _Fingerprint(msgspec.Struct, frozen=True):
    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int  # every change moves it, and no program can put it back

    @classmethod
    def of(cls, path: Path) -> "_Fingerprint":
        status = path.stat()
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class _CacheEntry(msgspec.Struct):
    fingerprint: _Fingerprint
    sha256: str


class DigestCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def sha256(self, path: Path, progress: Progress = no_progress) -> str:
        fingerprint = _Fingerprint.of(path)
        with suppress(OSError, msgspec.DecodeError):
            entry = msgspec.json.decode(self._entry_path(path).read_bytes(), type=_CacheEntry)
            if entry.fingerprint == fingerprint:
                return entry.sha256
        cacheable = _flush_timestamp(path, fingerprint)
        digest = hashlib.sha256()
        with path.open("rb") as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                digest.update(chunk)
                progress("verify", stream.tell(), fingerprint.size)
        if _Fingerprint.of(path) != fingerprint:
            raise ModelFileError(f"{path} changed while it was being verified. Try again once it is complete.")
        if cacheable:
            with suppress(OSError):  # a full or read-only disk costs only the time to hash again
                self._folder.mkdir(exist_ok=True)
                write_atomically(
                    self._entry_path(path), msgspec.json.encode(_CacheEntry(fingerprint, digest.hexdigest()))
                )
        return digest.hexdigest()

    def forget(self, path: Path) -> None:
        self._entry_path(path).unlink(missing_ok=True)

    def _entry_path(self, path: Path) -> Path:
        return self._folder / f"{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}.json"


def _flush_timestamp(path: Path, fingerprint: _Fingerprint) -> bool:
    """Ensures that any later change to the file moves its ctime. Returns False where that cannot be ensured."""
    # Windows gives the creation time as ctime, and file systems with coarse stamps (FAT) keep no true one.
    if os.name != "posix" or fingerprint.ctime_ns % _CLOCK_TICK_NS == 0:
        return False
    age_ns = time.time_ns() - fingerprint.ctime_ns
    if age_ns < 0 or in_memory(path):
        return False
    # A second change within the tick of the last one would get the same stamp, so let that tick pass.
    time.sleep(max(0, 3 * _CLOCK_TICK_NS - age_ns) / 1e9)
    # A write through a memory map is stamped only if its page is clean.
    with suppress(OSError), path.open("rb") as stream:
        os.fsync(stream.fileno())
    return True


def in_memory(path: Path) -> bool:
    """Says whether a path is on tmpfs or ramfs, where a write through a memory map moves no timestamp."""
    import psutil  # a model that is already verified starts without it

    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype in ("tmpfs", "ramfs")
