"""A hub repository or a URL, as the source of a model."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.formats.checkpoint import is_checkpoint_file
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.manifests import MODELS
from minicpm_runtime.store.download import (
    NetworkError,
    RemoteFile,
    file_name_in,
    hub_location,
    repo_files,
)
from minicpm_runtime.store.filling import fill_by_download, origin_of
from minicpm_runtime.store.progress import Progress
from minicpm_runtime.store.slot import Slot
from minicpm_runtime.store.sources import Named, Source
from minicpm_runtime.store.store import Store, StoredModel

DEFAULT_QUANTISATION = "Q4_K_M"


def at_url(url: str, token: str | None, sha256: str | None) -> Source:
    if location := hub_location(url):
        repo, revision, file = location
        return in_repo(repo, file, revision, token, sha256)
    remote = RemoteFile(file_name_in(url), url, sha256=sha256, token=token)
    return _Remote(remote.name, (url,), lambda: [remote.probed()], sha256)


def in_repo(repo: str, file: str | None, revision: str | None, token: str | None, sha256: str | None) -> Source:
    for name, entry in MODELS.items():
        first = entry.files[0].name
        if entry.repo.lower() == repo.lower() and (
            file == first if file else entry.is_checkpoint or DEFAULT_QUANTISATION in first
        ):
            return Named(name, revision=revision, token=token, sha256=sha256)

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
