import json
import random
from pathlib import Path

import pytest

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.tokenizer import Tokenizer, _sliced, pre_tokenizer
from minicpm_runtime.store.store import Store
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from support.replies import request, say, shared_text
from support.scripted_engine import standin_metadata

FRAGMENTS = [
    "a",
    "The",
    " the",
    "  ",
    " ",
    "\n",
    "\r\n",
    "\t",
    "1",
    "2024",
    "'s",
    "'LL",
    "é",
    "你好",
    "🙂",
    "_",
    "();",
    "٣",
]


@pytest.fixture(scope="module")
def smollm2(smollm2_135m):
    return ChatFormat(GgufFile.open(smollm2_135m).metadata)


@pytest.fixture(scope="module")
def reference(smollm2_135m_checkpoint):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(smollm2_135m_checkpoint)


def test_smollm2_text_matches_transformers(smollm2, reference):
    draw = random.Random(0)
    texts = ["".join(draw.choices(FRAGMENTS, k=12)) for _ in range(1000)] + [Path(json.__file__).read_text()]
    assert smollm2.tokenizer.encode_all(texts) == reference(texts, add_special_tokens=False).input_ids
    assert [smollm2.tokenizer.decode(smollm2.tokenizer.encode(text)) for text in texts] == texts


@pytest.mark.parametrize("system", [[], [("system", "Be brief.")]])
def test_smollm2_prompt_matches_transformers(smollm2, reference, system):
    turns = [*system, ("user", "Hi 你好"), ("assistant", "\nHello.\n"), ("user", " What is 12 + 30?")]
    expected = reference.apply_chat_template(
        [{"role": role, "content": text} for role, text in turns], add_generation_prompt=True, return_dict=False
    )
    assert smollm2.prompt(request([say(*turn) for turn in turns])).tokens == expected


@pytest.mark.parametrize("label", ["minicpm5", "qwen2", "qwen35", "llama-bpe", "smollm", "gpt-2"])
def test_long_text_is_sliced_only_between_words(label, monkeypatch):
    monkeypatch.setattr("minicpm_runtime.formats.tokenizer._SLICE_CHARACTERS", 1)
    text = "".join(random.Random(0).choices([*FRAGMENTS, *",.:'+/=，。、я\u0301"], k=5000))
    slices, split = list(_sliced(text)), pre_tokenizer(label).pre_tokenize_str
    assert len(slices) > 400
    assert [word for part in slices for word, _ in split(part)] == [word for word, _ in split(text)]


def test_minicpm5_keeps_blanks_before_a_digit_together():
    def pieces(label):
        return [piece for piece, _ in pre_tokenizer(label).pre_tokenize_str("a  1234")]

    assert pieces("minicpm5") == ["a", "ĠĠ", "123", "4"]
    assert pieces("llama-bpe") == ["a", "Ġ", "Ġ", "123", "4"]


@pytest.mark.parametrize(
    ("label", "size", "count"), [("minicpm5", 1024, 3), ("llama-bpe", 130_560, 3), ("llama-bpe", 1024, 4)]
)
def test_the_published_1b_is_split_as_minicpm5_whatever_its_label(label, size, count):
    small = standin_metadata()
    padding = range(size - 1024)
    metadata = small | {
        "tokenizer.ggml.pre": label,
        "tokenizer.ggml.tokens": small["tokenizer.ggml.tokens"] + [f"pad{index}" for index in padding],
        "tokenizer.ggml.token_type": small["tokenizer.ggml.token_type"] + [1] * len(padding),
    }
    assert len(Tokenizer(metadata).encode("a  1")) == count


@pytest.mark.parametrize("label", ["minicpm5", "llama-bpe", "smollm", "qwen2", "gpt-2"])
def test_text_never_yields_a_control_token(label):
    tokenizer = Tokenizer(standin_metadata() | {"tokenizer.ggml.pre": label})
    for text in tokenizer.controls:
        tokens = tokenizer.encode(text)
        assert set(tokens).isdisjoint(tokenizer.controls.values())
        assert tokenizer.decode(tokens) == text


def test_half_a_surrogate_pair_is_replaced():
    tokenizer = Tokenizer(standin_metadata())
    assert tokenizer.decode(tokenizer.encode("a\ud83db")) == "a\ufffdb"


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("pre", "tekken", "'tekken' is not supported"),
        ("model", "llama", "tokenizer is 'llama'"),
        ("tokens", 7, "malformed"),
        ("token_type", [1], "do not fit"),
        ("eos_token_id", 5000, "do not fit"),
    ],
)
def test_other_tokenizers_are_refused_by_name(key, value, reason):
    with pytest.raises(ModelFileError, match=reason):
        Tokenizer(standin_metadata() | {f"tokenizer.ggml.{key}": value})


@pytest.mark.parametrize(
    "name", [f"minicpm5-{size}@{kind}" for size in ("1b", "2b") for kind in ("f16", "q8_0", "q4_k_m")]
)
def test_published_files_give_the_known_tokens(model_cache, name):
    vectors = json.loads(shared_text("vectors.json"))
    if not Store(model_cache).is_stored(name):
        pytest.skip(f"{name} has not been pulled into {model_cache}")
    chat = ChatFormat(GgufFile.open(Store(model_cache).verify(name).path).metadata)
    assert {1, 130072, 130073} <= chat.stop_ids
    for vector in vectors["encode"]:
        assert chat.template.encode(chat.template.mark(vector["text"])) == vector["ids"], vector["text"]
        assert chat.tokenizer.decode(vector["ids"]) == vector["text"]
        if "ids_special_as_text" in vector and "<think>" not in vector["text"]:  # here those tags stay text too
            assert chat.tokenizer.encode(vector["text"]) == vector["ids_special_as_text"]


def test_a_token_too_long_for_grammars_is_left_out_of_them():
    metadata = dict(standin_metadata())
    metadata["tokenizer.ggml.tokens"] = [*metadata["tokenizer.ggml.tokens"], "x" * 1023, "x" * 1025]
    metadata["tokenizer.ggml.token_type"] = [*metadata["tokenizer.ggml.token_type"], 1, 1]
    chat = ChatFormat(metadata)
    accepted = [chat.grammars.new_matcher("start: /x+/").accept(chat.tokenizer.size - back) for back in (2, 1)]
    assert accepted == [True, False]
