"""Whatever the library's caller names: a stored model, a path, a hub repository or a URL. None becomes an approval."""

import os
import re
from abc import ABC, abstractmethod
from pathlib import Path

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.core.profile import Profile
from minicpm_runtime.formats.checkpoint import Checkpoint
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.manifests import MODELS
from minicpm_runtime.store.admission import declared_profile
from minicpm_runtime.store.filling import fill_from_checkpoint
from minicpm_runtime.store.progress import Progress, no_progress
from minicpm_runtime.store.store import Store, StoredModel, local_model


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

    def fetch(self, progress: Progress = no_progress, folder: Path | None = None) -> Path:
        """The verified GGUF file. Anything new is written into `folder`, if given, in place of the store."""
        store = Store(folder)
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
        return Named(text, file, revision, token, sha256)
    is_url = text.lower().startswith(("http://", "https://"))
    is_path = not isinstance(source, str) or os.path.exists(text) or text.lower().endswith(".gguf")  # noqa: PTH110
    if is_path and not is_url:
        path = local_model(Path(text, file or ""))
        pinned = (row.name for row in store.listing() if row.state != "partial" and row.path == path.resolve())
        name = next((name for name in pinned if name in MODELS), "")
        return Named(name, token=token, sha256=sha256) if name else _Local(path, sha256)
    if not is_url and not re.fullmatch(r"\w[\w.-]*/[\w.-]+", text):
        return _Local(local_model(Path(text)), sha256) if os.sep in text else Named(text)
    from minicpm_runtime.store.remote_sources import at_url, in_repo  # the hub's client is slow to import

    return at_url(text, token, sha256) if is_url else in_repo(text, file, revision, token, sha256)


class Named(Source):
    trusted = True

    def __init__(
        self,
        name: str,
        file: str | None = None,
        revision: str | None = None,
        token: str | None = None,
        sha256: str | None = None,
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
        from minicpm_runtime.store.download import pinned_files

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
