import contextlib
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.formats.gguf_file import GgufFile, IncompleteHeaderError
from minicpm_runtime.formats.gguf_writer import TensorSource, write_gguf
from minicpm_runtime.formats.llama import MATRIX_TYPES, LlamaConfig
from support.standins import TINY, tiny_model


def string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def tensor(name="w", shape=(32,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def header(*entries, tensors=0, keys=0, version=3):
    return (b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + b"".join(entries)).ljust(400, b"\0")


def test_agrees_with_the_gguf_package(tmp_path):
    path = tiny_model(tmp_path / "m.gguf", MATRIX_TYPES)
    ours, theirs = GgufFile.open(path), gguf.GGUFReader(path)
    assert ours.metadata == {key: field.contents() for key, field in theirs.fields.items() if "GGUF." not in key}
    assert list(ours.tensors) == [each.name for each in theirs.tensors]
    for each in theirs.tensors:
        info = ours.tensors[each.name]
        assert (info.type, info.shape, info.offset) == (each.tensor_type.name, (*each.shape[::-1],), each.data_offset)
        assert ours.read(each.name).tobytes() == each.data.tobytes()
    assert np.array_equal(ours.read("output.weight", 7, 5), ours.read("output.weight")[7:12])
    assert len(ours.read("output.weight", 1020, 100)) == 4


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not a GGUF file"),
        (b"<!doctype html>", "not a GGUF file"),
        (header(version=1), "version 1"),
        (header(struct.pack("<Q", 40_000_000_000), keys=1), "cut off or corrupt"),
        (header(keys=1 << 40), "declares"),
        (header(tensors=1 << 40), "declares"),
        (header(string("a"), struct.pack("<IIQ", 9, 8, 1 << 50), keys=1), "past the limit"),
        (header(string("a"), struct.pack("<IIQ", 9, 10, 3_000_000), keys=1), "cut off"),
        (header(string("a"), struct.pack("<IIQ", 9, 9, 1), keys=1), "unsupported type 9"),
        (header(string("general.alignment"), struct.pack("<II", 4, 0), keys=1), "alignment"),
        (header(tensor(shape=(1 << 30, 1 << 30)), tensors=1), "tensor 'w' runs to byte"),
        (header(tensor(offset=1 << 60), tensors=1), "tensor 'w' runs to byte"),
        (header(tensor(shape=(32, 0)), tensors=1), "zero dimension"),
        (header(tensor(shape=(1,) * 5), tensors=1), "5 dimensions"),
        (header(tensor(kind=12), tensors=1), "not whole Q4_K blocks"),
        (header(tensor(kind=999), tensors=1), "unknown type 999"),
        (header(tensor("a"), tensor("b", offset=32), tensors=2), "overlap"),
        (header(tensor(), tensor(offset=128), tensors=2), "twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_gets_a_named_error_with_little_memory(tmp_path, data, reason):
    (path := tmp_path / "m.gguf").write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(ModelFileError, match=reason):
            GgufFile.open(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_damage_to_a_header_raises_nothing_but_our_error(tmp_path):
    path = tiny_model(tmp_path / "m.gguf", "Q8_0", vocab=290, layers=1, template="x")
    data, random = path.read_bytes(), np.random.default_rng(0)
    length = GgufFile.open(path).tensors["output.weight"].offset
    accepted = 0
    for _ in range(1000):
        damaged = bytearray(data[:length])
        damaged[random.integers(length)] = random.choice([0, 1, 8, 9, 255, random.integers(256)])
        with contextlib.suppress(ModelFileError):
            LlamaConfig.from_gguf(GgufFile.from_prefix(bytes(damaged), len(data), "m"))
            accepted += 1
    assert 0 < accepted < 1000


def test_a_prefix_gives_the_header_or_asks_for_more(own_file):
    data, whole = own_file.read_bytes(), GgufFile.open(own_file)
    assert GgufFile.from_prefix(data[:40_000], len(data), "m").tensors == whole.tensors
    for length in 0, 10, *range(5000, 5020):
        with pytest.raises(IncompleteHeaderError):
            GgufFile.from_prefix(data[:length], len(data), "m")


def test_a_file_swapped_after_opening_is_not_read(own_file, tmp_path):
    file = GgufFile.open(own_file)
    tiny_model(tmp_path / "other.gguf", "Q8_0", seed=1).replace(own_file)
    with pytest.raises(ModelFileError, match="changed while"):
        file.read("output.weight")


@pytest.mark.parametrize("shape", [{}, {"tied_output": True}, {"hidden": 192, "heads": 6, "head_size": 128}])
def test_the_config_comes_back_from_the_file(tmp_path, shape):
    shape = shape | {"norm_epsilon": 2**-20}
    file = GgufFile.open(tiny_model(tmp_path / "m.gguf", **shape))
    assert LlamaConfig.from_gguf(file) == LlamaConfig(**TINY | shape)


@pytest.mark.parametrize(
    ("metadata", "tensors", "reason"),
    [
        ({"general.architecture": "qwen3"}, {}, "architecture 'qwen3'"),
        ({"llama.expert_count": 8}, {}, "experts"),
        ({"split.count": 3}, {}, "split model"),
        ({"llama.rope.scaling.type": "yarn"}, {}, "RoPE scaling .'yarn'"),
        ({"llama.rope.scaling.factor": 4.0}, {}, "RoPE scaling .'linear'"),
        ({"llama.rope.dimension_count": 32}, {}, "partial rotation"),
        ({"llama.attention.key_length": 96}, {}, "head size of 96"),
        ({"llama.feed_forward_length": 500}, {}, "width of 500"),
        ({"llama.block_count": 4_000_000_000}, {}, "4,000,000,000 layers"),
        ({"llama.attention.head_count": "four"}, {}, "head_count is 'four'"),
        ({"llama.rope.freq_base": float("nan")}, {}, "freq_base is nan"),
        ({"tokenizer.ggml.tokens": ["a"]}, {}, "1 tokens but 1,024 embeddings"),
        ({}, {"rope_freqs.weight": ("F32", (32,))}, "rope_freqs"),
        ({}, {"blk.0.attn_q.bias": ("F32", (256,))}, "biases"),
        ({}, {"blk.0.attn_q_norm.weight": ("F32", (64,))}, "attn_q_norm"),
        ({}, {"blk.1.ffn_up.weight": None}, "ffn_up.weight is missing"),
        ({}, {"blk.1.ffn_up.weight": ("F32", (256, 512))}, "has the shape"),
        *(({}, {"output.weight": (kind, (1024, 256))}, f"as {kind}") for kind in ("BF16", "Q4_0", "Q3_K", "IQ4_XS")),
    ],
)
def test_what_the_engine_lacks_is_refused_by_name(own_file, tmp_path, metadata, tensors, reason):
    file = GgufFile.open(own_file)
    layout = {name: (info.type, info.shape) for name, info in file.tensors.items()} | tensors
    sources = [
        TensorSource(name, *each, [np.zeros(gguf.quant_shape_to_byte_shape(each[1], kind_of(each[0])), np.uint8)])
        for name, each in layout.items()
        if each
    ]
    write_gguf(tmp_path / "m.gguf", file.metadata | metadata, sources)
    with pytest.raises(ModelFileError, match=reason):
        LlamaConfig.from_gguf(GgufFile.open(tmp_path / "m.gguf"))


def kind_of(name):
    return gguf.GGMLQuantizationType[name]
