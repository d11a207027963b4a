"""Resolves what the library's caller names to a Source: a stored model, a path, a hub repository or a URL."""

import os
import re
from pathlib import Path

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.manifests import MODELS
from minicpm_runtime.store.sources import LocalSource, NamedSource, Source
from minicpm_runtime.store.store import Store, resolve_model_path


def locate(
    source: str | os.PathLike[str],
    *,
    file: str | None = None,
    revision: str | None = None,
    token: str | None = None,
    sha256: str | None = None,
) -> Source:
    """Returns the source that `source` names, without using the network."""
    sha256 = sha256 if sha256 is None else sha256.strip().lower()
    if sha256 is not None and not re.fullmatch("[0-9a-f]{64}", sha256):
        raise ModelFileError("sha256 must be 64 hexadecimal digits.")
    text, store = os.fspath(source), Store()
    if isinstance(source, str) and text in store.names():
        return NamedSource(text, file, revision, token, sha256)
    is_url = text.lower().startswith(("http://", "https://"))
    is_path = not isinstance(source, str) or os.path.exists(text) or text.lower().endswith(".gguf")  # noqa: PTH110
    if is_path and not is_url:
        path = resolve_model_path(Path(text, file or ""))
        pinned = (row.name for row in store.listing() if row.state != "partial" and row.path == path.resolve())
        name = next((name for name in pinned if name in MODELS), "")
        return NamedSource(name, token=token, sha256=sha256) if name else LocalSource(path, sha256)
    if not is_url and not re.fullmatch(r"\w[\w.-]*/[\w.-]+", text):
        return LocalSource(resolve_model_path(Path(text)), sha256) if os.sep in text else NamedSource(text)
    from minicpm_runtime.store.remote_sources import repo_source, url_source  # the hub's client is slow to import

    return url_source(text, token, sha256) if is_url else repo_source(text, file, revision, token, sha256)
