"""Loads an encoder onto the GPU. Importing this loads wgpu."""

import os
from contextlib import ExitStack
from functools import partial

from minicpm_runtime.core.engine_options import EngineOptions, OnProgress
from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.formats.encoders import BertConfig, PrivacyFilterConfig, encoder_class, read_tokenizer
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.worker.background import in_background
from minicpm_runtime.worker.encoders.detector import Detector
from minicpm_runtime.worker.encoders.embedder import Embedder
from minicpm_runtime.worker.gpu.bert_graph import BertGraph
from minicpm_runtime.worker.gpu.encoder_runner import EncoderRunner
from minicpm_runtime.worker.gpu.hardware import Hardware, load_with_fallback
from minicpm_runtime.worker.gpu.memory import Memory
from minicpm_runtime.worker.gpu.privacy_filter_graph import PrivacyFilterGraph

# For each architecture: its forward pass, and the model around that.
_PARTS: dict[type, tuple[type, type]] = {
    BertConfig: (BertGraph, Embedder),
    PrivacyFilterConfig: (PrivacyFilterGraph, Detector),
}


def load_encoder(
    path: str | os.PathLike[str],
    options: EngineOptions,
    on_progress: OnProgress = lambda done, total: None,
    hardware: Hardware | None = None,
) -> Detector | Embedder:
    """Loads a detector or an embedding model. The tokenizer is built while the weights upload."""
    if hardware is None:
        return load_with_fallback(options, partial(load_encoder, path, options, on_progress))
    file = GgufFile.open(path)
    if not (config_class := encoder_class(file)):
        raise ModelFileError(f"{path} is not an encoder. For embeddings, use a model such as all-minilm-l6-v2.")
    config = config_class.from_gguf(file)
    graph_class, encoder_type = _PARTS[config_class]
    tokenizer = in_background(partial(read_tokenizer, file, config))
    loaded, total = 0, sum(tensor.size for tensor in file.tensors.values())

    def on_bytes(count: int) -> None:
        nonlocal loaded
        loaded += count
        on_progress(min(loaded, total), total)

    with ExitStack() as on_failure:
        memory = Memory(hardware.open(options.checked_shaders))
        on_failure.callback(memory.close)
        graph = graph_class(memory, hardware.tuning, config)
        graph.load(file, on_bytes)
        runner = EncoderRunner(graph)
        runner.compile()
        encoder: Detector | Embedder = encoder_type(runner, tokenizer.result(), hardware.adapter.info, config)
        on_failure.pop_all()
    return encoder
