"""The interface between the lexers of file formats and the code that finds each placeholder's quoting."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from minicpm_runtime.gateway.redaction.placeholders import PLACEHOLDER
from minicpm_runtime.gateway.redaction.quoting import Quoting, QuotingError

MAX_NESTING = 6  # such as a URL in JSON in a shell command in a patch
REPEATS_PER_BATCH = 1000


class Region(NamedTuple):
    """A stretch of text with its own rules, such as the inside of a string literal."""

    start: int
    end: int
    layers: tuple[Quoting, ...]  # outermost first
    inner: "Syntax | None" = None  # how to read the text once those layers are decoded


Syntax = Callable[[str], Iterable[Region]]  # yields regions in order, with no overlap


def repeated(pattern: str) -> str:
    """Returns a pattern for any number of repeats, which never backtracks.

    `re` keeps a stack entry for each repeat until its atomic group ends, so the repeats are taken in batches.
    """
    return rf"(?>(?:(?>(?:{pattern}){{1,{REPEATS_PER_BATCH}}}))*)"


def quoting_of_placeholders(text: str, syntax: Syntax | None, depth: int = 0) -> list[tuple[Quoting, ...]]:
    """Returns the layers of quoting around each placeholder in the text, in order."""
    starts = [placeholder.start() for placeholder in PLACEHOLDER.finditer(text)]
    layers: list[tuple[Quoting, ...]] = []
    for region in syntax(text) if syntax and starts and depth < MAX_NESTING else ():
        while len(layers) < len(starts) and starts[len(layers)] < region.start:
            layers.append(())
        if len(layers) == len(starts):
            break
        if starts[len(layers)] < region.end:
            layers += [region.layers + inner for inner in _inside(region, text[region.start : region.end], depth)]
    return layers + [()] * (len(starts) - len(layers))


def _inside(region: Region, text: str, depth: int) -> list[tuple[Quoting, ...]]:
    count = len(PLACEHOLDER.findall(text))
    try:
        for layer in region.layers:
            text = layer.decode(text)
    except QuotingError:
        return [()] * count
    inner = quoting_of_placeholders(text, region.inner, depth + 1)
    return inner if len(inner) == count else [()] * count  # decoding an escape can form a placeholder
