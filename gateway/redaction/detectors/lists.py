"""Values that one heading names together: a list of keys, recovery codes, and the data of a Kubernetes Secret."""

import re
from collections.abc import Iterator

from minicpm_runtime.gateway.patterns import compile_pattern
from minicpm_runtime.gateway.redaction.detectors.values import is_random_key, is_reference
from minicpm_runtime.gateway.redaction.detectors.words import A_PASSWORD, PASSWORD
from minicpm_runtime.gateway.redaction.findings import Detector, Span, each, end_of

LONGEST_MANIFEST = 1 << 14

LIST = rf"""(?i)(?:{PASSWORD}|keys|tokens|secrets)["']?(?::\r?\n|(?::| =) ?\[\s*[^\]])"""
CODES = "recovery[ _-]codes|backup[ _-]codes|scratch[ _-]codes|恢复码|备用码"
DATA = r"""\b(?:data|stringData)(?::\r?\n|": ?\{)"""

_ITEM = re.compile(rb"""\s*(?:- +(?P<bare>[^\0- "':]++)(?![^\r\n])|[-,]?\s*["'](?P<quoted>[^\0- "']+)["'](?!:))""")
_CODE = re.compile(
    rb"""(?>(?:[\s,"'*`\[-]|\d\d?[.)] )+)((?=[\w-]{0,12}\d)(?:\d{4} \d{4}|[^\W_]{4,}+(?:-\w{4,})+|[^\W_]{8,}))"""
)
_TO_THE_CODES = re.compile(rb"[^\n:]{0,80}:?")
_SECRET_KIND = re.compile(rb"""kind"?: ?"?Secret\b""")
_MAPPING = re.compile(rb"(?<=\{)[^{}\0]*|( +)[^\n\0]*(?:\n\1[^\n\0]*)*")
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


def _secrets_data(text: bytes, start: int, end: int) -> Iterator[Span]:
    before = text[max(start - LONGEST_MANIFEST, 0) : start].rpartition(b"---\n")[2]
    if _SECRET_KIND.search(before + text[end : end + LONGEST_MANIFEST].partition(b"---\n")[0]):
        members = _MEMBER.finditer(text, end, end_of(_MAPPING, text, end, end + LONGEST_MANIFEST))
        yield from (member.span(1) for member in members if not is_reference(member[1]))


_A_LIST = [*A_PASSWORD, *each("keys|tokens|secrets", r"""["']?(?::\r?\n|(?::| =) ?\[)""")]
DETECTORS = (
    Detector("assignment", compile_pattern(LIST), _items, cues=_A_LIST),
    Detector("assignment", compile_pattern(f"(?i){CODES}"), _codes, cues=each(CODES)),
    Detector("assignment", compile_pattern(DATA), _secrets_data, cues=["apiVersion", 'kind"?: ?"?Secret']),
)
