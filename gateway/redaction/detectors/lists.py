"""Values that one heading names together: a list of keys, recovery codes, and the data of a Kubernetes Secret."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from minicpm_runtime.gateway.patterns import compile_pattern
from minicpm_runtime.gateway.redaction.detectors.values import is_random_key, is_reference
from minicpm_runtime.gateway.redaction.detectors.words import A_PASSWORD, PASSWORD
from minicpm_runtime.gateway.redaction.findings import Detector, Finding, Span, each, end_of

LONGEST_MANIFEST = 1 << 14

LIST = rf"""(?i)(?:{PASSWORD}|keys|tokens|secrets)["']?(?::\r?\n|(?::| =) ?\[\s*[^\]])"""
CODES = "recovery[ _-]codes|backup[ _-]codes|scratch[ _-]codes|恢复码|备用码"
SECRET_KIND = r"""kind"?: ?"?Secret\b"""

_ITEM = re.compile(rb"""\s*(?:- +(?P<bare>[^\0- "':]++)(?![^\r\n])|[-,]?\s*["'](?P<quoted>[^\0- "']+)["'](?!:))""")
_CODE = re.compile(
    rb"""(?>(?:[\s,"'*`\[-]|\d\d?[.)] )+)((?=[\w-]{0,12}\d)(?:\d{4} \d{4}|[^\W_]{4,}+(?:-\w{4,})+|[^\W_]{8,}))"""
)
_TO_THE_CODES = re.compile(rb"[^\n:]{0,80}:?")
_DATA = re.compile(rb"""\b(?:data|stringData)(?::\r?\n|": ?\{)""")
_DIVIDER = re.compile(rb"---(?<![-#=]---)(?<![-#=\w] ---)\r?\n")  # behind any gutter, but not as a comment's end
_NO_MEMBER = rb"(?: *+(?:#[^\n\0]*+)?\r?\n)*"
_MAPPING = re.compile(rb"(?<=\{)[^{}\0]*|%s( +)[^\n\0]*(?:\n%s\1[^\n\0]*)*" % (_NO_MEMBER, _NO_MEMBER))
_MEMBER = re.compile(rb"""[\w"]: ?["']?([^\0- "'][^\0\x01\r\n"']{3,})""")


def _items(text: bytes, start: int, end: int) -> Iterator[Span]:
    position = text.find(b"[", start, end) + 1 or end
    are_passwords = text[start : start + 3].lower() not in (b"key", b"tok", b"sec")
    while item := _ITEM.match(text, position):
        value, position = item[item.lastgroup or 0], item.end()
        if is_random_key(value) or (are_passwords and not value.isalpha() and not is_reference(value)):
            yield item.span(item.lastgroup or 0)


def _codes(text: bytes, _: int, end: int) -> Iterator[Span]:
    position = end_of(_TO_THE_CODES, text, end)
    while code := _CODE.match(text, position):
        position = code.end()
        yield code.span(1)


class Manifests(Detector):
    def find(self, text: bytes, within: Iterable[Span]) -> Iterator[Finding]:
        """A list of Secrets has no `---` between them, so each is read from where the last one's reach ended."""
        read_to = 0
        for kind in chain.from_iterable(self.pattern.finditer(text, *span) for span in within):
            earliest, latest = max(kind.start() - LONGEST_MANIFEST, read_to), kind.end() + LONGEST_MANIFEST
            first = max((each.end() for each in _DIVIDER.finditer(text, earliest, kind.start())), default=earliest)
            divider = _DIVIDER.search(text, max(kind.end(), read_to), latest)
            last = divider.start() if divider else latest
            read_to = last if divider else last - len(b'stringData": {')
            for data in _DATA.finditer(text, first, last):
                end = end_of(_MAPPING, text, data.end(), data.end() + LONGEST_MANIFEST)
                members = _MEMBER.finditer(text, data.end(), end)
                yield from ((*member.span(1), self.kind) for member in members if not is_reference(member[1]))


_A_LIST = [*A_PASSWORD, *each("keys|tokens|secrets", r"""["']?(?::\r?\n|(?::| =) ?\[)""")]
DETECTORS = (
    Detector("assignment", compile_pattern(LIST), _items, cues=_A_LIST),
    Detector("assignment", compile_pattern(f"(?i){CODES}"), _codes, cues=each(CODES)),
    Manifests("assignment", compile_pattern(SECRET_KIND), cues=[SECRET_KIND]),
)
