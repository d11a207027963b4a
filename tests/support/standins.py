"""Small random models for tests, and the reference that holds a GGUF file's weights in transformers."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gguf

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.llama import LlamaConfig
from standin.model import q4_k_m_mix, write_random_model

TINY = {
    "layers": 2,
    "hidden": 256,
    "ffn": 512,
    "heads": 4,
    "kv_heads": 2,
    "head_size": 64,
    "vocab": 1024,
    "context_window": 4096,
    "rope_base": 5e6,
    "norm_epsilon": 1e-6,
    "tied_output": False,
}
REFERENCE_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def tiny_model(path, types="F32", *, template=None, metadata=None, massive_residual=False, seed=0, **shape):
    """Writes a model with MiniCPM5's special tokens to `path`, and returns the path.

    `types` is one tensor type, "Q4_K_M", a list of types to cycle through, or a function from tensor name to type.
    `shape` overrides TINY. K-quants need hidden, ffn and heads * head_size to be multiples of 256.
    """
    config = LlamaConfig(**TINY | shape)
    if types == "Q4_K_M":
        types = q4_k_m_mix(config.layers)
    elif not callable(types):
        matrices = [name for name, dimensions in config.tensor_shapes().items() if len(dimensions) == 2]
        types = dict(zip(matrices, itertools.cycle([types] if isinstance(types, str) else types))).get
    path = Path(path)
    write_random_model(
        path, config, types, template=template, metadata=metadata, massive_residual=massive_residual, seed=seed
    )
    return path


def dequantised(file, name):
    """A tensor as float32, with its rows in the file's order."""
    tensor = file.tensors[name]
    return gguf.dequantize(file.read(name), gguf.GGMLQuantizationType[tensor.type]).reshape(tensor.shape)


def reference_model(gguf_path, device="cpu", dtype=None):
    """A LlamaForCausalLM with the file's weights as `gguf` dequantises them. `dtype` defaults to float32."""
    import torch
    import transformers

    file = GgufFile.open(gguf_path)
    shape = LlamaConfig.from_gguf(file)
    config = transformers.LlamaConfig(
        vocab_size=shape.vocab,
        hidden_size=shape.hidden,
        intermediate_size=shape.ffn,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads if shape.hidden % shape.heads == 0 else 1,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_size,
        max_position_embeddings=shape.context_window,
        rms_norm_eps=shape.norm_epsilon,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_base},
        tie_word_embeddings=False,
        bos_token_id=file.metadata.get("tokenizer.ggml.bos_token_id"),
        eos_token_id=None,
    )
    config.num_attention_heads = shape.heads  # the constructor alone insists that heads divide the hidden size
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)

    with ThreadPoolExecutor() as pool:
        tensors = dict(zip(file.tensors, pool.map(partial(dequantised, file), file.tensors), strict=True))
    weights = {}
    for name in file.tensors:
        *block, part, _ = name.split(".")
        weight = torch.from_numpy(tensors.pop(name)).to(device, dtype or torch.float32)
        if part in ("attn_q", "attn_k"):  # GGUF interleaves the two halves of each head
            weight = weight.view(-1, shape.head_size // 2, 2, shape.hidden).transpose(1, 2).reshape(weight.shape)
        weights[(f"model.layers.{block[1]}." if block else "") + f"{REFERENCE_NAMES[part]}.weight"] = weight
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    model.load_state_dict(weights, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    return model.eval().requires_grad_(False)
