"""Loads a verified file into llama-server, with the window that the machine's memory allows."""

import shutil
import sys

import psutil

from minicpm_runtime.core.engine_options import AdapterInfo, OnProgress
from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.core.specs import WorkerSpec
from minicpm_runtime.formats.architectures import read_config
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.store.model_dir import StoredModel
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from minicpm_runtime.worker.model import LocalModel
from minicpm_runtime.worker.sidecar.engine import SPARE_TOKENS, CacheSize, SidecarEngine
from minicpm_runtime.worker.sidecar.server import LlamaServer

INSTALL_ADVICE = (
    "put llama.cpp's llama-server on PATH (`brew install llama.cpp`, or `conda install -c conda-forge llama.cpp`)"
)
DEFAULT_WINDOW = 32_768  # llama-server allocates its KV cache whole, and a longer prefill takes many minutes
MIN_WINDOW = 512
MEMORY_SHARE = 0.75  # of the machine's memory
# A text model is given tokens, never text, so any known pre-tokenizer will do; build 9222 does not know minicpm5.
ANY_PRE_TOKENIZER = ("--override-kv", "tokenizer.ggml.pre=str:llama-bpe")


def find_llama_server() -> str | None:
    return None if sys.platform == "win32" else shutil.which("llama-server")


class SidecarBackend:
    def __init__(self, spec: WorkerSpec) -> None:
        if not (program := find_llama_server()):
            raise DeviceError(f"The llama.cpp backend runs on Linux and macOS, once you {INSTALL_ADVICE}.")
        self._program = program
        self._spec = spec
        memory = int(psutil.virtual_memory().total)
        self.adapter = AdapterInfo("CPU", "llama.cpp", "CPU", False, memory)
        self._budget = int(memory * MEMORY_SHARE * spec.placement.share)

    def self_test(self) -> None:
        """Does nothing, since none of our kernels run."""

    def check_fit(self, header: GgufFile) -> int:
        config = read_config(header)
        weights = sum(tensor.size for tensor in header.tensors.values())
        token_bytes = sum(layer.kv_token_bytes for layer in config.layer_specs)
        fixed = weights + (SPARE_TOKENS + self._spec.options.scratch_tokens) * token_bytes
        if (needed := fixed + MIN_WINDOW * token_bytes) > self._budget:
            raise DeviceError(
                f"{header.path.name} needs {needed >> 20:,} MB of memory, and {self._budget >> 20:,} MB is available. "
                "Choose a smaller model or quantisation."
            )
        wanted = self._spec.options.max_context or DEFAULT_WINDOW
        return min(config.context_window, wanted, (self._budget - fixed) // token_bytes)

    def load(self, stored: StoredModel, on_progress: OnProgress) -> LocalModel:
        file = GgufFile.open(stored.path)
        chat = ChatFormat(file.metadata, stored.profile)
        cache = CacheSize(self.check_fit(file), self._spec.options.scratch_tokens)
        flags = ["--model", stored.path, "--no-jinja", "--chat-template", "chatml", *SidecarEngine.flags(cache)]
        flags += ["--mmproj", stored.mmproj, "--no-mmproj-offload"] if stored.mmproj else ANY_PRE_TOKENIZER
        server = LlamaServer(self._program, flags, lambda: on_progress(0, 1))
        engine = SidecarEngine(server, self.adapter, cache, chat.tokenizer.size, self._budget)
        if not stored.mmproj:
            return LocalModel(chat, engine)
        from minicpm_runtime.worker.sidecar.vision import SidecarVisionModel

        return SidecarVisionModel(chat, engine, server)
