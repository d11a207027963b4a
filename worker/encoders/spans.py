"""Decodes the detector's BIOES labels to spans, with the constrained Viterbi algorithm.

Label 0 is the background, O. Then come four labels for each kind: Begin, Inside, End and Single.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from minicpm_runtime.core.encoding import Span

BEGIN, INSIDE, END, SINGLE = range(4)
# The background is the best path wherever it is every token's best label. So Viterbi, which is slow in Python, runs
# only within this many tokens of another label.
REACH = 8

Scores = NDArray[np.float32]
Labels = NDArray[np.intp]


class Window(NamedTuple):
    """Consecutive tokens of one text. Those outside `first` to `end` are context, which another window labels."""

    text: int
    ids: NDArray[np.int64]
    offsets: NDArray[np.int64]  # each token's first character, and the one after its last
    first: int
    end: int


class LabelledWindow(NamedTuple):
    window: Window
    log_probabilities: Scores  # for each token and label


def decode(windows: Iterable[LabelledWindow], texts: list[str], kinds: list[str], threshold: float) -> list[list[Span]]:
    """Returns each text's spans."""
    spans: list[list[Span]] = [[] for _ in texts]
    for each in windows:
        add_spans(spans[each.window.text], texts[each.window.text], each, kinds, threshold)
    return spans


def add_spans(spans: list[Span], text: str, labelled: LabelledWindow, kinds: list[str], threshold: float) -> None:
    """Appends a window's spans to those of the text's earlier windows. Spans that overlap become one."""
    window, log_probabilities = labelled
    scores = log_probabilities.copy()
    scores[:, 0] += math.log(threshold / (1 - threshold))
    for first, end, kind in _labelled_runs(scores):
        start, stop = int(window.offsets[first, 0]), int(window.offsets[end - 1, 1])
        content = text[start:stop]
        if end <= window.first or first >= window.end or not content.strip():
            continue
        probability = float(np.exp(log_probabilities[first:end, 1 + 4 * kind : 5 + 4 * kind]).sum()) / (end - first)
        span = Span(stop - len(content.lstrip()), start + len(content.rstrip()), kinds[kind], min(probability, 1.0))
        while spans and spans[-1].end > span.start:
            span = _union(spans.pop(), span)
        spans.append(span)


def viterbi(scores: Scores) -> Labels:
    """Returns the best labels that form whole spans."""
    allowed = _transitions(scores.shape[1])
    labels: Labels = scores.argmax(axis=1)
    padded = np.concatenate([[0], labels, [0]])
    if allowed[padded[:-1], padded[1:]].all():
        return labels
    penalty = np.where(allowed, 0, -np.inf)
    best = np.empty(scores.shape)  # of any path that ends at this token with this label
    best[0] = penalty[0] + scores[0]
    for token in range(1, len(scores)):
        best[token] = (best[token - 1, :, None] + penalty).max(axis=0) + scores[token]
    following = 0
    for token in reversed(range(len(scores))):
        following = labels[token] = (best[token] + penalty[:, following]).argmax()
    return labels


def _labelled_runs(scores: Scores) -> Iterator[tuple[int, int, int]]:
    """Yields each span's first token, the token after its last, and its kind."""
    labels = scores.argmax(axis=1)
    marked = np.flatnonzero(labels)
    if not len(marked):
        return
    for cluster in np.split(marked, np.flatnonzero(np.diff(marked) > 2 * REACH) + 1):
        near = slice(max(cluster[0] - REACH, 0), cluster[-1] + REACH + 1)
        labels[near] = viterbi(scores[near])
    kinds, tags = np.divmod(labels - 1, 4)
    firsts = np.flatnonzero((labels > 0) & ((tags == BEGIN) | (tags == SINGLE)))
    lasts = np.flatnonzero((labels > 0) & (tags >= END))
    yield from zip(firsts.tolist(), (lasts + 1).tolist(), kinds[firsts].tolist(), strict=True)


@cache
def _transitions(labels: int) -> NDArray[np.bool_]:
    """Says whether the label of a row may be followed by that of a column."""
    kinds, tags = np.divmod(np.arange(labels) - 1, 4)  # the background counts as a Single of its own kind
    ends, starts = tags >= END, (tags == BEGIN) | (tags == SINGLE)
    allowed: NDArray[np.bool_] = np.where(ends[:, None], starts, ~starts & (kinds[:, None] == kinds))
    return allowed


def _union(a: Span, b: Span) -> Span:
    likelier = max(a, b, key=lambda span: span.probability)
    return Span(min(a.start, b.start), max(a.end, b.end), likelier.label, likelier.probability)
