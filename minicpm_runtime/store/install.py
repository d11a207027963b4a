"""Installs a model into its folder, by downloading it or by converting a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.core.profile import Profile
from minicpm_runtime.formats.checkpoint import is_checkpoint_file, open_checkpoint
from minicpm_runtime.formats.checkpoint_config import CheckpointConfig
from minicpm_runtime.formats.encoder_checkpoint import is_encoder_checkpoint
from minicpm_runtime.formats.encoders import encoder_role
from minicpm_runtime.store.model_checks import check_model
from minicpm_runtime.store.model_dir import ModelDir, StoredModel, short_hash
from minicpm_runtime.store.progress import Progress

if TYPE_CHECKING:  # the HTTP client is slow to import, and `approve` does not need it
    from minicpm_runtime.store.download import RemoteFile


def content_id(files: Sequence[RemoteFile]) -> str:
    """Returns a hash that changes whenever the remote files' content does."""
    return short_hash(*(file.sha256 or (file.version, file.size) for file in files))


def install_download(
    model_dir: ModelDir, files: Sequence[RemoteFile], profile: Profile | None, progress: Progress
) -> StoredModel:
    """Downloads, checks and commits a model. Without the manifest's `profile`, it is checked as a user's file is."""
    origin = content_id(files)
    with model_dir.locked(progress):
        if model := model_dir.current(origin, progress):
            return model
        files = [file if file.size is not None else file.with_metadata() for file in files]
        if any(file.name == "config.json" for file in files):
            folder = model_dir.path / f"{origin}.checkpoint"
            in_order = sorted(files, key=lambda file: (file.name != "config.json", file.size or 0))
            _download(model_dir, {folder / file.name: file for file in in_order}, progress)
            return _convert(model_dir, folder, profile, origin, progress)
        profile = profile or check_model(files[0].header())
        wanted = {model_dir.path / f"{short_hash(origin, file.name)}.gguf": file for file in files}
        _download(model_dir, wanted, progress)
        return model_dir.commit([model_dir.file_record(path, progress) for path in wanted], profile, origin)


def install_checkpoint(model_dir: ModelDir, folder: Path, progress: Progress) -> StoredModel:
    with model_dir.locked(progress):
        check_model(open_checkpoint(folder).header)  # refuses an unsupported model before the slow hashing
        paths = sorted([*folder.iterdir(), *folder.glob("1_Pooling/*")])
        sources = [name for path in paths if is_checkpoint_file(name := path.relative_to(folder).as_posix())]
        origin = short_hash(*((name, model_dir.digests.sha256(folder / name, progress)) for name in sources))
        return model_dir.current(origin, progress) or _convert(model_dir, folder, None, origin, progress)


def _convert(
    model_dir: ModelDir, folder: Path, profile: Profile | None, origin: str, progress: Progress
) -> StoredModel:
    checkpoint = open_checkpoint(folder)
    profile = profile or check_model(checkpoint.header)
    model_dir.require_space(checkpoint.size)
    partial = model_dir.path / f"{short_hash(origin, 'conversion')}.partial"
    try:
        checkpoint.convert(partial, lambda done: progress("convert", done, checkpoint.size))
        path = partial.replace(model_dir.path / f"{origin}.gguf")
    finally:
        partial.unlink(missing_ok=True)
    return model_dir.commit([model_dir.file_record(path, progress)], profile, origin, encoder_role(checkpoint.header))


def _download(model_dir: ModelDir, wanted: dict[Path, RemoteFile], progress: Progress) -> None:
    total, done = sum(file.size or 0 for file in wanted.values()), 0

    def on_bytes(count: int) -> None:
        progress("download", done + count, total)

    for path, file in wanted.items():
        if not (file.sha256 and path.exists() and model_dir.digests.sha256(path, progress) == file.sha256):
            _download_one(model_dir, path, file, on_bytes)
            if file.sha256 and model_dir.digests.sha256(path, progress) != file.sha256:
                path.unlink()
                raise ModelFileError(
                    f"The download of {file.name} does not have the expected SHA-256 ({file.sha256}), so it was "
                    "deleted. Try again; if it fails again, the file is being changed on the host or on the way."
                )
        if file.name == "config.json" and not is_encoder_checkpoint(path.parent):
            CheckpointConfig.read(path.parent)  # refuses an unsupported model before its weights download
        done += file.size or 0


def _download_one(model_dir: ModelDir, path: Path, file: RemoteFile, on_bytes: Callable[[int], None]) -> None:
    partial = model_dir.path / f"{short_hash(path.parent.name, path.name)}.partial"
    if not (file.sha256 or file.version):
        partial.unlink(missing_ok=True)  # nothing shows that it is part of the same content
    model_dir.require_space((file.size or 0) - (partial.stat().st_size if partial.exists() else 0))
    try:
        file.download(partial, on_bytes)
    except BaseException:
        if partial.exists() and not partial.stat().st_size:
            partial.unlink()
        raise
    path.parent.mkdir(parents=True, exist_ok=True)
    partial.replace(path)
