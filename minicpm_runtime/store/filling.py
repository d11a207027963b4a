"""The ways to fill a slot: by download, or from a person's own file or checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.core.profile import Profile
from minicpm_runtime.formats.checkpoint import Checkpoint, is_checkpoint_file
from minicpm_runtime.formats.checkpoint_config import CheckpointConfig
from minicpm_runtime.store.admission import admit_text
from minicpm_runtime.store.progress import Progress
from minicpm_runtime.store.slot import Slot, StoredModel, tag

if TYPE_CHECKING:  # `approve` has no use for an HTTP client
    from minicpm_runtime.store.download import RemoteFile


def origin_of(files: Sequence[RemoteFile]) -> str:
    return tag(*(file.sha256 or (file.version, file.size) for file in files))


def fill_by_download(
    slot: Slot, files: Sequence[RemoteFile], profile: Profile | None, progress: Progress
) -> StoredModel:
    """`profile` is the manifest's. Without one, the files are checked as a person's own are."""
    origin = origin_of(files)
    with slot.changing(progress):
        if model := slot.current(origin, progress):
            return model
        files = [file if file.size is not None else file.probed() for file in files]
        if any(file.name == "config.json" for file in files):
            folder = slot.folder / f"{origin}.checkpoint"
            in_order = sorted(files, key=lambda file: (file.name != "config.json", file.size or 0))
            _download(slot, {folder / file.name: file for file in in_order}, progress)
            return _convert(slot, folder, profile, origin, progress)
        profile = profile or admit_text(files[0].header())
        wanted = {slot.folder / f"{tag(origin, file.name)}.gguf": file for file in files}
        _download(slot, wanted, progress)
        return slot.commit([slot.describe(path, progress) for path in wanted], profile, origin)


def fill_from_checkpoint(slot: Slot, folder: Path, progress: Progress) -> StoredModel:
    with slot.changing(progress):
        admit_text(Checkpoint(folder).header)  # before the time that hashing takes
        sources = sorted(path for path in folder.iterdir() if is_checkpoint_file(path.name))
        origin = tag(*((path.name, slot.digests.sha256(path, progress)) for path in sources))
        return slot.current(origin, progress) or _convert(slot, folder, None, origin, progress)


def _convert(slot: Slot, folder: Path, profile: Profile | None, origin: str, progress: Progress) -> StoredModel:
    checkpoint = Checkpoint(folder)
    profile = profile or admit_text(checkpoint.header)
    slot.require_space(checkpoint.size)
    partial = slot.folder / f"{tag(origin, 'conversion')}.partial"
    try:
        checkpoint.convert(partial, lambda done: progress("convert", done, checkpoint.size))
        path = partial.replace(slot.folder / f"{origin}.gguf")
    finally:
        partial.unlink(missing_ok=True)
    return slot.commit([slot.describe(path, progress)], profile, origin)


def _download(slot: Slot, wanted: dict[Path, RemoteFile], progress: Progress) -> None:
    total, done = sum(file.size or 0 for file in wanted.values()), 0

    def on_bytes(count: int) -> None:
        progress("download", done + count, total)

    for path, file in wanted.items():
        if not (file.sha256 and path.exists() and slot.digests.sha256(path, progress) == file.sha256):
            _download_one(slot, path, file, on_bytes)
            if file.sha256 and slot.digests.sha256(path, progress) != file.sha256:
                path.unlink()
                raise ModelFileError(
                    f"The download of {file.name} does not have the expected SHA-256 ({file.sha256}), so it was "
                    "deleted. Try again; if it fails again, the file is being changed on the host or on the way."
                )
        if file.name == "config.json":
            CheckpointConfig.read(path.parent)  # refuses a foreign model before its weights come
        done += file.size or 0


def _download_one(slot: Slot, path: Path, file: RemoteFile, on_bytes: Callable[[int], None]) -> None:
    partial = slot.folder / f"{tag(path.parent.name, path.name)}.partial"
    if not (file.sha256 or file.version):
        partial.unlink(missing_ok=True)  # nothing shows that it is part of the same content
    slot.require_space((file.size or 0) - (partial.stat().st_size if partial.exists() else 0))
    try:
        file.download(partial, on_bytes)
    except BaseException:
        if partial.exists() and not partial.stat().st_size:
            partial.unlink()
        raise
    path.parent.mkdir(exist_ok=True)
    partial.replace(path)
