import json
import re
import subprocess
import tracemalloc

import numpy as np
import pytest
from tokenizers import Tokenizer as ReferenceTokenizer

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.formats.checkpoint import Checkpoint
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.tokenizer import Tokenizer
from support.standins import reference_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors_torch = pytest.importorskip("safetensors.torch")

TEXT = "We'LL add  12345 to a  1.5;\n\n\tdef f(x):\n        return 'é 你好 🙂'  \n"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    weights = safetensors_torch.load_file(folder / "model.safetensors")
    change(weights)
    safetensors_torch.save_file(weights, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("dtype", "shard_size", "tied"), [("bfloat16", "500KB", False), ("float16", "1GB", True), ("float32", "2MB", False)]
)
def test_a_fine_tune_keeps_its_weights_tokens_and_settings(store, make_checkpoint, dtype, shard_size, tied):
    folder, original = make_checkpoint(dtype, shard_size, tied_output=tied)
    model = store.approve(folder, "tuned")
    expected = {name: weight.float() for name, weight in original.state_dict().items()}
    tolerance = 3e-8 if dtype == "bfloat16" else 0
    torch.testing.assert_close(reference_model(model.path).state_dict(), expected, rtol=0, atol=tolerance)

    file = GgufFile.open(model.path)
    assert ("output.weight" in file.tensors) != tied
    assert file.metadata["tokenizer.ggml.pre"] == "minicpm5"
    assert Tokenizer(file.metadata).encode(TEXT) == transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
    assert model.profile.stop_ids == (1, 1015)
    assert model.profile.sampling.temperature == 0.9


def test_llama_cpp_runs_a_fine_tune_as_transformers_does(store, make_checkpoint, llama_logits):
    folder, original = make_checkpoint()
    prompt = "Return the 12345th line of this file"
    # Build 9222 does not know the minicpm5 label. The two splits agree on this prompt.
    label = "tokenizer.ggml.pre=str:llama-bpe"
    tokens, logits = llama_logits(store.approve(folder, "tuned").path, prompt, "--override-kv", label)
    assert tokens == transformers.AutoTokenizer.from_pretrained(folder).encode(prompt)
    np.testing.assert_allclose(logits, original.float()(torch.tensor([tokens])).logits[0, -1].numpy(), atol=0.01)


def test_llama_cpp_tokenises_smollm2_as_its_tokenizer_json_does(smollm2_135m, smollm2_135m_checkpoint, llama_cpp):
    text = f"<|im_start|>user\n{TEXT}<|im_end|>"
    command = [llama_cpp("llama-tokenize"), "-m", smollm2_135m, "--stdin", "--ids", "--no-escape", "--log-disable"]
    ids = json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)
    assert ids == ReferenceTokenizer.from_file(str(smollm2_135m_checkpoint / "tokenizer.json")).encode(text).ids


def test_llama_cpp_continues_smollm2_as_transformers_does(smollm2_135m, smollm2_135m_checkpoint, llama_cpp):
    prompt = "The first five planets from the Sun are Mercury,"
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2_135m_checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2_135m_checkpoint, dtype=torch.float32)
    tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=8, do_sample=False)
    command = [llama_cpp("llama-simple"), "-m", smollm2_135m, "-ngl", "0", "-n", "8", prompt]
    assert subprocess.run(command, capture_output=True, check=True).stdout.decode().strip() == tokenizer.decode(
        tokens[0]
    )


def test_conversion_holds_a_few_rows_at_a_time(make_checkpoint, tmp_path):
    checkpoint = Checkpoint(make_checkpoint(layers=1, hidden=512, ffn=32768)[0])
    tracemalloc.start()
    try:
        checkpoint.convert(tmp_path / "out.gguf", lambda done: None)
        assert tracemalloc.get_traced_memory()[1] < 20e6 < 100e6 < checkpoint.size
    finally:
        tracemalloc.stop()


def test_older_layouts_give_the_same_tokenizer(make_checkpoint):
    folder, _ = make_checkpoint()
    expected = Checkpoint(folder).header.metadata | {"tokenizer.ggml.pre": "gpt-2"}
    tokenizer = ReferenceTokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.model.save(str(folder))
    added = {
        index: {"content": token.content, "special": token.special}
        for index, token in tokenizer.get_added_tokens_decoder().items()
    }
    templates = [{"name": "default", "template": (folder / "chat_template.jinja").read_text()}]
    edit(folder / "tokenizer_config.json", added_tokens_decoder=added, chat_template=templates, bos_token=None)
    (folder / "special_tokens_map.json").write_text('{"bos_token": {"content": "<s>"}}')
    edit(folder / "config.json", rope_parameters=None, rope_theta=5_000_000)
    (folder / "tokenizer.json").unlink()
    (folder / "chat_template.jinja").unlink()
    assert Checkpoint(folder).header.metadata == expected


def test_files_saved_on_windows_give_the_same_result(make_checkpoint):
    folder, _ = make_checkpoint()
    expected = Checkpoint(folder).header.metadata
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Checkpoint(folder).header.metadata == expected


def config(**changes):
    return lambda folder: edit(folder / "config.json", **changes)


def weight(name, value):
    return lambda folder: edit_weights(folder, lambda weights: weights.update({name: value}))


def tokenizer(**changes):
    return lambda folder: edit(folder / "tokenizer.json", **changes)


def rename(old, new):
    return lambda folder: (folder / old).rename(folder / new)


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


def missing_shard(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../outside.safetensors"}}')


REFUSALS = {
    "architecture 'Qwen2ForCausalLM'": config(model_type="qwen2", architectures=["Qwen2ForCausalLM"]),
    "RoPE scaling ('llama3')": config(rope_scaling={"rope_type": "llama3", "factor": 8}),
    "activation 'gelu'": config(hidden_act="gelu"),
    "quantization_config": config(quantization_config={"bits": 4}),
    "`$.hidden_size`": config(hidden_size="big"),
    "has the shape": config(intermediate_size=1024),
    "only 512 embeddings": config(vocab_size=512),
    "`$.vocab_size`": config(vocab_size=1 << 24),
    "surrogates not allowed": config(_name_or_path="\ud800"),
    "marks the parts of words": tokenizer(model={"type": "BPE", "continuing_subword_prefix": "##"}),
    "not valid JSON": write("config.json", "{"),
    "LoRA adapter": rename("config.json", "adapter_config.json"),
    "pickled weights": rename("model.safetensors", "pytorch_model.bin"),
    "lacks the shard": missing_shard,
    "cut off or corrupt": write("model.safetensors", "version https://git-lfs"),
    "biases": weight("model.layers.0.self_attn.q_proj.bias", torch.zeros(512)),
    "tensor 'score.weight'": weight("score.weight", torch.zeros(2)),
    "I8 weights": weight("lm_head.weight", torch.zeros(1024, 192, dtype=torch.int8)),
    "too large for F16": weight("lm_head.weight", torch.full((1024, 192), 1e6, dtype=torch.bfloat16)),
    "holds NaN": weight("model.norm.weight", torch.full((192,), np.nan)),
    "no lm_head.weight": lambda folder: edit_weights(folder, lambda weights: weights.pop("lm_head.weight")),
    "SentencePiece": rename("tokenizer.json", "tokenizer.model"),
    "is corrupt": write("tokenizer.json", "{}"),
    "pre-tokenizer other than": tokenizer(pre_tokenizer={"type": "Whitespace"}),
    "rewrites its text (Lowercase)": tokenizer(normalizer={"type": "Lowercase"}),
    "no chat template": rename("chat_template.jinja", "elsewhere"),
    "chat template is refused": write("chat_template.jinja", "{{ messages.__class__ }}"),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_an_unsupported_checkpoint_is_refused_by_name_and_leaves_nothing(store, make_checkpoint, reason):
    folder, _ = make_checkpoint()
    before = store.listing()
    REFUSALS[reason](folder)
    with pytest.raises(ModelFileError, match=re.escape(reason)):
        store.approve(folder, "tuned")
    assert store.listing() == before
