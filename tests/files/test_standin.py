import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.llama import MATRIX_TYPES, LlamaConfig
from minicpm_runtime.formats.tokenizer import Tokenizer
from minicpm_runtime.manifests import MODELS
from standin import model as standin
from standin.vocabulary import FULL_SIZE, vocabulary_metadata
from support.standins import dequantised, reference_model, tiny_model

ROOT = Path(__file__).parents[2]
PUBLISHED = ROOT.parent / "shared/models/text"
HEADER_BYTES = {"1b": 5_135_744, "2b": 5_145_568}  # of the published files


def published(name):
    if not PUBLISHED.exists():
        pytest.skip("the published headers are not here")
    return json.loads((PUBLISHED / name).read_text())


def planned(name, monkeypatch):
    """A full-size stand-in's metadata and tensors, without the gigabytes."""
    plans = []
    monkeypatch.setattr(standin, "write_gguf", lambda path, *plan: plans.append(plan))
    standin.write_standin(name, Path())
    return plans[0]


def size_of(tensor):
    return standin.random_rows(np.random.default_rng(), tensor.type, 1, tensor.shape[-1], 1).size * int(
        np.prod(tensor.shape[:-1])
    )


@pytest.mark.parametrize("name", [name for name in MODELS if name.startswith("minicpm5")])
def test_tensors_add_up_to_the_pinned_size(name, monkeypatch):
    _, tensors = planned(name, monkeypatch)
    assert HEADER_BYTES[name[9:11]] + sum(map(size_of, tensors)) == MODELS[name].size


@pytest.mark.parametrize("size", ["1B", "2B"])
def test_the_layout_is_the_published_one(size, monkeypatch):
    expected = published(f"gguf-header-{size}-Q4_K_M.json")
    metadata, tensors = planned(f"minicpm5-{size.lower()}@q4_k_m", monkeypatch)
    assert [(each.name, [*each.shape[::-1]], each.type) for each in tensors] == [
        (each["name"], each["ne"], each["type"]) for each in expected["tensors"]
    ]
    wanted = expected["metadata"] | {"tokenizer.ggml.pre": "llama-bpe"}
    del wanted["tokenizer.chat_template"]
    assert {key: metadata[key] for key in wanted} == pytest.approx(wanted)


def test_added_tokens_have_their_published_ids_and_types():
    metadata = vocabulary_metadata(FULL_SIZE)
    tokens, types = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    assert {str(index): (tokens[index], kind == 3) for index, kind in enumerate(types) if kind != 1} == {
        index: (token["content"], token["special"])
        for index, token in published("tokenizer_config-1B.json")["added_tokens_decoder"].items()
    }


def test_the_vocabulary_behaves_like_a_real_one():
    metadata = vocabulary_metadata(FULL_SIZE)
    assert len(set(metadata["tokenizer.ggml.tokens"])) == FULL_SIZE
    assert len(metadata["tokenizer.ggml.merges"]) == 129_794
    tokenizer = Tokenizer(metadata)
    assert tokenizer.encode_all(["!", "\n", " ", "\n\n", "user"]) == [[22], [220], [242], [130063], [8448]]
    for source in Path(np.__file__).parent / "lib/_npyio_impl.py", Path(pytest.__file__).parents[1] / "_pytest/main.py":
        text = source.read_text()
        assert tokenizer.decode(ids := tokenizer.encode(text)) == text
        assert 3.4 < len(text.encode()) / len(ids) < 5
    assert tokenizer.decode(list(range(FULL_SIZE))).count("\ufffd") < FULL_SIZE / 100


@pytest.mark.parametrize("kind", MATRIX_TYPES)
def test_weights_are_seeded_centred_and_scaled_to_the_width(tmp_path, kind):
    path = tiny_model(tmp_path / "a.gguf", kind)
    weights = dequantised(GgufFile.open(path), "output.weight") * 16
    assert abs(weights.mean()) < 0.03
    assert weights.std() == pytest.approx(1, rel=0.1)
    assert path.read_bytes() == tiny_model(tmp_path / "b.gguf", kind).read_bytes()
    assert path.read_bytes() != tiny_model(tmp_path / "b.gguf", kind, seed=1).read_bytes()


def test_the_massive_residual_is_at_position_0_alone(tmp_path):
    import torch

    model = reference_model(tiny_model(tmp_path / "m.gguf", "Q4_K_M", massive_residual=True))
    residual = model(torch.tensor([[0, 300, 400]]), output_hidden_states=True).hidden_states[1][0].abs()
    assert residual[0].max() > 2000
    assert residual[1:].max() < 20


@pytest.mark.parametrize("types", ["F32", "Q4_K_M"])
def test_llama_cpp_scores_a_stand_in_as_the_reference_does(tmp_path, llama_logits, types):
    import torch

    path = tiny_model(tmp_path / "m.gguf", types, head_size=128)
    prompt = "<s><|im_start|>user\nWhich of these modules defines the function that parses a date?"
    tokens, logits = llama_logits(path, prompt)
    expected = reference_model(path)(torch.tensor([tokens])).logits[0, -1].numpy()
    # Logits have a spread of 1. llama.cpp rounds its cache to f16, and its activations to 8 bits for K-quants.
    np.testing.assert_allclose(logits, expected, atol=0.01 if types == "F32" else 0.15)


def test_the_script_runs_from_a_bare_checkout(tmp_path):
    for folder in "minicpm_runtime", "tests/standin", "scripts":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "template").write_text("{{ messages }}")
    # Without site.py no editable install is found.
    command = [sys.executable, "-S", tmp_path / "scripts/standin"]
    options = {"env": {"PYTHONPATH": str(Path(np.__file__).parents[1])}, "cwd": tmp_path, "capture_output": True}
    subprocess.run(
        [*command, "minicpm5-1b@q4_k_m", "a/b", "--layers", "1", "--template", "template"], check=True, **options
    )
    file = GgufFile.open(tmp_path / "a/b/model.gguf")
    assert LlamaConfig.from_gguf(file).layers == 1
    assert file.metadata["tokenizer.chat_template"] == "{{ messages }}"
    assert file.metadata["tokenizer.ggml.merges"] == vocabulary_metadata(FULL_SIZE)["tokenizer.ggml.merges"]
    file.path.unlink()

    refused = subprocess.run([*command, "minicpm5-2b", "a"], **options)
    assert refused.returncode == 1
    assert refused.stderr.startswith(b"There is no stand-in for minicpm5-2b")
