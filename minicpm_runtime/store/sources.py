"""The sources from which the library loads a model. Loading one never approves it for the daemon."""

from abc import ABC, abstractmethod
from pathlib import Path

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.core.profile import Profile
from minicpm_runtime.formats.checkpoint import open_checkpoint
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.manifests import MODELS
from minicpm_runtime.store.install import install_checkpoint
from minicpm_runtime.store.model_checks import declared_profile
from minicpm_runtime.store.model_dir import StoredModel
from minicpm_runtime.store.progress import Progress, no_progress
from minicpm_runtime.store.store import Store


class Source(ABC):
    """A model that may still have to be downloaded or converted."""

    trusted = False  # true for manifest and approved files

    def __init__(self, name: str, sha256: str | None) -> None:
        self.name = name
        self.profile = Profile()  # complete once fetched
        self.mmproj: Path | None = None  # a stored vision model's projector, once fetched
        self._sha256 = sha256

    @abstractmethod
    def header(self) -> GgufFile | None:
        """Reads the GGUF header without downloading weights. Returns None for an unconverted remote checkpoint."""

    def projector_header(self) -> GgufFile | None:
        """Reads the header of a named vision model's projector. Other sources have none."""
        return None

    def fetch(self, progress: Progress = no_progress, folder: Path | None = None) -> Path:
        """Returns the verified GGUF file. New files go into `folder`, if it is given, instead of the store."""
        store = Store(folder)
        model = self._fetch(store, progress)
        if self._sha256 and (found := store.digests.sha256(model.path, progress)) != self._sha256:
            raise ModelFileError(f"{self.name} has the SHA-256 {found}, not {self._sha256}. Check the file and digest.")
        self.profile, self.mmproj = model.profile, model.mmproj
        return model.path

    @abstractmethod
    def _fetch(self, store: Store, progress: Progress) -> StoredModel: ...


class NamedSource(Source):
    """A manifest model or an approved one."""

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
        from minicpm_runtime.store.download import pinned_files  # the hub's client is slow to import

        entry = MODELS[self.name]
        return None if entry.is_checkpoint else pinned_files(entry, self._token)[index].header()

    def _fetch(self, store: Store, progress: Progress) -> StoredModel:
        return (Store() if Store().is_stored(self.name) else store).ensure(self.name, progress, self._token)


class LocalSource(Source):
    """A GGUF file or a checkpoint folder on this machine."""

    def __init__(self, path: Path, sha256: str | None) -> None:
        super().__init__(str(path), sha256)
        if sha256 and path.is_dir():
            raise ModelFileError(f"sha256 applies to one .gguf file, and {path} is a checkpoint.")
        self._path = path

    def header(self) -> GgufFile:
        return open_checkpoint(self._path).header if self._path.is_dir() else GgufFile.open(self._path)

    def _fetch(self, store: Store, progress: Progress) -> StoredModel:
        if self._path.is_dir():
            return install_checkpoint(store.cache_dir(self._path.name, self.name), self._path, progress)
        size, header = self._path.stat().st_size, self.header()
        for entry in MODELS.values():
            if entry.files[0].size == size and entry.files[0].sha256 == store.digests.sha256(self._path, progress):
                return StoredModel(self.name, self._path, entry.profile)
        return StoredModel(self.name, self._path, declared_profile(header))
