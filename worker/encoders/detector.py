"""The privacy detector: texts of any length in, and the tokens that may be private out."""

import time
from collections.abc import Generator, Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from minicpm_runtime.core.encoding import DetectedToken, Detections, DetectRequest
from minicpm_runtime.core.engine_options import AdapterInfo
from minicpm_runtime.formats.encoders import PrivacyFilterConfig
from minicpm_runtime.formats.tokenizer import sliced_batches
from minicpm_runtime.worker.encoders.encoder import Encoder
from minicpm_runtime.worker.gpu.encoder_runner import EncoderRunner, Results

SAMPLE = "The nightly build failed again, so Maria Keller reran `make test -j8` and wrote up what she found. " * 10


class Window(NamedTuple):
    """Consecutive tokens of one text."""

    text: int  # its index in the request
    ids: NDArray[np.int64]
    offsets: NDArray[np.int64]  # each token's first character, and the one after its last
    labelled: slice  # the other tokens are context here, and another window labels them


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
        spans: list[list[DetectedToken]] = [[] for _ in request.texts]
        for number, batch in enumerate(self.probabilities(request.texts)):
            if number:
                yield
            for window, probabilities in batch:
                spans[window.text] += self._spans(window, probabilities, request.threshold)
        return Detections(spans)

    def probabilities(self, texts: list[str]) -> Iterator[list[tuple[Window, Results]]]:
        """Yields batches of windows, each with the probability of every label for every token."""
        for windows, logits in self._forward(self._windows(texts)):
            weights = np.exp(logits - logits.max(axis=1, keepdims=True))
            ends = np.cumsum([len(window.ids) for window in windows])
            yield list(zip(windows, np.split(weights / weights.sum(axis=1, keepdims=True), ends[:-1]), strict=True))

    def warm_up(self) -> int | None:
        self.run(DetectRequest(["A driver may compile kernels only when they first run."]))
        if not self.adapter.software:
            return None
        started = time.perf_counter()
        self.run(DetectRequest([SAMPLE]))
        return round(len(SAMPLE) / (time.perf_counter() - started))

    def _spans(self, window: Window, probabilities: Results, threshold: float) -> Iterator[DetectedToken]:
        """Returns the window's tokens whose likeliest kind reaches the threshold.

        Label 0 is the background. Then each kind has four, for a span's beginning, inside, end and single token.
        """
        by_kind = probabilities[window.labelled, 1:].reshape(-1, len(self.kinds), 4).sum(axis=2)
        found = by_kind.max(axis=1) >= threshold
        offsets, by_kind = window.offsets[window.labelled][found], by_kind[found]
        labels = (self.kinds[kind] for kind in by_kind.argmax(axis=1).tolist())
        return map(DetectedToken, *offsets.T.tolist(), labels, by_kind.max(axis=1).tolist())

    def _windows(self, texts: list[str]) -> Iterator[Window]:
        size, margin = self.context_window, self._margin
        for index, slices in groupby(self._tokenised_slices(texts), itemgetter(0)):
            tokens, first, characters = np.empty((0, 3), np.int64), 0, 0
            for _, length, more in slices:
                tokens = np.concatenate([tokens, more + characters * np.array([0, 1, 1])])
                characters += length
                while len(tokens) > size:
                    yield Window(index, tokens[:size, 0], tokens[:size, 1:], slice(first, size - margin))
                    tokens, first = tokens[size - 2 * margin :], margin
            if len(tokens):
                yield Window(index, tokens[:, 0], tokens[:, 1:], slice(first, None))

    def _tokenised_slices(self, texts: list[str]) -> Iterator[tuple[int, int, NDArray[np.int64]]]:
        """Yields each slice's text, its length, and a row for each token: its id, and where it starts and ends."""
        for batch in sliced_batches(texts):
            encodings = self._tokenizer.encode_batch([part for _, part in batch], add_special_tokens=False)
            for (index, part), encoding in zip(batch, encodings, strict=True):
                tokens = np.empty((len(encoding), 3), np.int64)
                if len(encoding):
                    tokens[:, 0], tokens[:, 1:] = encoding.ids, encoding.offsets
                yield index, len(part), tokens
