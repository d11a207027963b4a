"""Tiny encoders: stand-ins as GGUF files, and checkpoints that transformers itself initialises and saves."""

import json
from pathlib import Path

from standin.encoders import LABELS, bpe_tokenizer, wordpiece_tokenizer, write_standin_encoder

VOCAB = 512
PROSE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text("utf-8")


def tiny_embedder(path, **shape):
    tiny = {"layers": 1, "hidden": 64, "ffn": 64, "heads": 2, "vocab": VOCAB}
    return write_standin_encoder("all-minilm-l6-v2", path, **tiny | shape)


def tiny_detector(path, **shape):
    tiny = {"layers": 1, "hidden": 128, "ffn": 128, "heads": 2, "head_size": 32, "vocab": VOCAB, "experts": 4}
    return write_standin_encoder("privacy-filter", path, **tiny | {"used_experts": 1, "band": 8} | shape)


def bert_checkpoint(folder, pooling="mean_tokens", normalize=True, **settings):
    """Saves a sentence-transformers checkpoint with a window of 100 tokens, and returns transformers' model."""
    from transformers import BertConfig, BertModel

    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = _saved(folder, BertModel, BertConfig(vocab_size=VOCAB, **shape | settings), wordpiece_tokenizer(VOCAB))
    kinds = ["Transformer", "Pooling", *["Normalize"] * normalize]
    files = {
        "modules.json": [{"path": f"{index}_{kind}", "type": f"models.{kind}"} for index, kind in enumerate(kinds)],
        "sentence_bert_config.json": {"max_seq_length": 100},
        "1_Pooling/config.json": {"pooling_mode_max_tokens": False, f"pooling_mode_{pooling}": True},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return model


def filter_checkpoint(folder):
    from transformers import OpenAIPrivacyFilterConfig, OpenAIPrivacyFilterForTokenClassification

    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_local_experts": 8}
    attention = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "sliding_window": 10}
    tokens = {"vocab_size": VOCAB, "pad_token_id": 0, "eos_token_id": 0, "id2label": dict(enumerate(LABELS))}
    config = OpenAIPrivacyFilterConfig(**shape, **attention, **tokens, swiglu_limit=1.0)
    return _saved(folder, OpenAIPrivacyFilterForTokenClassification, config, bpe_tokenizer(VOCAB))


def _saved(folder, model_class, config, tokenizer):
    """Gives every parameter, biases and norms too, values that matter and that Q8_0 and F16 hold exactly."""
    import torch

    torch.manual_seed(0)
    model = model_class(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        steps = torch.randint(-126, 127, weight.shape)
        if weight.dim() > 1:  # each block of 32 inputs gets a largest step of 127
            steps[:, ::32] = 127 * steps[:, ::32].sign().clamp(max=0).mul(2).add(1)
        weight.copy_(steps / (64 if "sinks" in name else 1024) + name.lower().endswith("norm.weight"))
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(tokenizer, "utf-8")
    return model
