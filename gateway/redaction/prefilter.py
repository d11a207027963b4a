"""Picks, in a few passes over a text, the detectors that may find something in it."""

from collections.abc import Iterator, Sequence

import re2

from minicpm_runtime.gateway.patterns import re2_options

# RE2 builds a set's automaton as it reads, and the number of states grows much faster than the number of patterns.
PATTERNS_PER_SET = 24
# RE2 reports no match when it runs out of memory. This pattern matches any text, which tells the two cases apart.
_END_OF_TEXT = r"\z"


class Prefilter:
    """Says which of many patterns occur in a text, using RE2 sets."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._sets = []
        for first in range(0, len(patterns), PATTERNS_PER_SET):
            members, pattern_set = patterns[first : first + PATTERNS_PER_SET], re2.Set.SearchSet(re2_options())
            for pattern in (*members, _END_OF_TEXT):
                pattern_set.Add(pattern)
            pattern_set.Compile()
            self._sets.append((members, pattern_set))

    def matching(self, text: bytes) -> Iterator[str]:
        """Yields the patterns that occur in the text, and all the patterns of a set that could not read it."""
        for members, pattern_set in self._sets:
            matched = pattern_set.Match(text) or range(len(members))
            yield from (members[index] for index in matched if index < len(members))
