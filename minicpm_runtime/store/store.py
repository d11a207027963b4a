"""The model store. The daemon loads only what this hands it: manifest files and approved files, both verified."""

import difflib
import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.core.home import home
from minicpm_runtime.core.wire import Role
from minicpm_runtime.manifests import MODELS, QUICK_TRY, Entry
from minicpm_runtime.store.digests import DigestCache
from minicpm_runtime.store.model_dir import FileChangedError, ModelDir, Record, StoredModel, short_hash
from minicpm_runtime.store.progress import Progress, no_progress

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@+-]{0,99}")
_AUTOMATIC_ROUTE = "minicpm"

State = Literal["available", "partial", "stored", "approved", "cached", "damaged"]


@dataclass(frozen=True, slots=True)
class Listing:
    """One row of `minicpm-runtime models`."""

    name: str
    role: Role
    state: State
    size: int
    path: Path | None = None


class Store:
    """Lists, downloads, approves and verifies the models in the home folder.

    Downloading and converting import their libraries on first use, so that a stored model starts quickly.
    """

    def __init__(self, root: Path | None = None) -> None:
        self._root = (root or home()).resolve()
        self.digests = DigestCache(self._root / "digests")

    def names(self) -> list[str]:
        """Returns the names that the daemon may load: the manifest's models and the approved ones."""
        approved = {path.parent.name for path in self._root.glob("models/*/record.json")}
        return [*MODELS, *sorted(approved - MODELS.keys())]

    def is_stored(self, name: str) -> bool:
        with suppress(ModelFileError):
            return bool(self._record(name))
        return False

    def role(self, name: str) -> Role:
        if name in MODELS:
            return MODELS[name].role
        return self._record(name).role

    def unverified_path(self, name: str, index: int = 0) -> Path:
        """Returns a file's path for reading its header only. Index 1 is the projector. To load it, use `verify`."""
        return self._model_dir(name).paths(self._record(name))[index]

    def verify(self, name: str, progress: Progress = no_progress) -> StoredModel:
        """Checks a stored model's files against their digests, without using the network."""
        try:
            model = self._model_dir(name).verified(self._record(name), progress)
        except FileChangedError as error:
            raise self._with_remedy(name, error) from error
        return replace(model, profile=MODELS[name].profile) if name in MODELS else model

    def ensure(self, name: str, progress: Progress = no_progress, token: str | None = None) -> StoredModel:
        """Pulls a manifest model that was never stored. A damaged one is reported, not replaced."""
        if name in MODELS and not self.is_stored(name):
            return self.pull(name, progress, token)
        return self.verify(name, progress)

    def pull(self, name: str, progress: Progress = no_progress, token: str | None = None) -> StoredModel:
        """Downloads whatever is missing or damaged."""
        if name not in MODELS:
            return self.verify(name, progress)
        from minicpm_runtime.store.download import NetworkError, RefusedError, pinned_files
        from minicpm_runtime.store.install import install_download

        entry = MODELS[name]
        try:
            install_download(self._model_dir(name), pinned_files(entry, token), entry.profile, progress)
        except (RefusedError, NetworkError) as error:
            raise type(error)(
                f"Could not download {name} from {entry.repo}. {error}{_download_alternatives(name)}"
            ) from None
        return self.verify(name, progress)

    def approve(
        self, path: Path, name: str, mmproj: Path | None = None, progress: Progress = no_progress
    ) -> StoredModel:
        """Pins a user's model under a name. A GGUF file stays where it is; a checkpoint is converted."""
        from minicpm_runtime.formats.encoders import encoder_role
        from minicpm_runtime.formats.gguf_file import GgufFile
        from minicpm_runtime.store.install import install_checkpoint
        from minicpm_runtime.store.model_checks import check_files

        self._check_new_name(name)
        model_dir = self._model_dir(name)
        paths = [resolve_model_path(each) for each in (path, mmproj) if each]
        if paths[0].is_dir():
            if name in MODELS or mmproj:
                raise ModelFileError("A checkpoint needs a name of its own, outside the manifest, and no --mmproj.")
            return install_checkpoint(model_dir, paths[0], progress)
        with model_dir.locked(progress):
            declared = MODELS[name].profile if name in MODELS else check_files(paths)
            files = [model_dir.file_record(each, progress) for each in paths]
            digests = [file.sha256 for file in files]
            if name in MODELS and digests != _digests(MODELS[name]):
                raise ModelFileError(
                    f"{name} is a manifest name, and {path} is not its published file "
                    f"({', '.join(pin.name for pin in MODELS[name].files)}). Choose another name."
                )
            published = next((entry.profile for entry in MODELS.values() if _digests(entry) == digests), None)
            encoder = None if name in MODELS else encoder_role(GgufFile.open(paths[0]))
            return model_dir.commit(files, published or declared, short_hash(*digests), encoder)

    def remove(self, name: str, progress: Progress = no_progress) -> list[Path]:
        """Deletes what the store made. Returns the person's own files, which stay."""
        model_dir = next((model_dir for model_dir in self._model_dirs() if model_dir.name == name), None)
        if model_dir is None:
            raise ModelFileError(f"Nothing is stored as {name!r}. See what is: minicpm-runtime models")
        with model_dir.locked(progress):
            own = []
            with suppress(FileChangedError):
                files = record.files if (record := model_dir.record()) else ()
                own = [Path(file.path) for file in files if Path(file.path).is_absolute()]
            model_dir.remove()
        return own

    def listing(self) -> list[Listing]:
        """Lists every model. It compares sizes and hashes nothing, so it is quick."""
        rows = {name: Listing(name, entry.role, "available", entry.size) for name, entry in MODELS.items()}
        for model_dir in self._model_dirs():
            with suppress(FileNotFoundError):  # another command is changing it
                rows[model_dir.name] = self._listed(model_dir)
        return list(rows.values())

    def cache_dir(self, label: str, *identity: object) -> ModelDir:
        """Returns the folder for a model that the library fetches. The daemon never loads from it."""
        name = f"{re.sub(r'[^A-Za-z0-9._]+', '-', label).strip('-.')[:60]}~{short_hash(*identity)}"
        return ModelDir(self._root / "cache" / name, self.digests)

    def _model_dir(self, name: str) -> ModelDir:
        return ModelDir(self._root / "models" / name, self.digests)

    def _model_dirs(self) -> list[ModelDir]:
        folders = [folder for area in ("models", "cache") for folder in sorted(self._root.glob(f"{area}/*/"))]
        return [model_dir for folder in folders if (model_dir := ModelDir(folder, self.digests)).exists()]

    def _record(self, name: str) -> Record:
        try:
            record = self._model_dir(name).record() if _NAME.fullmatch(name) else None
        except FileChangedError as error:
            raise self._with_remedy(name, error) from error
        if name not in MODELS:
            if record is None:
                raise self._unknown(name)
            return record
        if record is None or not _is_pinned(record, MODELS[name]):
            raise ModelFileError(f"{name} is not stored yet. Download it: minicpm-runtime pull {name}")
        return record

    def _listed(self, model_dir: ModelDir) -> Listing:
        role = MODELS[model_dir.name].role if model_dir.name in MODELS else "text"
        try:
            record = model_dir.record()
        except ModelFileError:
            return Listing(model_dir.name, role, "damaged", model_dir.disk_bytes())
        if record is None or (model_dir.name in MODELS and not self.is_stored(model_dir.name)):
            return Listing(model_dir.name, role, "partial", model_dir.disk_bytes())
        paths, sizes = model_dir.paths(record), [file.size for file in record.files]
        state: State = (
            "stored" if model_dir.name in MODELS else "approved" if _NAME.fullmatch(model_dir.name) else "cached"
        )
        if [path.stat().st_size if os.access(path, os.R_OK) else None for path in paths] != sizes:
            state = "damaged"
        return Listing(model_dir.name, record.role, state, sum(sizes), paths[0])

    def _check_new_name(self, name: str) -> None:
        if not _NAME.fullmatch(name):
            raise ModelFileError(f"{name!r} cannot name a model. Use up to 100 letters, digits and . _ - + @.")
        if name == _AUTOMATIC_ROUTE:
            raise ModelFileError(f"{name} is the name of the automatic route. Choose another name.")
        for taken in self.names():
            if taken != name and taken.lower() == name.lower():  # they would share a folder on macOS and Windows
                raise ModelFileError(f"{name} differs from {taken} only in case. Choose another name.")

    def _with_remedy(self, name: str, error: FileChangedError) -> ModelFileError:
        if name in MODELS:
            return ModelFileError(f"{error} Download it again: minicpm-runtime pull {name}")
        return ModelFileError(f"{error} If you trust it, approve it again: minicpm-runtime approve PATH --name {name}")

    def _unknown(self, name: str) -> ModelFileError:
        if name.lower().endswith((".gguf", ".safetensors")) or os.path.exists(name):  # noqa: PTH110 (it never raises)
            command = f"minicpm-runtime approve {shlex.quote(name)} --name NAME"
            return ModelFileError(f"{name} is not approved. If you trust it, run `{command}`, and use that name.")
        names = self.names()
        near = [each for each in names if name and each.lower().startswith(name.lower())]
        near = near or difflib.get_close_matches(name, names)
        return ModelFileError(
            f"{name!r} is not in the manifest and is not approved. "
            + (f"Did you mean {' or '.join(near)}? " if near else "")
            + "List the models with `minicpm-runtime models`, or add your own with `minicpm-runtime approve`."
        )


def resolve_model_path(path: Path) -> Path:
    """Returns the .gguf file, or the checkpoint folder, that a user means by `path`."""
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser and Path.exists can raise)
    if not os.path.exists(path):  # noqa: PTH110
        raise ModelFileError(f"There is no file or folder at {path}. Check the path.")
    # A link to a file is kept: a hub cache's checkpoints are folders of them.
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    if not (path.is_file() or path.is_dir()):
        raise ModelFileError(f"{path} is not a regular file. Give a .gguf file or the folder of a checkpoint.")
    if path.is_file() and path.name.endswith((".safetensors", ".safetensors.index.json", "config.json")):
        return path.parent
    if path.is_dir() and not (path / "config.json").exists() and (inside := sorted(path.glob("*.gguf"))):
        raise ModelFileError(f"{path} is a folder. Give the file itself, such as {inside[0]}.")
    return path


def _digests(entry: Entry) -> list[str]:
    return [pin.sha256 for pin in entry.files]


def _is_pinned(record: Record, entry: Entry) -> bool:
    if entry.is_checkpoint:
        return record.origin == short_hash(*_digests(entry))
    return [file.sha256 for file in record.files] == _digests(entry)


def _download_alternatives(name: str) -> str:
    entry, advice = MODELS[name], ""
    if not entry.is_checkpoint:
        files = " --mmproj ".join(pin.name for pin in entry.files)
        advice += f"\nIf you can get it elsewhere, add it with: minicpm-runtime approve {files} --name {name}"
    if name != QUICK_TRY and entry.role in ("text", "vision"):
        advice += f"\nTo try a small model now, run: scripts/start --model {QUICK_TRY}"
    return advice
