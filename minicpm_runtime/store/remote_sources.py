"""Model sources on the network: a hub repository or a URL."""

import math
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.formats.checkpoint import is_checkpoint_file
from minicpm_runtime.formats.checkpoint_config import CheckpointConfig
from minicpm_runtime.formats.gguf_file import GgufFile, TensorInfo
from minicpm_runtime.manifests import MODELS
from minicpm_runtime.store.download import (
    NetworkError,
    RemoteFile,
    file_name_in,
    hub_location,
    pinned_files,
    repo_files,
)
from minicpm_runtime.store.install import content_id, install_download
from minicpm_runtime.store.model_dir import ModelDir, StoredModel
from minicpm_runtime.store.progress import Progress
from minicpm_runtime.store.sources import NamedSource, Source
from minicpm_runtime.store.store import Store

DEFAULT_QUANTISATION = "Q4_K_M"


def url_source(url: str, token: str | None, sha256: str | None) -> Source:
    if location := hub_location(url):
        repo, revision, file = location
        return repo_source(repo, file, revision, token, sha256)
    remote = RemoteFile(file_name_in(url), url, sha256=sha256, token=token)
    return _RemoteSource(remote.name, (url,), lambda: [remote.with_metadata()], sha256)


def repo_source(repo: str, file: str | None, revision: str | None, token: str | None, sha256: str | None) -> Source:
    """Returns the source for a hub repository. A file that the manifest pins is held to that pin."""
    for name, entry in MODELS.items():
        first = entry.files[0].name
        if entry.repo.lower() == repo.lower() and (
            file == first if file else entry.is_checkpoint or DEFAULT_QUANTISATION in first
        ):
            return NamedSource(name, revision=revision, token=token, sha256=sha256)

    def resolve() -> list[RemoteFile]:
        chosen = _choose_files(repo, repo_files(repo, revision, token), file)
        if sha256 and chosen[0].sha256 not in (None, sha256):
            raise ModelFileError(f"{chosen[0].name} in {repo} has the SHA-256 {chosen[0].sha256}, not {sha256}.")
        return [replace(chosen[0], sha256=sha256)] if sha256 and len(chosen) == 1 else chosen

    return _RemoteSource(f"{repo}/{file}" if file else repo, (repo, file, revision), resolve, sha256)


def _choose_files(repo: str, files: dict[str, RemoteFile], wanted: str | None) -> list[RemoteFile]:
    models = [name for name in files if name.lower().endswith(".gguf") and "mmproj" not in name.lower()]
    if wanted is None and "config.json" in files and any(name.endswith(".safetensors") for name in files):
        return [file for name, file in files.items() if is_checkpoint_file(name)]
    matches = [name for name in models if (name == wanted if wanted else DEFAULT_QUANTISATION in name.upper())]
    if len(chosen := matches or ([] if wanted else models)) == 1:
        return [files[chosen[0]]]
    if not models:
        raise ModelFileError(f"{repo} holds no .gguf file" + ("." if wanted else " and no safetensors checkpoint."))
    raise ModelFileError(f"Choose a file of {repo} with file=. It has: {', '.join(models[:30])}.")


class _RemoteSource(Source):
    def __init__(
        self, name: str, identity: tuple[str | None, ...], resolve: Callable[[], list[RemoteFile]], sha256: str | None
    ) -> None:
        super().__init__(name, sha256)
        self._identity = identity
        self._resolve = resolve

    @cached_property
    def _files(self) -> list[RemoteFile] | None:
        """Lists the remote files, or returns None if the host is unreachable and a copy is cached."""
        try:
            return self._resolve()
        except NetworkError:
            if self._model_dir(Store()).record():
                return None
            raise

    def header(self) -> GgufFile | None:
        model_dir, files = self._model_dir(Store()), self._files
        with suppress(ModelFileError):
            if (record := model_dir.record()) and (files is None or record.origin == content_id(files)):
                return GgufFile.open(model_dir.paths(record)[0])
        return files[0].header() if files and len(files) == 1 else None

    def _fetch(self, store: Store, progress: Progress) -> StoredModel:
        if self._files is None:
            model_dir = self._model_dir(Store())
            if (record := model_dir.record()) and (model := model_dir.current(record.origin, progress)):
                return model
            raise NetworkError(f"The cached copy of {self.name} is damaged, and its host is out of reach.")
        if self._sha256 and len(self._files) > 1:
            raise ModelFileError(f"sha256 applies to one .gguf file, and {self.name} is a checkpoint.")
        return install_download(self._model_dir(store), self._files, None, progress)

    def _model_dir(self, store: Store) -> ModelDir:
        return store.cache_dir(self.name.rpartition("/")[2], *self._identity)


def peek_header(name: str) -> GgufFile | None:
    """Returns a model's GGUF header without downloading its weights.

    It returns None on failure, since the download that follows reports the cause better.
    """
    try:
        return NamedSource(name).header() or _header_from_config(name)
    except (NetworkError, ModelFileError):
        return None


def _header_from_config(name: str) -> GgufFile:
    """Predicts the header that converting a checkpoint will give, from its config.json alone."""
    remote = next(file for file in pinned_files(MODELS[name], None) if file.name == "config.json")
    with tempfile.TemporaryDirectory() as folder:
        remote.download(Path(folder, remote.name), lambda _: None)
        settings = CheckpointConfig.read(Path(folder))
    config = settings.llama_config(settings.tie_word_embeddings)
    tensors = {}
    for tensor, shape in config.tensor_shapes().items():
        kind, width = ("F32", 4) if len(shape) == 1 else ("F16", 2)
        tensors[tensor] = TensorInfo(tensor, kind, shape, 0, width * math.prod(shape))
    return GgufFile(Path(name), {"general.architecture": config.architecture, **config.gguf_metadata()}, tensors)
