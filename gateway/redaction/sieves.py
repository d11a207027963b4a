"""One pass over a text says which of many detectors may have a candidate in it at all."""

import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain

import hyperscan
import re2

from minicpm_runtime.gateway.redaction.findings import Detector

_WIDE_CHARACTER = re.compile(r"\\.|\[(?:\\.|[^]])*]|([^\0-\x7f])")  # outside a class


class Cues:
    """Patterns that each hold a word, for which Hyperscan skips through a text many times faster than RE2 reads it."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._database = hyperscan.Database()
        self._database.compile(list(map(_for_bytes, patterns)), flags=hyperscan.HS_FLAG_SINGLEMATCH)
        self._thread = threading.local()

    def found_in(self, text: bytes) -> list[int]:
        if not hasattr(self._thread, "scratch"):
            self._thread.scratch = hyperscan.Scratch(self._database)
        found: list[int] = []
        self._database.scan(text, lambda index, *_: found.append(index), scratch=self._thread.scratch)
        return found


def _for_bytes(pattern: str) -> bytes:
    """In bytes, only the case of ASCII can be ignored, and a `?` would take only a character's last byte."""
    return _WIDE_CHARACTER.sub(lambda it: f"(?:{it[1]}|{it[1].swapcase()})" if it[1] else it[0], pattern).encode()


_compiled = cache(Cues)  # which takes most of a second, and a reload changes none of them


class CueSieve:
    def __init__(self, detectors: Iterable[Detector]) -> None:
        by_cue = defaultdict(list)
        for detector in detectors:
            case = "(?i)" if detector.pattern.pattern.startswith(b"(?i)") else ""
            for cue in detector.cues:
                by_cue[case + cue].append(detector)
        self._woken_by = list(by_cue.values())
        self._cues = _compiled(tuple(by_cue))

    def wanted(self, text: bytes) -> Iterable[Detector]:
        return chain.from_iterable(map(self._woken_by.__getitem__, self._cues.found_in(text)))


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
