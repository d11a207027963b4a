"""Writes a GGUF file a chunk at a time, so that memory stays small."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter, quant_shape_to_byte_shape
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class TensorSource:
    name: str
    type: str
    shape: tuple[int, ...]
    chunks: Iterable[NDArray[Any]]  # contiguous and already encoded, in row order


def write_gguf(path: Path, metadata: Mapping[str, Any], tensors: Sequence[TensorSource]) -> None:
    with closing(GGUFWriter(path, metadata["general.architecture"])) as writer:
        for key, value in metadata.items():
            if isinstance(value, list):
                writer.add_key_value(key, value, GGUFValueType.ARRAY, GGUFValueType.get_type(value[0]))
            elif key != "general.architecture":
                # llama.cpp wants its counts unsigned.
                kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        for tensor in tensors:
            tensor_type = GGMLQuantizationType[tensor.type]
            shape = quant_shape_to_byte_shape(tensor.shape, tensor_type)
            writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), int(np.prod(shape)), tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    with path.open("r+b") as stream:
        writer.write_padding(stream, stream.seek(0, os.SEEK_END))
        for tensor in tensors:
            stream.writelines(chunk.data for chunk in tensor.chunks)
            writer.write_padding(stream, stream.tell())
