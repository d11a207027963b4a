"""Small random models with the layers of MiniCPM-V's language model, and their reference in transformers."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.hybrid import CONVOLUTION_TAPS, DELTA_SIZE, HybridConfig
from standin.model import write_random_model
from support.standins import REFERENCE_NAMES, TINY, dequantised

TINY_HYBRID = TINY | {"rope_base": 1e7, "tied_output": True, "attention_interval": 2, "delta_heads": 2}
NAMES = {f"{name}.weight": f"{theirs.removeprefix('model.')}.weight" for name, theirs in REFERENCE_NAMES.items()} | {
    "post_attention_norm.weight": "post_attention_layernorm.weight",
    "attn_q_norm.weight": "self_attn.q_norm.weight",
    "attn_k_norm.weight": "self_attn.k_norm.weight",
    "attn_qkv.weight": "linear_attn.in_proj_qkv.weight",
    "attn_gate.weight": "linear_attn.in_proj_z.weight",
    "ssm_alpha.weight": "linear_attn.in_proj_a.weight",
    "ssm_beta.weight": "linear_attn.in_proj_b.weight",
    "ssm_conv1d.weight": "linear_attn.conv1d.weight",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm.weight": "linear_attn.norm.weight",
    "ssm_out.weight": "linear_attn.out_proj.weight",
}


def tiny_hybrid(path, types="F32", *, template=None, metadata=None, seed=0, **shape):
    """Writes a model with MiniCPM-V's special tokens. `types` is one type or a list to cycle through."""
    cycle = itertools.cycle([types] if isinstance(types, str) else types)
    config = HybridConfig(**TINY_HYBRID | shape)
    write_random_model(Path(path), config, lambda _: next(cycle), template=template, metadata=metadata, seed=seed)
    return Path(path)


def hybrid_text_config(path):
    import transformers

    shape = HybridConfig.from_gguf(GgufFile.open(path))
    sections = shape.gguf_metadata()["qwen35.rope.dimension_sections"][:3]
    rope = {"rope_type": "default", "rope_theta": shape.rope_base, "partial_rotary_factor": 0.25}
    return transformers.Qwen3_5TextConfig(
        vocab_size=shape.vocab,
        hidden_size=shape.hidden,
        intermediate_size=shape.ffn,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_size,
        max_position_embeddings=shape.context_window,
        rms_norm_eps=shape.norm_epsilon,
        rope_parameters=rope | {"mrope_section": sections},
        layer_types=["full_attention" if shape.attends(index) else "linear_attention" for index in range(shape.layers)],
        linear_conv_kernel_dim=CONVOLUTION_TAPS,
        linear_key_head_dim=DELTA_SIZE,
        linear_value_head_dim=DELTA_SIZE,
        linear_num_key_heads=shape.delta_heads,
        linear_num_value_heads=shape.delta_heads,
        tie_word_embeddings=False,
    )


def hybrid_weights(path, device="cpu"):
    """The state dict of a Qwen3_5TextModel, with `lm_head.weight`. It undoes what llama.cpp's converter does."""
    import torch

    file = GgufFile.open(path)
    with ThreadPoolExecutor() as pool:
        tensors = dict(zip(file.tensors, pool.map(partial(dequantised, file), file.tensors), strict=True))
    weights = {}
    for name in file.tensors:
        weight = torch.from_numpy(tensors.pop(name)).to(device)
        _, layer, part = name.split(".", 2) if name.startswith("blk.") else ("", "", name)
        if part.endswith("_norm.weight") and part != "ssm_norm.weight":
            weight = weight - 1
        elif part == "ssm_a":
            weight = (-weight).log()
        elif part == "ssm_conv1d.weight":
            weight = weight[:, None]
        weights[(f"layers.{layer}." if layer else "") + NAMES[part]] = weight
    return {"lm_head.weight": weights["embed_tokens.weight"]} | weights


def reference_hybrid(path, device="cpu"):
    """A Qwen3_5ForCausalLM in float32, with the file's weights as `gguf` dequantises them."""
    import torch
    import transformers

    config = hybrid_text_config(path)
    with torch.device("meta"):
        model = transformers.Qwen3_5ForCausalLM(config)
    weights = hybrid_weights(path, device)
    head = {"lm_head.weight": weights.pop("lm_head.weight")}
    model.load_state_dict(head | {f"model.{name}": weight for name, weight in weights.items()}, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    return model.eval().requires_grad_(False)
