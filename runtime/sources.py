"""Whatever the library's caller names: a stored model, a path, a hub repository or a URL. None becomes an approval."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from minicpm_runtime.errors import ModelFileError
from minicpm_runtime.manifests import MODELS
from minicpm_runtime.profile import Profile
from minicpm_runtime.runtime.admission import declared_profile
from minicpm_runtime.runtime.download import (
    NetworkError,
    RemoteFile,
    file_name_in,
    hub_location,
    pinned_files,
    repo_files,
)
from minicpm_runtime.runtime.filling import fill_by_download, fill_from_checkpoint, origin_of
from minicpm_runtime.runtime.progress import Progress, no_progress
from minicpm_runtime.runtime.slot import Slot
from minicpm_runtime.runtime.store import Store, StoredModel, local_model
from minicpm_runtime.worker.files.checkpoint import Checkpoint, is_checkpoint_file
from minicpm_runtime.worker.files.gguf_file import GgufFile

DEFAULT_QUANTISATION = "Q4_K_M"


class Source(ABC):
    trusted = False  # true for manifest and approved files

    def __init__(self, name: str, sha256: str | None) -> None:
        self.name = name
        self.profile = Profile()  # complete once fetched
        self.mmproj: Path | None = None  # a stored vision model's projector, once fetched
        self._sha256 = sha256

    @abstractmethod
    def header(self) -> GgufFile | None:
        """Downloads no weights. None for a remote checkpoint that is not converted yet."""

    def projector_header(self) -> GgufFile | None:
        """Only a named vision model brings its own."""
        return None

    def fetch(self, progress: Progress | None = None, folder: Path | None = None) -> Path:
        """The verified GGUF file. Anything new is written into `folder`, if given, in place of the store."""
        store, progress = Store(folder), progress or no_progress
        model = self._fetch(store, progress)
        if self._sha256 and (found := store.digests.sha256(model.path, progress)) != self._sha256:
            raise ModelFileError(f"{self.name} has the SHA-256 {found}, not {self._sha256}. Check the file and digest.")
        self.profile, self.mmproj = model.profile, model.mmproj
        return model.path

    @abstractmethod
    def _fetch(self, store: Store, progress: Progress) -> StoredModel: ...


def locate(
    source: str | os.PathLike[str],
    *,
    file: str | None = None,
    revision: str | None = None,
    token: str | None = None,
    sha256: str | None = None,
) -> Source:
    """Touches no network."""
    sha256 = sha256 if sha256 is None else sha256.strip().lower()
    if sha256 is not None and not re.fullmatch("[0-9a-f]{64}", sha256):
        raise ModelFileError("sha256 must be 64 hexadecimal digits.")
    text, store = os.fspath(source), Store()
    if isinstance(source, str) and text in store.names():
        return _Named(text, file, revision, token, sha256)
    if text.lower().startswith(("http://", "https://")):
        if not (location := hub_location(text)):
            name = file_name_in(text)
            remote = RemoteFile(name, text, sha256=sha256, token=token)
            return _Remote(name, (text,), lambda: [remote.probed()], sha256)
        text, revision, file = location
    elif not isinstance(source, str) or os.path.exists(text) or text.lower().endswith(".gguf"):  # noqa: PTH110
        path = local_model(Path(text, file or ""))
        pinned = (row.name for row in store.listing() if row.state != "partial" and row.path == path.resolve())
        name = next((name for name in pinned if name in MODELS), "")
        return _Named(name, None, None, token, sha256) if name else _Local(path, sha256)
    elif not re.fullmatch(r"\w[\w.-]*/[\w.-]+", text):
        return _Local(local_model(Path(text)), sha256) if os.sep in text else _Named(text, None, None, None, None)
    return _in_repo(text, file, revision, token, sha256)


def _in_repo(repo: str, file: str | None, revision: str | None, token: str | None, sha256: str | None) -> Source:
    for name, entry in MODELS.items():
        first = entry.files[0].name
        if entry.repo.lower() == repo.lower() and (
            file == first if file else entry.is_checkpoint or DEFAULT_QUANTISATION in first
        ):
            return _Named(name, None, revision, token, sha256)

    def resolve() -> list[RemoteFile]:
        chosen = _choose(repo, repo_files(repo, revision, token), file)
        if sha256 and chosen[0].sha256 not in (None, sha256):
            raise ModelFileError(f"{chosen[0].name} in {repo} has the SHA-256 {chosen[0].sha256}, not {sha256}.")
        return [replace(chosen[0], sha256=sha256)] if sha256 and len(chosen) == 1 else chosen

    return _Remote(f"{repo}/{file}" if file else repo, (repo, file, revision), resolve, sha256)


def _choose(repo: str, files: dict[str, RemoteFile], wanted: str | None) -> list[RemoteFile]:
    models = [name for name in files if name.lower().endswith(".gguf") and "mmproj" not in name.lower()]
    if wanted is None and "config.json" in files and any(name.endswith(".safetensors") for name in files):
        return [file for name, file in files.items() if is_checkpoint_file(name)]
    matches = [name for name in models if (name == wanted if wanted else DEFAULT_QUANTISATION in name.upper())]
    if len(chosen := matches or ([] if wanted else models)) == 1:
        return [files[chosen[0]]]
    if not models:
        raise ModelFileError(f"{repo} holds no .gguf file" + ("." if wanted else " and no safetensors checkpoint."))
    raise ModelFileError(f"Choose a file of {repo} with file=. It has: {', '.join(models[:30])}.")


class _Named(Source):
    trusted = True

    def __init__(
        self, name: str, file: str | None, revision: str | None, token: str | None, sha256: str | None
    ) -> None:
        super().__init__(name, sha256)
        Store().role(name)  # refuses an unknown name
        entry = MODELS.get(name)
        if file and not (entry and file == entry.files[0].name):
            raise ModelFileError(f"{name} already names one file. Leave out file=, or give a repository id.")
        if entry and revision not in (None, "main", entry.revision):
            raise ModelFileError(f"{name} is pinned to the revision {entry.revision}. Leave out revision=.")
        self._token = token

    def header(self) -> GgufFile | None:
        return self._header(0)

    def projector_header(self) -> GgufFile | None:
        return self._header(1) if Store().role(self.name) == "vision" else None

    def _header(self, index: int) -> GgufFile | None:
        store = Store()
        if store.is_stored(self.name):
            return GgufFile.open(store.unverified_path(self.name, index))
        entry = MODELS[self.name]
        return None if entry.is_checkpoint else pinned_files(entry, self._token)[index].header()

    def _fetch(self, store: Store, progress: Progress) -> StoredModel:
        return (Store() if Store().is_stored(self.name) else store).ensure(self.name, progress, self._token)


class _Local(Source):
    def __init__(self, path: Path, sha256: str | None) -> None:
        super().__init__(str(path), sha256)
        if sha256 and path.is_dir():
            raise ModelFileError(f"sha256 applies to one .gguf file, and {path} is a checkpoint.")
        self._path = path

    def header(self) -> GgufFile:
        return Checkpoint(self._path).header if self._path.is_dir() else GgufFile.open(self._path)

    def _fetch(self, store: Store, progress: Progress) -> StoredModel:
        if self._path.is_dir():
            return fill_from_checkpoint(store.cache_slot(self._path.name, self.name), self._path, progress)
        size, header = self._path.stat().st_size, self.header()
        for entry in MODELS.values():
            if entry.files[0].size == size and entry.files[0].sha256 == store.digests.sha256(self._path, progress):
                return StoredModel(self.name, self._path, entry.profile)
        return StoredModel(self.name, self._path, declared_profile(header))


class _Remote(Source):
    def __init__(
        self, name: str, identity: tuple[str | None, ...], resolve: Callable[[], list[RemoteFile]], sha256: str | None
    ) -> None:
        super().__init__(name, sha256)
        self._identity = identity
        self._resolve = resolve

    @cached_property
    def _files(self) -> list[RemoteFile] | None:
        """None when the host is out of reach and a copy is cached."""
        try:
            return self._resolve()
        except NetworkError:
            if self._slot(Store()).record():
                return None
            raise

    def header(self) -> GgufFile | None:
        slot, files = self._slot(Store()), self._files
        with suppress(ModelFileError):
            if (record := slot.record()) and (files is None or record.origin == origin_of(files)):
                return GgufFile.open(slot.paths(record)[0])
        return files[0].header() if files and len(files) == 1 else None

    def _fetch(self, store: Store, progress: Progress) -> StoredModel:
        if self._files is None:
            slot = self._slot(Store())
            if (record := slot.record()) and (model := slot.current(record.origin, progress)):
                return model
            raise NetworkError(f"The cached copy of {self.name} is damaged, and its host is out of reach.")
        if self._sha256 and len(self._files) > 1:
            raise ModelFileError(f"sha256 applies to one .gguf file, and {self.name} is a checkpoint.")
        return fill_by_download(self._slot(store), self._files, None, progress)

    def _slot(self, store: Store) -> Slot:
        return store.cache_slot(self.name.rpartition("/")[2], *self._identity)
