"""Embeds texts in the caller's process."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from functools import cache
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, overload

import msgspec

from minicpm_runtime.core.encoding import Embeddings, EmbedRequest
from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.errors import DeviceLostError, InvalidRequestError, ModelFileError
from minicpm_runtime.formats.encoders import encoder_role
from minicpm_runtime.library.device_thread import DeviceThread
from minicpm_runtime.manifests import EMBEDDING_DEFAULT, MODELS
from minicpm_runtime.store.locate import locate

if TYPE_CHECKING:
    from minicpm_runtime.worker.encoders.embedder import Embedder

_loading = Lock()


@overload
def embed(texts: str, model: str | Path = ..., *, adapter: str | None = ...) -> list[float]: ...  # type: ignore[overload-overlap]
@overload
def embed(texts: Iterable[str], model: str | Path = ..., *, adapter: str | None = ...) -> list[list[float]]: ...
def embed(
    texts: str | Iterable[str], model: str | Path = EMBEDDING_DEFAULT, *, adapter: str | None = None
) -> list[float] | list[list[float]]:
    """Returns a text's vector, or one for each of several. The first call loads the model, which then stays loaded."""
    try:
        inputs = [texts] if isinstance(texts, str) else list(texts)
        request = EmbedRequest(msgspec.json.decode(msgspec.json.encode(inputs), type=list[str]))
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"embed takes a string or several, of valid Unicode: {error}", "texts") from error
    with _loading:
        embedder = _load(model, adapter)
    job, thread = embedder.work(request), DeviceThread.get()
    try:
        while not (reply := thread.call(lambda: _next_batch(job)).result()):
            pass
    except DeviceLostError:
        _load.cache_clear()
        raise
    return reply.as_floats()[0] if isinstance(texts, str) else reply.as_floats()


def _next_batch(job: Generator[None, None, Embeddings]) -> Embeddings | None:
    """Runs one batch, so that a language model's turns go on between batches. Returns the reply after the last."""
    try:
        return next(job)
    except StopIteration as done:
        reply: Embeddings = done.value
        return reply


@cache
def _load(model: str | Path, adapter: str | None) -> Embedder:
    from minicpm_runtime.worker.encoders.embedder import Embedder  # the GPU driver is loaded only when it is needed
    from minicpm_runtime.worker.encoders.loader import load_encoder

    source = locate(model)
    header = None if source.name in MODELS else source.header()
    role = MODELS[source.name].role if source.name in MODELS else encoder_role(header) if header else "embedding"
    if role == "embedding":  # so that another kind of model is refused before its download
        path, options = source.fetch(), EngineOptions(adapter=adapter, checked_shaders=not source.trusted)
        encoder = DeviceThread.get().call(lambda: load_encoder(path, options)).result()
        if isinstance(encoder, Embedder):
            return encoder
    raise ModelFileError(f"{source.name} is not an embedding model. Use one such as {EMBEDDING_DEFAULT}.")
