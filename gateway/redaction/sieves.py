"""One pass over a text says which of many detectors may have a candidate in it at all."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain

import re2
from ahocorasick_rs import BytesAhoCorasick, Implementation

from minicpm_runtime.gateway.redaction.findings import Detector

CUE_BYTES = 200
_FIRST_WORD = re.compile(r"(?:\\b)?((?:(?:\\\W|[^\\()\[.?*+{])(?![?*{]))+)")


class CueSieve:
    """Finds the words that cues begin with, and tries each cue where its word is. For rare words this costs least."""

    def __init__(self, detectors: Iterable[Detector]) -> None:
        by_word: dict[bytes, dict[re.Pattern[bytes], set[Detector]]] = {}
        for detector in detectors:
            case = re.IGNORECASE if detector.pattern.pattern.startswith(b"(?i)") else 0
            for word, cue in chain.from_iterable(map(_spellings, detector.cues)):
                by_word.setdefault(word, {}).setdefault(re.compile(cue, case), set()).add(detector)
        self._words = BytesAhoCorasick(by_word, implementation=Implementation.DFA)
        self._cues = [list(cues.items()) for cues in by_word.values()]

    def wanted(self, text: bytes) -> Iterable[Detector]:
        wanted: set[Detector] = set()
        for word, start, _ in self._words.find_matches_as_indexes(text.lower(), overlapping=True):
            for cue, detectors in self._cues[word]:
                if not detectors <= wanted and cue.match(text, start, start + CUE_BYTES):
                    wanted |= detectors
        return wanted


def _spellings(cue: str) -> set[tuple[bytes, bytes]]:
    """Its first word, and itself. In bytes, only the case of ASCII can be ignored."""
    first = _FIRST_WORD.match(cue)
    assert first, cue
    words = [first[1]] if first[1].isascii() else [first[1], first[1].upper(), first[1].title()]
    return {(word.replace("\\", "").encode().lower(), cue.replace(first[1], word, 1).encode()) for word in words}


class LandmarkSieve:
    """RE2 builds this pass's states as it meets them, at a cost that grows with the square of the landmarks' size."""

    def __init__(self, detectors: Sequence[Detector]) -> None:
        self._detectors = detectors
        by_landmark: dict[str, list[Detector]] = {r"\z": []}  # the end of the text shows that a pass did not give up
        for detector in detectors:
            for landmark in detector.landmarks or ([] if detector.cues else [detector.pattern.pattern.decode()]):
                by_landmark.setdefault(landmark, []).append(detector)
        self._woken_by = list(by_landmark.values())
        self._landmarks = re2.Set.SearchSet(detectors[0].pattern.options)
        for landmark in by_landmark:
            self._landmarks.Add(landmark)
        self._landmarks.Compile()

    def wanted(self, text: bytes) -> Iterable[Detector]:
        if not (matched := self._landmarks.Match(text)):
            return self._detectors
        return chain.from_iterable(map(self._woken_by.__getitem__, matched))
