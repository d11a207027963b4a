"""The architectures that the engine runs."""

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.hybrid import HybridConfig
from minicpm_runtime.formats.llama import LlamaConfig


def read_config(file: GgufFile) -> LlamaConfig:
    """Reads the header alone, and refuses by name whatever the engine lacks."""
    hybrid = file.metadata.get("general.architecture") == HybridConfig.architecture
    return (HybridConfig if hybrid else LlamaConfig).from_gguf(file)
