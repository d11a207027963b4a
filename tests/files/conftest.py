import json
import subprocess

import numpy as np
import pytest
from huggingface_hub import constants, get_session
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.manifests import MODELS
from minicpm_runtime.store import download
from minicpm_runtime.store.store import Store
from support.hub import running_hub
from support.standins import reference_model, tiny_model

MINICPM5_SPLITS = [
    r"\p{N}{1,3}",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}+| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MINICPM_RUNTIME_HOME", str(tmp_path / "home"))
    return Store()


@pytest.fixture
def own_file(tmp_path):
    return tiny_model(tmp_path / "my model.gguf", "Q8_0")


def stay_on_loopback(request):
    assert request.url.host == "127.0.0.1"


@pytest.fixture
def hub(own_file, monkeypatch):
    """A hub that holds model.gguf, which the manifest pins as `pinned`."""
    with running_hub(files={"model.gguf": own_file.read_bytes()}) as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setitem(get_session().event_hooks, "request", [stay_on_loopback])
        monkeypatch.setattr(download, "RETRY_DELAYS", (0, 0))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", "hf_CANARY")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setitem(MODELS, "pinned", hub.entry("model.gguf"))
        yield hub


@pytest.fixture
def make_checkpoint(tmp_path):
    """Saves a small fine-tune of MiniCPM5's kind with transformers. Gives its folder and the model."""

    def make(dtype="bfloat16", shard_size="1GB", **shape):
        import torch

        source = tiny_model(tmp_path / "source.gguf", **{"hidden": 192, "heads": 4, "head_size": 128} | shape)
        model = reference_model(source, dtype=getattr(torch, dtype))
        model.config.tie_word_embeddings = shape.get("tied_output", False)
        model.tie_weights()
        metadata = GgufFile.open(source).metadata
        tokens = metadata["tokenizer.ggml.tokens"]
        model.generation_config.update(eos_token_id=[1, tokens.index("<|im_end|>")], do_sample=True, temperature=0.9)
        folder = tmp_path / "fine tune"
        model.save_pretrained(folder, max_shard_size=shard_size)
        merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
        tokenizer = Tokenizer(models.BPE({text: index for index, text in enumerate(tokens)}, merges))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in MINICPM5_SPLITS]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
        tokenizer.decoder = decoders.ByteLevel()
        kinds = zip(tokens, metadata["tokenizer.ggml.token_type"], strict=True)
        tokenizer.add_tokens([AddedToken(text, special=kind == 3) for text, kind in kinds if kind != 1])
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (folder / "chat_template.jinja").write_text(metadata["tokenizer.chat_template"])
        return folder, model

    return make


@pytest.fixture
def llama_logits(llama_cpp, tmp_path):
    """Gives llama.cpp's tokens for a prompt, and its logits after them."""

    def run(path, prompt, *options):
        command = [llama_cpp("llama-debug"), "-m", path, "-p", prompt, "-t", "1", "-dev", "none", *options]
        subprocess.run([*command, "--save-logits", "--logits-output-dir", tmp_path], capture_output=True, check=True)
        stem = tmp_path / f"llamacpp-{path.stem}"
        return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)

    return run
