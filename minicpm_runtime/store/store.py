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
from minicpm_runtime.manifests import MODELS, QUICK_TRY, Entry, Role
from minicpm_runtime.store.progress import Progress, no_progress
from minicpm_runtime.store.slot import ChangedError, Record, Slot, StoredModel, tag
from minicpm_runtime.store.verification import Digests

__all__ = ["Listing", "Store", "StoredModel"]

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@+-]{0,99}")
_AUTOMATIC_ROUTE = "minicpm"

State = Literal["available", "partial", "stored", "approved", "cached", "damaged"]


@dataclass(frozen=True, slots=True)
class Listing:
    name: str
    role: Role
    state: State
    size: int
    path: Path | None = None


class Store:
    """Downloading and converting import their libraries on first use, so that a stored model starts quickly."""

    def __init__(self, root: Path | None = None) -> None:
        self._root = (root or home()).resolve()
        self.digests = Digests(self._root / "digests")

    def names(self) -> list[str]:
        """What the daemon may be asked for: the manifest's models and the approved ones."""
        approved = {path.parent.name for path in self._root.glob("models/*/record.json")}
        return [*MODELS, *sorted(approved - MODELS.keys())]

    def is_stored(self, name: str) -> bool:
        with suppress(ModelFileError):
            return bool(self._record(name))
        return False

    def role(self, name: str) -> Role:
        if name in MODELS:
            return MODELS[name].role
        return "vision" if len(self._record(name).files) > 1 else "text"

    def unverified_path(self, name: str, index: int = 0) -> Path:
        """For a look at the header. Load only what `verify` gives. A projector is the second file."""
        return self._slot(name).paths(self._record(name))[index]

    def verify(self, name: str, progress: Progress = no_progress) -> StoredModel:
        """Never touches the network."""
        try:
            model = self._slot(name).verified(self._record(name), progress)
        except ChangedError as error:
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
        from minicpm_runtime.store.filling import fill_by_download

        entry = MODELS[name]
        try:
            fill_by_download(self._slot(name), pinned_files(entry, token), entry.profile, progress)
        except (RefusedError, NetworkError) as error:
            raise type(error)(f"Could not download {name} from {entry.repo}. {error}{_other_ways(name)}") from None
        return self.verify(name, progress)

    def approve(
        self, path: Path, name: str, mmproj: Path | None = None, progress: Progress = no_progress
    ) -> StoredModel:
        """A GGUF file stays where it is, held to its present digest. A checkpoint is converted into the store."""
        from minicpm_runtime.store.admission import admit_files
        from minicpm_runtime.store.filling import fill_from_checkpoint

        self._check_new_name(name)
        slot = self._slot(name)
        paths = [local_model(each) for each in (path, mmproj) if each]
        if paths[0].is_dir():
            if name in MODELS or mmproj:
                raise ModelFileError("A checkpoint needs a name of its own, outside the manifest, and no --mmproj.")
            return fill_from_checkpoint(slot, paths[0], progress)
        with slot.changing(progress):
            declared = MODELS[name].profile if name in MODELS else admit_files(paths)
            files = [slot.describe(each, progress) for each in paths]
            digests = [file.sha256 for file in files]
            if name in MODELS and digests != _digests(MODELS[name]):
                raise ModelFileError(
                    f"{name} is a manifest name, and {path} is not its published file "
                    f"({', '.join(pin.name for pin in MODELS[name].files)}). Choose another name."
                )
            published = next((entry.profile for entry in MODELS.values() if _digests(entry) == digests), None)
            return slot.commit(files, published or declared, tag(*digests))

    def remove(self, name: str, progress: Progress = no_progress) -> list[Path]:
        """Deletes what the store made. Returns the person's own files, which stay."""
        slot = next((slot for slot in self._slots() if slot.name == name), None)
        if slot is None:
            raise ModelFileError(f"Nothing is stored as {name!r}. See what is: minicpm-runtime models")
        with slot.changing(progress):
            own = []
            with suppress(ChangedError):
                files = record.files if (record := slot.record()) else ()
                own = [Path(file.path) for file in files if Path(file.path).is_absolute()]
            slot.remove()
        return own

    def listing(self) -> list[Listing]:
        """Looks at sizes only, so it is quick."""
        rows = {name: Listing(name, entry.role, "available", entry.size) for name, entry in MODELS.items()}
        for slot in self._slots():
            with suppress(FileNotFoundError):  # another command is changing it
                rows[slot.name] = self._listed(slot)
        return list(rows.values())

    def cache_slot(self, label: str, *identity: object) -> Slot:
        """For what the library's caller names. The daemon never looks here."""
        name = f"{re.sub(r'[^A-Za-z0-9._]+', '-', label).strip('-.')[:60]}~{tag(*identity)}"
        return Slot(self._root / "cache" / name, self.digests)

    def _slot(self, name: str) -> Slot:
        return Slot(self._root / "models" / name, self.digests)

    def _slots(self) -> list[Slot]:
        folders = [folder for shelf in ("models", "cache") for folder in sorted(self._root.glob(f"{shelf}/*/"))]
        return [slot for folder in folders if (slot := Slot(folder, self.digests)).exists()]

    def _record(self, name: str) -> Record:
        try:
            record = self._slot(name).record() if _NAME.fullmatch(name) else None
        except ChangedError as error:
            raise self._with_remedy(name, error) from error
        if name not in MODELS:
            if record is None:
                raise self._unknown(name)
            return record
        if record is None or not _is_pinned(record, MODELS[name]):
            raise ModelFileError(f"{name} is not stored yet. Download it: minicpm-runtime pull {name}")
        return record

    def _listed(self, slot: Slot) -> Listing:
        role = MODELS[slot.name].role if slot.name in MODELS else "text"
        try:
            record = slot.record()
        except ModelFileError:
            return Listing(slot.name, role, "damaged", slot.held_bytes())
        if record is None or (slot.name in MODELS and not self.is_stored(slot.name)):
            return Listing(slot.name, role, "partial", slot.held_bytes())
        paths, sizes = slot.paths(record), [file.size for file in record.files]
        state: State = "stored" if slot.name in MODELS else "approved" if _NAME.fullmatch(slot.name) else "cached"
        if [path.stat().st_size if os.access(path, os.R_OK) else None for path in paths] != sizes:
            state = "damaged"
        return Listing(slot.name, "vision" if len(paths) > 1 else "text", state, sum(sizes), paths[0])

    def _check_new_name(self, name: str) -> None:
        if not _NAME.fullmatch(name):
            raise ModelFileError(f"{name!r} cannot name a model. Use up to 100 letters, digits and . _ - + @.")
        if name == _AUTOMATIC_ROUTE:
            raise ModelFileError(f"{name} is the name of the automatic route. Choose another name.")
        for taken in self.names():
            if taken != name and taken.lower() == name.lower():  # they would share a folder on macOS and Windows
                raise ModelFileError(f"{name} differs from {taken} only in case. Choose another name.")

    def _with_remedy(self, name: str, error: ChangedError) -> ModelFileError:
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


def local_model(path: Path) -> Path:
    """The .gguf file, or the folder of the checkpoint, that a person means by `path`."""
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's forms of these two can raise)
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
        return record.origin == tag(*_digests(entry))
    return [file.sha256 for file in record.files] == _digests(entry)


def _other_ways(name: str) -> str:
    entry, advice = MODELS[name], ""
    if not entry.is_checkpoint:
        files = " --mmproj ".join(pin.name for pin in entry.files)
        advice += f"\nIf you can get it elsewhere, add it with: minicpm-runtime approve {files} --name {name}"
    if name != QUICK_TRY:
        advice += f"\nTo try a small model now, run: scripts/start --model {QUICK_TRY}"
    return advice
