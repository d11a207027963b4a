"""The shape of MiniCPM-V 4.6's vision tower and mergers, and whether a projector file (mmproj) holds them."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.formats.architectures import ARCHITECTURES
from minicpm_runtime.formats.gguf_file import GgufFile

PROJECTOR_TYPE = "minicpmv4_6"
PATCH = 14  # pixels along a patch's side
POSITION_SIDE = 70  # the position embeddings form a square grid with this side
MATRIX_TYPES = ("F16", "F32")
LARGEST_HEAD = 96  # attention keeps a query and its sum in registers
MAX_VIEW_PATCHES = 4096  # enough for the longest and thinnest view
PATCH_RECORD = np.dtype([("pixels", np.uint8, (PATCH, 3 * PATCH)), ("position", "<u4")])  # see wgsl/patch_embed.wgsl

Patches = NDArray[np.void]  # one view's, as PATCH_RECORDs

# Image preprocessing assumes these values.
_FIXED: dict[str, Any] = {
    "general.architecture": "clip",
    "clip.projector_type": PROJECTOR_TYPE,
    "clip.use_gelu": True,
    "clip.vision.image_size": 448,
    "clip.vision.patch_size": PATCH,
    "clip.vision.image_mean": [0.5] * 3,
    "clip.vision.image_std": [0.5] * 3,
    "clip.vision.projector.scale_factor": 4,
}


@dataclass(frozen=True, slots=True)
class ProjectorConfig:
    layers: int
    hidden: int
    ffn: int
    heads: int
    merge_after: int  # the block that the window merger follows
    output: int  # the language model's width
    norm_epsilon: float = 1e-6

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @classmethod
    def from_gguf(cls, file: GgufFile) -> Self:
        """Reads the config from the header, and refuses a projector that the engine cannot run."""
        for key, expected in _FIXED.items():
            if (found := file.metadata.get(key)) != expected:
                raise _refused(file, f"{key} is {found!r:.80}, not {expected!r}")
        layers = _count(file, "block_count")
        merge_points = file.metadata.get("clip.vision.wa_layer_indexes")
        epsilon = file.metadata.get("clip.vision.attention.layer_norm_epsilon")
        if layers > len(file.tensors):
            raise _refused(file, f"it declares {layers:,} blocks but holds {len(file.tensors)} tensors")
        if not isinstance(merge_points, list) or len(merge_points) != 1 or merge_points[0] not in range(layers):
            raise _refused(file, f"clip.vision.wa_layer_indexes is {merge_points!r:.80}, not one of its blocks")
        if not isinstance(epsilon, float) or not 0 < epsilon < math.inf:
            raise _refused(file, f"its norm epsilon is {epsilon!r:.80}, not a positive number")
        config = cls(
            layers=layers,
            hidden=_count(file, "embedding_length"),
            ffn=_count(file, "feed_forward_length"),
            heads=_count(file, "attention.head_count"),
            merge_after=int(merge_points[0]),
            output=_count(file, "projection_dim"),
            norm_epsilon=epsilon,
        )
        if config.hidden % (4 * config.heads) or config.head_size > LARGEST_HEAD:
            raise _refused(file, f"its head size is not a multiple of 4 up to {LARGEST_HEAD}")
        if any(width % 8 for width in (config.hidden, config.ffn, config.output)):
            raise _refused(file, "its widths are not multiples of 8")
        _check_tensors(file, config.tensor_shapes())
        return config

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of every tensor, output dimension first."""
        hidden, window = self.hidden, 4 * self.hidden
        attention = {"ln1": (hidden,)} | {f"attn_{part}": (hidden, hidden) for part in ("q", "k", "v", "out")}
        block = attention | {"ln2": (hidden,), "ffn_up": (self.ffn, hidden), "ffn_down": (hidden, self.ffn)}
        merger = {"ds_ln": (window,), "ds_ffn_up": (4 * self.ffn, window), "ds_ffn_down": (hidden, 4 * self.ffn)}
        weights: dict[str, tuple[int, ...]] = {
            "v.patch_embd": (hidden, 3, PATCH, PATCH),
            **{f"v.blk.{index}.{name}": shape for index in range(self.layers) for name, shape in block.items()},
            **{f"v.vit_merger.{name}": shape for name, shape in (attention | merger).items()},
            "v.post_ln": (hidden,),
            "mm.input_norm": (window,),
            "mm.up": (window, window),
            "mm.down": (self.output, window),
        }
        shapes: dict[str, tuple[int, ...]] = {"v.position_embd.weight": (POSITION_SIDE**2, hidden)}
        for name, shape in weights.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        return shapes

    def gguf_metadata(self) -> dict[str, Any]:
        return _FIXED | {
            "clip.has_vision_encoder": True,
            "clip.vision.block_count": self.layers,
            "clip.vision.embedding_length": self.hidden,
            "clip.vision.feed_forward_length": self.ffn,
            "clip.vision.projection_dim": self.output,
            "clip.vision.attention.head_count": self.heads,
            "clip.vision.attention.layer_norm_epsilon": self.norm_epsilon,
            "clip.vision.wa_layer_indexes": [self.merge_after],
        }


PUBLISHED = ProjectorConfig(layers=27, hidden=1152, ffn=4304, heads=16, merge_after=6, output=1024)


def matching_projector(projector: GgufFile, model: GgufFile) -> ProjectorConfig:
    """Returns the projector's config, after checking that it belongs to this language model."""
    vision_architectures = [name for name, config in ARCHITECTURES.items() if config.has_projector]
    for file, wanted, part in (model, vision_architectures, "language model"), (projector, ["clip"], "projector"):
        if (architecture := file.metadata.get("general.architecture")) not in wanted:
            raise ModelFileError(
                f"{file.path} has the architecture {architecture!r:.80}, so it is not the {part} of MiniCPM-V 4.6. "
                "Use --mmproj with that model only."
            )
    config = ProjectorConfig.from_gguf(projector)
    embedding = model.tensors.get("token_embd.weight")
    if not embedding or embedding.shape[-1] != config.output:
        raise ModelFileError(
            f"{model.path} is not the language model of the projector {projector.path}, which needs a width of "
            f"{config.output}. Use the two files of one MiniCPM-V 4.6."
        )
    return config


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and name != "v.position_embd.weight"


def _check_tensors(file: GgufFile, shapes: dict[str, tuple[int, ...]]) -> None:
    if unknown := file.tensors.keys() - shapes.keys():
        raise _refused(file, f"it has the unknown tensor {min(unknown)!r:.80}")
    for name, shape in shapes.items():
        if fault := file.shape_fault(name, shape):
            raise _refused(file, fault)
        tensor = file.tensors[name]
        if tensor.type not in (types := MATRIX_TYPES if is_matrix(name, shape) else ("F32",)):
            raise _refused(file, f"tensor {name} is {tensor.type}, not {' or '.join(types)}")


def _count(file: GgufFile, key: str) -> int:
    value = file.metadata.get(f"clip.vision.{key}")
    if type(value) is not int or value < 1:
        raise _refused(file, f"clip.vision.{key} is {value!r:.80}, not a positive whole number")
    return value


def _refused(file: GgufFile, reason: str) -> ModelFileError:
    return ModelFileError(
        f"{file.path} is not a usable MiniCPM-V 4.6 projector: {reason}. Use the model's mmproj-model-f16.gguf."
    )
