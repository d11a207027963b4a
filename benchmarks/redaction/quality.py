"""Measures recall and false masks: `python benchmarks/redaction/quality.py DATA MASKER`.

DATA is a folder with pii-synthetic.jsonl and pii-wnut.jsonl, whose rows have `text` and `spans` of [start, end, kind].
MASKER is `patterns`, `engine` (the patterns and `privacy-filter`, as by default), `reference` (the same, with the model
in transformers) or `presidio` (which needs presidio-analyzer and spaCy's en_core_web_lg).
The rules were fitted to half 0 of each set, so half 1 is reported.
"""

import argparse
import asyncio
import functools
import pickle
import re
from itertools import accumulate
from pathlib import Path

import people
from cases import cases
from workloads import code_sample

from minicpm_runtime.core.conversation import Message, Request, Text
from minicpm_runtime.core.encoding import DetectedToken, DetectRequest
from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.home import home
from minicpm_runtime.gateway.redaction.memory import ValueMemory
from minicpm_runtime.gateway.redaction.placeholders import PLACEHOLDER
from minicpm_runtime.gateway.redaction.redactor import Redactor
from minicpm_runtime.gateway.redaction.settings import RedactionSettings
from minicpm_runtime.manifests import DETECTOR_DEFAULT, MODELS
from minicpm_runtime.store.store import Store
from minicpm_runtime.worker.encoders.loader import load_encoder

CODE = "source code"
REFERENCE_BATCH_CHARS = 12_000
CODE_KB = 120
FILLINGS = 2
PRESIDIO_IGNORED = {"DATE_TIME", "NRP", "URL", "ORGANIZATION"}  # kinds that we do not set out to mask


def secrets(half):
    for seed in range(FILLINGS):
        for _, pieces in list(cases("new_forms", 2 * seed + half))[half::2]:
            edges = list(accumulate(map(len, pieces)))
            yield "".join(pieces), list(zip(edges[::2], edges[1::2], strict=False))


def sets(data, half, code_kb=CODE_KB):
    """Returns each set's texts, with the spans that must be masked."""
    labelled = {
        "secrets, new forms": secrets(half),
        "labelled ids": people.labelled_ids(half),
        "addresses, synthetic": people.public(data, "pii-synthetic.jsonl", "STREET_ADDRESS", half),
        "names, synthetic": people.public(data, "pii-synthetic.jsonl", "PERSON", half),
        "names, WNUT-17": people.public(data, "pii-wnut.jsonl", "person", half),
        "names, Chinese": people.chinese("name", half),
        "addresses, Chinese": people.chinese("address", half),
    }
    code = [(text, []) for text in code_sample(half, code_kb * 1000)]
    return {name: [row for row in rows if row[1]] for name, rows in labelled.items()} | {CODE: code}


class CachedDetector:
    """Runs a detector in this process. It can keep the answers in a file, since a CPU is slow."""

    def __init__(self, load, cache):
        self._load = functools.cache(load)
        self._cache = cache and Path(cache)
        self._answers = pickle.loads(self._cache.read_bytes()) if cache and self._cache.exists() else {}

    async def detect(self, texts, threshold):
        if unread := [text for text in texts if text not in self._answers]:
            self._answers.update(zip(unread, self._load()(unread, threshold), strict=True))
            if self._cache:
                self._cache.write_bytes(pickle.dumps(self._answers))
        return [self._answers[text] for text in texts]


def load_engine():
    encoder = load_encoder(Store(home()).pull(DETECTOR_DEFAULT).path, EngineOptions())
    return lambda texts, threshold: encoder.run(DetectRequest(texts, threshold)).spans


def load_reference():
    """Loads the published checkpoint in transformers, which on a CPU is far faster than a software adapter."""
    import torch
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    entry = MODELS[DETECTOR_DEFAULT]
    tokenizer = AutoTokenizer.from_pretrained(entry.repo, revision=entry.revision)
    model = AutoModelForTokenClassification.from_pretrained(
        entry.repo, revision=entry.revision, dtype=torch.float32, experts_implementation="eager"
    )
    labels = [model.config.id2label[index].removeprefix("B-") for index in range(1, model.config.num_labels, 4)]

    @torch.inference_mode()
    def detect(texts, threshold):
        size = max(REFERENCE_BATCH_CHARS // max(map(len, texts)), 1)
        for first in range(0, len(texts), size):
            batch = tokenizer(
                texts[first : first + size], padding=True, return_offsets_mapping=True, return_tensors="pt"
            )
            offsets = batch.pop("offset_mapping").tolist()
            best = model(**batch).logits.softmax(-1)[..., 1:].unflatten(-1, (-1, 4)).sum(-1).max(-1)
            for row in zip(offsets, best.indices.tolist(), (best.values * batch.attention_mask).tolist(), strict=True):
                yield [
                    DetectedToken(*at, labels[kind], chance)
                    for at, kind, chance in zip(*row, strict=True)
                    if chance >= threshold
                ]

    return detect


def ours(detector):
    """Returns a function that gives the masked spans of each text. No text gets help from the values of another."""
    settings = RedactionSettings(model=DETECTOR_DEFAULT if detector else "none")
    redactor = Redactor(settings, ValueMemory(), b"a key for measuring", detector=detector)

    def masked_spans(texts):
        model_findings = asyncio.run(redactor.ask_model(Request("model", [Message("user", [*map(Text, texts)])])))
        for text in texts:
            redactor.memory = ValueMemory()
            [masked] = redactor.redact(Request("model", [Message("user", [Text(text)])]), None, model_findings).texts()
            aligned = re.fullmatch("(.+?)".join(map(re.escape, PLACEHOLDER.split(masked))), text, re.DOTALL)
            yield aligned.regs[1:]

    return masked_spans


def presidio():
    from presidio_analyzer import AnalyzerEngine

    engine = AnalyzerEngine()

    def masked_spans(texts):
        for text in texts:
            found = engine.analyze(text, language="en")
            yield {(each.start, each.end) for each in found if each.entity_type not in PRESIDIO_IGNORED}

    return masked_spans


def report(name, rows, masked_spans, show):
    """Prints the share of spans whose letters and digits are all masked, or for code the number of masks."""
    hits, masks = [], 0
    for (text, wanted), spans in zip(rows, masked_spans([text for text, _ in rows]), strict=True):
        covered = {index for start, end in spans for index in range(start, end)}
        masks += len(spans)
        for start, end in wanted:
            hits.append(all(index in covered or not text[index].isalnum() for index in range(start, end)))
            if show and not hits[-1]:
                print(f"  missed {text[start:end]!r} in {text[max(start - 40, 0) : end + 20]!r}")
        for start, end in spans if show and name == CODE else ():
            print(f"  masked {text[start:end]!r} in {text[max(start - 40, 0) : end + 20]!r}")
    size = sum(len(text.encode()) for text, _ in rows) / 1000
    result = f"{sum(hits)} of {len(hits)}, {sum(hits) / len(hits):.1%}" if hits else f"{masks} masks in {size:.0f} KB"
    print(f"{name:24} {result}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("masker", choices=["patterns", "engine", "reference", "presidio"])
    parser.add_argument("--half", type=int, choices=[0, 1], default=1)
    parser.add_argument("--cache", help="a file for the model's answers")
    parser.add_argument("--code-kb", type=int, default=CODE_KB)
    parser.add_argument("--limit", type=int, help="the most texts to take from each set")
    parser.add_argument("--show", action="store_true", help="list each miss, and each mask in code")
    options = parser.parse_args()
    load = {"engine": load_engine, "reference": load_reference}.get(options.masker)
    masker = presidio() if options.masker == "presidio" else ours(load and CachedDetector(load, options.cache))
    for name, rows in sets(options.data, options.half, options.code_kb).items():
        report(name, rows[: options.limit], masker, options.show)
