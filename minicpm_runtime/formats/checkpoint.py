"""Converts a Llama safetensors checkpoint to GGUF, a few rows at a time."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf import MODEL_ARCH, LlamaFileType, get_tensor_name_map
from numpy.typing import NDArray

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.formats.checkpoint_config import CheckpointConfig, GenerationConfig, read_settings
from minicpm_runtime.formats.checkpoint_tokenizer import tokenizer_metadata
from minicpm_runtime.formats.encoder_checkpoint import EncoderCheckpoint, is_encoder_checkpoint
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.gguf_writer import TensorSource, write_gguf
from minicpm_runtime.formats.llama import LlamaConfig, unsupported
from minicpm_runtime.formats.safetensors_file import Weight, checkpoint_weights, encode_rows, read_rows

_MAX_LAYERS = 1000
_FILE_NAMES = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json|merges\.txt"
    r"|chat_template\.jinja|model[\w.-]*\.safetensors(\.index\.json)?"
    r"|(modules|sentence_bert_config|1_Pooling/config)\.json"
)


def is_checkpoint_file(name: str) -> bool:
    return bool(_FILE_NAMES.fullmatch(name))


class Checkpoint:
    """A Llama checkpoint folder. Opening one reads no weights, and refuses whatever the engine could not run."""

    def __init__(self, folder: Path) -> None:
        settings = CheckpointConfig.read(folder)
        if settings.num_hidden_layers > _MAX_LAYERS:
            raise unsupported(folder, f"{settings.num_hidden_layers:,} layers")
        self._weights = _weights(folder, settings)
        self._config = settings.llama_config(tied_output="output.weight" not in self._weights)
        generation = read_settings(folder / "generation_config.json", GenerationConfig, required=False)
        all_f32 = all(_gguf_type(weight) == "F32" for weight in self._weights.values())
        metadata = {
            "general.architecture": "llama",
            "general.type": "model",
            "general.file_type": (LlamaFileType.ALL_F32 if all_f32 else LlamaFileType.MOSTLY_F16).value,
            **generation.gguf_metadata(),
            **self._config.gguf_metadata(),
            **tokenizer_metadata(folder, settings, generation),
        }
        tensors = {name: replace(each.source, name=name, type=_gguf_type(each)) for name, each in self._weights.items()}
        self.header = GgufFile(folder, metadata, tensors)
        LlamaConfig.from_gguf(self.header)
        self.size = sum(weight.source.size for weight in self._weights.values())

    def convert(self, path: Path, on_bytes: Callable[[int], None]) -> None:
        done = 0

        def chunks(name: str, weight: Weight) -> Iterator[NDArray[Any]]:
            nonlocal done
            rotated = name.endswith(("attn_q.weight", "attn_k.weight"))
            for rows in read_rows(weight, self._config.head_size if rotated else 1):
                converted = encode_rows(rows, weight, _gguf_type(weight))
                yield _interleave_halves(converted, self._config.head_size) if rotated else converted
                done += rows.nbytes
                on_bytes(done)

        ordered = [(name, self._weights[name]) for name in self._config.tensor_shapes()]
        tensors = [
            TensorSource(name, _gguf_type(each), each.source.shape, chunks(name, each)) for name, each in ordered
        ]
        write_gguf(path, self.header.metadata, tensors)


def open_checkpoint(folder: Path) -> Checkpoint | EncoderCheckpoint:
    return EncoderCheckpoint(folder) if is_encoder_checkpoint(folder) else Checkpoint(folder)


def _gguf_type(weight: Weight) -> str:
    return "F32" if weight.source.type == "F32" or len(weight.source.shape) == 1 else "F16"


def _weights(folder: Path, settings: CheckpointConfig) -> dict[str, Weight]:
    """Returns the checkpoint's weights by their GGUF names."""
    names = get_tensor_name_map(MODEL_ARCH.LLAMA, settings.num_hidden_layers)
    weights = {}
    for weight in checkpoint_weights(folder, ignored=r"rotary_emb\.inv_freq$"):
        name = names.get_name(weight.source.name, try_suffixes=(".weight", ".bias"))
        if name is None or name in weights:
            raise unsupported(folder, f"the tensor {weight.source.name!r:.80}")
        weights[name] = weight
    if settings.tie_word_embeddings and "output.weight" in weights and "token_embd.weight" not in weights:
        weights["token_embd.weight"] = weights.pop("output.weight")
    if not settings.tie_word_embeddings and "output.weight" not in weights:
        raise ModelFileError(f"{folder} has no lm_head.weight, and its embeddings are not tied. Save the whole model.")
    return weights


def _interleave_halves(rows: NDArray[Any], head_size: int) -> NDArray[Any]:
    """Reorders Q or K rows for RoPE: transformers pairs j with j + head_size / 2, and GGUF pairs neighbours."""
    return rows.reshape(-1, 2, head_size // 2, rows.shape[-1]).swapaxes(1, 2).reshape(rows.shape)
