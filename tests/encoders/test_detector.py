"""The privacy detector, against transformers."""

from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from minicpm_runtime.core.encoding import DetectRequest
from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.manifests import MODELS
from minicpm_runtime.store.store import Store
from minicpm_runtime.worker.encoders.loader import load_encoder
from standin.encoders import KINDS
from support.encoders import PROSE, filter_checkpoint, tiny_detector

CHECKED = EngineOptions(checked_shaders=True)
TOLERANCES = {"f32": 1e-3, "matrix cores": 0.02, "int8": 0.05, "software": 0.05}  # of log-probabilities
LETTER = """Dear Ms Okonkwo-Hale, your parcel goes to 48 Larch Hollow Road, Dunmore, PA 18512 on 3 March 2025.
Call Piotr Wisniewski on +44 7700 900123, or write to piotr.w@example.org. Account 4417-2290-1183.
export DB_PASSWORD='t7!Qm2#vLx90'  # 联系人：张伟，电话 13812345678
"""


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Transformers' model, its tokenizer, and the file that `approve` makes of them."""
    folder = tmp_path_factory.mktemp("filter")
    model = filter_checkpoint(folder)
    stored = Store(tmp_path_factory.mktemp("home")).approve(folder, "filter")
    assert stored.role == "detector"
    return model, Tokenizer.from_file(str(folder / "tokenizer.json")), stored.path


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return load_encoder(tiny_detector(tmp_path_factory.mktemp("tiny") / "model.gguf"), CHECKED)


def reference(model, tokenizer, text):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokenizer.encode(text).ids])).logits[0].float().softmax(-1).numpy()


def probabilities(detector, texts):
    windows = [each for batch in detector.probabilities(texts) for each in batch]
    parts = [[rows[window.labelled] for window, rows in windows if window.text == i] for i in range(len(texts))]
    return [np.concatenate(each) for each in parts]


def test_a_batch_of_texts_matches_transformers(converted, kernels):
    (model, tokenizer, path), (family, hardware) = converted, kernels
    texts = [PROSE[:250], "a", LETTER[:90]]
    detector = load_encoder(path, CHECKED, hardware=hardware)
    ours = np.concatenate(probabilities(detector, texts))
    errors = np.abs(np.log(ours / np.concatenate([reference(model, tokenizer, text) for text in texts]))).max(axis=1)
    # Rounded inputs can tip a near-tie between two experts, which moves that token further.
    assert np.quantile(errors, 1 if family == "f32" else 0.8) < TOLERANCES[family]


def test_a_span_is_a_token_with_the_summed_probability_of_its_kind(converted):
    model, tokenizer, path = converted
    by_kind = reference(model, tokenizer, LETTER)[:, 1:].reshape(-1, len(KINDS), 4).sum(axis=2)
    ranked = np.sort(by_kind.max(axis=1))
    threshold = float(ranked[-21:-19].mean())
    expected = [
        (*offsets, KINDS[row.argmax()], pytest.approx(row.max(), rel=0.05))
        for offsets, row in zip(tokenizer.encode(LETTER).offsets, by_kind, strict=True)
        if row.max() >= threshold
    ]
    empty, spans = load_encoder(path, CHECKED).run(DetectRequest(["", LETTER], threshold)).spans
    assert empty == [] and len(spans) == 20
    assert [(span.start, span.end, span.label, span.probability) for span in spans] == expected


def test_every_character_of_a_long_text_is_labelled_as_if_it_were_read_whole(detector):
    unit = "Grüße 🙂 from <|endoftext|> room 12.\n"
    [spans] = detector.run(DetectRequest([unit * 200], 0)).spans
    assert len(spans) > 2 * detector.context_window
    assert {index for span in spans for index in range(span.start, span.end)} == set(range(200 * len(unit)))
    repeats = np.log([span.probability for span in spans]).reshape(200, -1)[1:-1]
    assert np.abs(repeats - repeats[0]).max() < 0.05


def test_a_short_request_passes_a_long_one_which_can_be_cancelled(detector):
    detector.submit(1, DetectRequest([PROSE * 100]))
    assert detector.step() == []
    detector.submit(2, DetectRequest([LETTER], 0))
    assert detector.step() == [(2, detector.run(DetectRequest([LETTER], 0)))]
    detector.cancel(1)
    assert not detector.busy


@pytest.mark.slow
def test_the_published_weights_agree_with_transformers(model_cache):
    import torch
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForTokenClassification

    entry = MODELS["privacy-filter"]
    [folder] = {Path(hf_hub_download(entry.repo, pin.name, revision=entry.revision)).parent for pin in entry.files}
    model = AutoModelForTokenClassification.from_pretrained(folder, dtype=torch.float32)
    tokenizer, texts = Tokenizer.from_file(str(folder / "tokenizer.json")), [LETTER, PROSE[:1500] + LETTER]
    expected = np.concatenate([reference(model, tokenizer, text) for text in texts]).argmax(axis=1)
    detector = load_encoder(Store(model_cache).pull("privacy-filter").path, EngineOptions())
    labels = np.concatenate(probabilities(detector, texts)).argmax(axis=1)
    assert np.count_nonzero(expected) > 100
    assert (labels == expected).mean() >= 0.99
    assert detector.memory().peak_bytes < 1.6e9
