"""The registry of architectures that the engine runs.

To add one, subclass LlamaConfig in a file of its own and list it here. Its `layer_spec` names each layer's type, and
only a new type of layer needs code in the worker: see LAYER_TYPES in worker/gpu/decoder.py.
"""

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.hybrid import HybridConfig
from minicpm_runtime.formats.llama import LlamaConfig, unsupported

ARCHITECTURES: dict[str, type[LlamaConfig]] = {config.architecture: config for config in (LlamaConfig, HybridConfig)}


def config_class(file: GgufFile, text_only: bool = False) -> type[LlamaConfig]:
    """Returns the config class of a file's architecture. With `text_only`, those that need a projector are refused."""
    name = file.metadata.get("general.architecture")
    found = ARCHITECTURES.get(str(name))
    if not found or (text_only and found.has_projector):
        raise unsupported(file.path, f"the architecture {name!r:.80}")
    return found


def read_config(file: GgufFile, text_only: bool = False) -> LlamaConfig:
    """Reads a model's config from its header, and names any feature that the engine lacks."""
    return config_class(file, text_only).from_gguf(file)
