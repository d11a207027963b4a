"""A model's shapes and sizes, known before it is downloaded."""

import math
import tempfile
from pathlib import Path

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.formats.checkpoint_config import CheckpointConfig
from minicpm_runtime.formats.gguf_file import GgufFile, TensorInfo
from minicpm_runtime.manifests import MODELS
from minicpm_runtime.store.download import NetworkError, pinned_files
from minicpm_runtime.store.sources import locate


def outline(name: str) -> GgufFile | None:
    """None where it cannot be had: the download that follows explains that better."""
    try:
        return locate(name).header() or _from_settings(name)
    except (NetworkError, ModelFileError):
        return None


def _from_settings(name: str) -> GgufFile:
    """The tensors that converting a checkpoint will give, from its config.json alone."""
    remote = next(file for file in pinned_files(MODELS[name], None) if file.name == "config.json")
    with tempfile.TemporaryDirectory() as folder:
        remote.download(Path(folder, remote.name), lambda _: None)
        settings = CheckpointConfig.read(Path(folder))
    config = settings.llama_config(settings.tie_word_embeddings)
    tensors = {}
    for tensor, shape in config.tensor_shapes().items():
        kind, width = ("F32", 4) if len(shape) == 1 else ("F16", 2)
        tensors[tensor] = TensorInfo(tensor, kind, shape, 0, width * math.prod(shape))
    return GgufFile(Path(name), {"general.architecture": "llama", **config.gguf_metadata()}, tensors)
