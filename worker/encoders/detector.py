"""The privacy detector: texts of any length in, labelled spans out."""

import time
from collections.abc import Generator, Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from minicpm_runtime.core.encoding import Detections, DetectRequest, Span
from minicpm_runtime.core.engine_options import AdapterInfo
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.formats.encoders import PrivacyFilterConfig
from minicpm_runtime.formats.tokenizer import sliced_batches
from minicpm_runtime.worker.encoders.encoder import Encoder
from minicpm_runtime.worker.encoders.spans import LabelledWindow, Window, add_spans
from minicpm_runtime.worker.gpu.encoder_runner import EncoderRunner

SAMPLE = "The nightly build failed again, so Maria Keller reran `make test -j8` and wrote up what she found. " * 10


class Detector(Encoder[DetectRequest, Detections]):
    """Reads a long text in windows that overlap, so that each token is labelled with context on both sides."""

    request_type = DetectRequest

    def __init__(
        self, runner: EncoderRunner, tokenizer: Tokenizer, adapter: AdapterInfo, config: PrivacyFilterConfig
    ) -> None:
        super().__init__(runner, tokenizer, adapter)
        self.kinds = config.kinds
        self._margin = min(config.band, self.context_window // 4)
        tokenizer.encode_special_tokens = True  # a text's "<|endoftext|>" is text

    def work(self, request: DetectRequest) -> Generator[None, None, Detections]:
        if not 0 < request.threshold < 1:
            raise InvalidRequestError("threshold must be between 0 and 1.", "threshold")
        spans: list[list[Span]] = [[] for _ in request.texts]
        for number, batch in enumerate(self._labelled_batches(request.texts)):
            if number:
                yield
            for each in batch:
                index = each.window.text
                add_spans(spans[index], request.texts[index], each, self.kinds, request.threshold)
        return Detections(spans)

    def log_probabilities(self, texts: list[str]) -> Iterator[LabelledWindow]:
        """Yields the model's output before it is decoded to spans."""
        return (each for batch in self._labelled_batches(texts) for each in batch)

    def measure_rate(self) -> int:
        """Returns the bytes of English that it reads in a second."""
        self.run(DetectRequest(["Compiles the kernels."]))
        started = time.perf_counter()
        self.run(DetectRequest([SAMPLE]))
        return round(len(SAMPLE) / (time.perf_counter() - started))

    def _labelled_batches(self, texts: list[str]) -> Iterator[list[LabelledWindow]]:
        for windows, logits in self._forward(self._windows(texts)):
            shifted = logits - logits.max(axis=1, keepdims=True)
            log_probabilities = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
            ends = np.cumsum([len(window.ids) for window in windows])
            yield list(map(LabelledWindow, windows, np.split(log_probabilities, ends[:-1])))

    def _windows(self, texts: list[str]) -> Iterator[Window]:
        size, margin = self.context_window, self._margin
        for index, slices in groupby(self._tokenised_slices(texts), itemgetter(0)):
            tokens, first, characters = np.empty((0, 3), np.int64), 0, 0
            for _, length, more in slices:
                tokens = np.concatenate([tokens, more + characters * np.array([0, 1, 1])])
                characters += length
                while len(tokens) > size:
                    yield Window(index, tokens[:size, 0], tokens[:size, 1:], first, size - margin)
                    tokens, first = tokens[size - 2 * margin :], margin
            if len(tokens):
                yield Window(index, tokens[:, 0], tokens[:, 1:], first, len(tokens))

    def _tokenised_slices(self, texts: list[str]) -> Iterator[tuple[int, int, NDArray[np.int64]]]:
        """Yields each slice's text, its length, and a row for each token: its id, and where it starts and ends."""
        for batch in sliced_batches(texts):
            encodings = self._tokenizer.encode_batch([part for _, part in batch], add_special_tokens=False)
            for (index, part), encoding in zip(batch, encodings, strict=True):
                tokens = np.empty((len(encoding), 3), np.int64)
                if len(encoding):
                    tokens[:, 0], tokens[:, 1:] = encoding.ids, encoding.offsets
                yield index, len(part), tokens
