"""Stand-ins: seeded random weights in the layout of the published MiniCPM files, for tests and benchmarks."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION, GGMLQuantizationType, LlamaFileType
from numpy.typing import NDArray

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.formats.gguf_writer import TensorSource, write_gguf
from minicpm_runtime.formats.hybrid import HybridConfig
from minicpm_runtime.formats.llama import LlamaConfig, is_matrix
from standin.vocabulary import (
    FULL_SIZE,
    VISION_FULL_SIZE,
    vision_vocabulary_metadata,
    vocabulary_metadata,
)

_1B = LlamaConfig(
    layers=24,
    hidden=1536,
    ffn=4608,
    heads=16,
    kv_heads=2,
    head_size=128,
    vocab=FULL_SIZE,
    context_window=131_072,
    rope_base=5e6,
    norm_epsilon=1e-6,
    tied_output=False,
)
CONFIGS = {"1b": _1B, "2b": replace(_1B, layers=42, hidden=2048, ffn=6144)}
NAMES = [f"minicpm5-{size}@{quantisation}" for size in CONFIGS for quantisation in ("f16", "q8_0", "q4_k_m")]
VISION_NAME = "minicpm-v-4.6"
VISION_CONFIG = HybridConfig(
    layers=24,
    hidden=1024,
    ffn=3584,
    heads=8,
    kv_heads=2,
    head_size=256,
    vocab=VISION_FULL_SIZE,
    context_window=262_144,
    rope_base=1e7,
    norm_epsilon=1e-6,
    tied_output=True,
    attention_interval=4,
    delta_heads=16,
)
_VISION_METADATA = {
    "general.name": "MiniCPM V 4_6",
    "general.size_label": "752M",
    "general.file_type": LlamaFileType.MOSTLY_Q8_0.value,
    "general.sampling.top_k": 0,
    "general.sampling.top_p": 1.0,
    "general.sampling.temp": 0.7,
}

_CHUNK_WEIGHTS = 1 << 20
_DEAD_ROWS = 13  # the published 2B has as many all-zero rows in its first gate and up matrices
_MASSIVE_SPREAD = 1000.0
_NORM_RANGE = (0.7, 1.3)
# Heads then remember for anything from one token to hundreds.
_RANGES = {"ssm_a": (-2.0, -0.5), "ssm_dt.bias": (-7.0, 0.0), "ssm_conv1d.weight": (-1.0, 1.0)}

# Per type: the spread of a random block's weights when d is 1, which f16 word holds d, and the dmin / d that centres.
_BLOCKS = {"Q8_0": (73.5, 0, None), "Q4_K": (258.0, 0, 7.5), "Q5_K": (527.0, 0, 15.5), "Q6_K": (1367.0, -1, None)}


def write_standin(
    name: str,
    path: Path,
    *,
    layers: int | None = None,
    template: str | None = None,
    massive_residual: bool = False,
    seed: int = 0,
) -> None:
    config, matrix_type, metadata = _published(name)
    write_random_model(
        path,
        replace(config, layers=layers or config.layers),
        matrix_type,
        template=template,
        metadata=metadata,
        massive_residual=massive_residual,
        seed=seed,
    )


def _published(name: str) -> tuple[LlamaConfig, Callable[[str], str], Mapping[str, Any]]:
    if name == VISION_NAME:
        return VISION_CONFIG, lambda _: "Q8_0", _VISION_METADATA
    if name not in NAMES:
        raise ModelFileError(f"There is no stand-in for {name}. Choose one of: {', '.join(NAMES)}, {VISION_NAME}.")
    size, quantisation = name.removeprefix("minicpm5-").upper().split("@")
    published = CONFIGS[size.lower()]
    metadata = {
        "general.name": f"MiniCPM5 {size}",
        "general.organization": "Openbmb",
        "general.basename": "MiniCPM5",
        "general.size_label": size,
        "general.file_type": LlamaFileType[f"MOSTLY_{quantisation}"].value,
        **({"general.sampling.temp": 1.0, "general.sampling.top_p": 0.95} if size == "2B" else {}),
    }
    return published, q4_k_m_mix(published.layers) if quantisation == "Q4_K_M" else lambda _: quantisation, metadata


def q4_k_m_mix(layers: int) -> Callable[[str], str]:
    """Q6_K for the output, and for values and down projections in the outer eighths and every third layer between."""
    first, last = layers // 8, 7 * layers // 8
    finer = [index for index in range(layers) if not first <= index < last or (index - first) % 3 == 2]
    names = {"output.weight", *(f"blk.{index}.{part}.weight" for index in finer for part in ("attn_v", "ffn_down"))}
    return lambda name: "Q6_K" if name in names else "Q4_K"


def write_random_model(
    path: Path,
    config: LlamaConfig,
    matrix_type: Callable[[str], str],
    *,
    template: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    massive_residual: bool = False,
    seed: int = 0,
) -> None:
    """`massive_residual` puts values in the thousands into the residual stream at BOS, as the real models do."""
    vision = config.has_projector
    if template is None:
        default = "vision_template.jinja" if vision else "template.jinja"
        template = Path(__file__).with_name(default).read_text("utf-8")
    header = {
        "general.architecture": config.architecture,
        "general.type": "model",
        "general.description": "A stand-in with random weights",
        **config.gguf_metadata(),
        **(vision_vocabulary_metadata if vision else vocabulary_metadata)(config.vocab),
        "tokenizer.chat_template": template,
        "general.quantization_version": GGML_QUANT_VERSION,
        **(metadata or {}),
    }
    tensors = []
    for name, shape in config.tensor_shapes().items():
        random = np.random.Generator(np.random.SFC64([seed, *name.encode()]))
        if not is_matrix(name, shape):
            low, high = _RANGES.get(name.split(".", 2)[-1], _NORM_RANGE)
            tensors.append(TensorSource(name, "F32", shape, [random.uniform(low, high, shape).astype("<f4")]))
        else:
            kind = matrix_type(name)
            tensors.append(TensorSource(name, kind, shape, _matrix(random, name, kind, shape, massive_residual)))
    write_gguf(path, header, tensors)


def _matrix(
    random: np.random.Generator, name: str, kind: str, shape: tuple[int, ...], massive_residual: bool
) -> Iterator[NDArray[np.uint8]]:
    chunks = random_chunks(random, kind, shape)
    first = next(chunks)
    if name in ("blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"):
        first[:_DEAD_ROWS] = 0
    if name == "token_embd.weight" and massive_residual:
        first[:1] = random_rows(np.random.default_rng(0), kind, 1, shape[1], _MASSIVE_SPREAD)
    yield first
    yield from chunks


def random_chunks(random: np.random.Generator, kind: str, shape: tuple[int, ...]) -> Iterator[NDArray[np.uint8]]:
    rows, width = shape[0], math.prod(shape[1:])
    step = max(_DEAD_ROWS, _CHUNK_WEIGHTS // width)
    for first in range(0, rows, step):
        # This spread keeps activations near 1 at any width. It is 0.02 at the published ones.
        yield random_rows(random, kind, min(step, rows - first), width, 1 / math.sqrt(width))


def random_rows(random: np.random.Generator, kind: str, rows: int, width: int, spread: float) -> NDArray[np.uint8]:
    """Encoded rows, as (rows, row_bytes), of weights with a mean of 0 and a standard deviation near `spread`."""
    if kind == "F32":
        return (random.standard_normal((rows, width), np.float32) * np.float32(spread)).view(np.uint8)
    block_weights, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    size = rows * width // block_weights * block_bytes
    data = random.integers(0, 1 << 64, size // 8 + 1, np.uint64).view(np.uint8)[:size]
    if kind == "F16":
        # A random sign and four octaves of magnitude: ten times quicker than drawing and rounding normal values.
        bits = data.view(np.uint16)
        bits &= 0x8FFF
        bits += np.float16(spread / 7).view(np.uint16)
        return data.reshape(rows, -1)
    if kind == "Q8_0":
        data += data == 0x80  # quantisers never write -128
    unit_spread, scale_word, min_ratio = _BLOCKS[kind]
    words = data.view(np.float16).reshape(-1, block_bytes // 2)
    scales = (random.random(len(words), np.float32) / 2 + 0.75) * np.float32(spread / unit_spread)
    words[:, scale_word] = scales
    if min_ratio:
        words[:, scale_word + 1] = words[:, scale_word] * min_ratio
    return data.reshape(rows, -1)
