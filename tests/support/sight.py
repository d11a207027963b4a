"""Pictures, a tiny projector, and transformers' MiniCPM-V 4.6 as the reference for both."""

import base64
import io
import re
import struct
import zlib
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.projector import ProjectorConfig
from standin.projector import write_random_projector
from support.hybrids import tiny_hybrid

TINY_PROJECTOR = ProjectorConfig(layers=2, hidden=24, ffn=40, heads=2, merge_after=0, output=64)

_PUBLISHED_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RENAMES = [
    (r"v\.patch_embd", "vision_tower.embeddings.patch_embedding"),
    (r"v\.position_embd", "vision_tower.embeddings.position_embedding"),
    (r"v\.blk", "vision_tower.encoder.layers"),
    (r"v\.vit_merger", "vision_tower.vit_merger"),
    (r"v\.post_ln", "vision_tower.post_layernorm"),
    (r"^mm\.", "merger.mlp.0."),
    (r"ds_ln|input_norm", "pre_norm"),
    (r"\.(ds_ffn_)?up\.", ".linear_1."),
    (r"\.(ds_ffn_)?down\.", ".linear_2."),
    (r"ffn_up", "mlp.fc1"),
    (r"ffn_down", "mlp.fc2"),
    (r"\.ln(\d)", r".layer_norm\1"),
    (r"attn_(\w+)", r"self_attn.\1_proj"),
]


def picture(width, height, seed=0):
    """Smooth colours with noise on top, so that both a wrong place and a wrong filter show."""
    random = np.random.default_rng([seed, width, height])
    smooth = Image.fromarray(random.integers(0, 200, (5, 7, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(smooth) + random.integers(0, 56, (height, width, 3), np.uint8))


def encoded(image, format="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def png_declaring(width, height):
    data = encoded(Image.new("RGB", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def data_url(data, media_type="image/png"):
    data = encoded(data, compress_level=1) if isinstance(data, Image.Image) else data
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def reference_processor():
    from transformers.models.minicpmv4_6.image_processing_pil_minicpmv4_6 import MiniCPMV4_6ImageProcessorPil

    return MiniCPMV4_6ImageProcessorPil(image_mean=[0.5] * 3, image_std=[0.5] * 3)


def reference_vision(projector_path, language_model=None):
    """transformers' whole model, with the file's tower and, if one is given, that Qwen3.5 text model."""
    import torch
    from transformers import MiniCPMV4_6Config, MiniCPMV4_6ForConditionalGeneration

    file = GgufFile.open(projector_path)
    shape = ProjectorConfig.from_gguf(file)
    unused_text = {"model_type": "qwen3_5_text", "hidden_size": shape.output, "num_hidden_layers": 0, "vocab_size": 8}
    config = MiniCPMV4_6Config(
        text_config=unused_text,
        vision_config={
            "hidden_size": shape.hidden,
            "intermediate_size": shape.ffn,
            "num_hidden_layers": shape.layers,
            "num_attention_heads": shape.heads,
            "image_size": 980,
            "patch_size": 14,
        },
        insert_layer_id=shape.merge_after,
    )
    model = MiniCPMV4_6ForConditionalGeneration(config).eval()
    weights = {}
    for name, tensor in file.tensors.items():
        values = file.read(name).view("<f2" if tensor.type == "F16" else "<f4").reshape(tensor.shape)
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        weights[name] = torch.from_numpy(values.astype(np.float32))
    missing, unexpected = model.model.load_state_dict(weights, strict=False)
    assert not unexpected and all(name.startswith("language_model.") for name in missing), (missing, unexpected)
    if language_model:
        model.model.language_model, model.lm_head = language_model.model, language_model.lm_head
    return model


def reference_embeddings(model, image, max_slices=9, mode="16x"):
    """Views are cut as for 16x in both modes, as the release that the model shipped with does."""
    import torch

    inputs = reference_processor()([image], max_slice_nums=max_slices, return_tensors="pt")
    with torch.no_grad():
        found = model.get_image_features(inputs["pixel_values"], inputs["target_sizes"], downsample_mode=mode)
    return torch.cat(list(found.pooler_output)).numpy()


def video(levels, fps=5, format="mp4", codec="libx264", size=(64, 48), times_ms=None, **options):
    """Each frame is a picture, or one grey level so that it can be told which were picked."""
    import av

    stream = io.BytesIO()
    with av.open(stream, "w", format=format) as container:
        track = container.add_stream(codec, fps, options)
        track.cctx.width, track.cctx.height = size
        if times_ms:
            track.cctx.time_base = track.time_base = Fraction(1, 1000)
        for index, level in enumerate(levels):
            frame = av.VideoFrame.from_image(Image.new("RGB", size, (level,) * 3) if isinstance(level, int) else level)
            if times_ms:
                frame.pts, frame.time_base = times_ms[index], Fraction(1, 1000)
            container.mux(track.encode(frame))
        container.mux(track.encode())
    return stream.getvalue()


def tiny_pair(folder, template=None):
    """The paths of a tiny language model and its projector."""
    shape = {"hidden": 64, "ffn": 64, "heads": 2, "kv_heads": 1, "delta_heads": 1, "tied_output": False}
    write_random_projector(folder / "mmproj.gguf", TINY_PROJECTOR)
    return tiny_hybrid(folder / "model.gguf", template=template, context_window=8192, **shape), folder / "mmproj.gguf"


def published_template():
    """None where it is not at hand, which leaves the stand-in's own."""
    path = Path(__file__).parents[3] / "shared/models/vision/upstream/chat_template.jinja"
    return path.read_text("utf-8") if path.exists() else None


def reference_prompter(model_path, video_processor=None):
    """transformers' processor, on the file's vocabulary and template. Its video half needs torchvision."""
    import tokenizers
    from transformers import MiniCPMV4_6Processor, PreTrainedTokenizerFast

    metadata = GgufFile.open(model_path).metadata
    tokens, types, merges = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type", "merges"))
    vocabulary = {token: index for index, token in enumerate(tokens)}
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [tuple(merge.split(" ")) for merge in merges]))
    bpe.normalizer = tokenizers.normalizers.NFC()
    words = tokenizers.pre_tokenizers.Split(tokenizers.Regex(_PUBLISHED_SPLIT), "isolated")
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([words, as_bytes])
    bpe.add_special_tokens([token for token, kind in zip(tokens, types, strict=True) if kind != 1])
    named = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    for tag in "image", "slice", "image_id":
        named |= {f"{tag}_start_token": f"<{tag}>", f"{tag}_end_token": f"</{tag}>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, pad_token="<|endoftext|>", extra_special_tokens=named)
    tokenizer.chat_template = metadata["tokenizer.chat_template"]

    class WithoutVideo(MiniCPMV4_6Processor):
        def check_argument_for_proper_class(self, *_):
            pass

    return WithoutVideo(reference_processor(), video_processor or reference_processor(), tokenizer)
