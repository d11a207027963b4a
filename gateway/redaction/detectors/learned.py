"""Turns the privacy model's probabilities for tokens into findings.

The model is overconfident: it gives a name that it has missed about 1e-4, and a plain word about 1e-8. So the less sure
it is, the more a value's shape and surroundings must agree. benchmarks/redaction/quality.py measures these rules.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import dropwhile, groupby

from minicpm_runtime.core.encoding import DetectedToken
from minicpm_runtime.gateway.redaction.detectors.phones import SERIAL_NUMBER_LABELS
from minicpm_runtime.gateway.redaction.detectors.values import HEXADECIMAL, is_reference, is_technical_term
from minicpm_runtime.gateway.redaction.findings import Finding, Kind

KIND_OF_LABEL: dict[str, Kind] = {
    "secret": "secret",
    "private_person": "person",
    "private_address": "address",
    "account_number": "account",
    "private_phone": "phone",
    "private_email": "email",
    "private_date": "date",
}
SURE = 0.5  # enough anywhere
LIKELY = 1e-3  # enough for a name or an address in prose, and to extend a value that is sure
POSSIBLE = 5e-5  # enough for a capitalised word in prose, and for a word that looks like a password
FLOOR = 1e-5  # enough for several capitalised words in prose; tokens below it are not asked for

CONTEXT_CHARS = 200  # on each side of a value, to tell prose from code
MAX_CODE_SHARE = 0.015  # of the characters in prose
MIN_NUMBER_CHARS = 6
MIN_NAME_BYTES = 2
MIN_ADDRESS_WORDS = 3
MAX_WORD_CHARS = 200  # how far a value is extended to the ends of its word

_CODE_CHARACTER = re.compile(r"[_=`{}\[\];|/\t]|\w\(|\w\.[a-z]")
_LETTER = r"[^\W_\u2e80-\ud7ff]"  # or digit, of a script that puts spaces between words
_PASSWORD_CHARACTER = rf"(?:{_LETTER}|[_!#$%^&*+~-])"
_CAPITALISED = r"(?:Ma?c|O')?[A-ZÀ-ÞČŁŚŠŻŽΑ-ΩА-Я][^\W\d_A-Z\u2e80-\ud7ff]+"
_NAME = re.compile(rf"(?<![\w./-]){_CAPITALISED}(?:(?: [A-Z]\.?| (?:van|von|de|der|ten|da|di))*[ -]{_CAPITALISED})*\b")
_NAME_PART = re.compile(rf"\b{_CAPITALISED}[^\W\d]\b")
_TITLE = re.compile(r"(?:(?:Mrs?|Ms|Mx|Miss|Dr|Prof|Sir|Herr|Frau)\.? +)+")
_PASSWORD_LIKE = re.compile(
    r"(?<![\w./@%#-])(?=[\w-]{0,62}\d\d|[\w-]{0,62}[a-z][A-Z])(?=[\w-]{0,62}\d)(?=[\w-]{0,62}[A-Za-z]{4})"
    r"[A-Za-z\d][A-Za-z\d_-]{7,63}+[!#$%&*]*+(?![\w(=/@]|\.\w)"
)
_ADDRESS_WORD = re.compile(r"(?<!\w)[^\W_a-z\u2e80-\ud7ff]\w*+")  # a number, or a word that is not in lower case
_ADDRESS_GAP = r"(?:[\s,()>'-]|(?<!\w{5})\.){1,6}(?:[a-z]+\.? )?"  # a full stop after a long word ends the sentence
_ADDRESS_LIKE = re.compile(rf"{_ADDRESS_WORD.pattern}(?:{_ADDRESS_GAP}{_ADDRESS_WORD.pattern}){{2,40}}")
_NOT_IN_A_NAME = re.compile(r"[\d_]")
_CONSTANT = re.compile(r"[A-Z]+(?:_[A-Z]+\d*)+")
_IDENTIFIER = re.compile(rf"{_CONSTANT.pattern}|[a-z\d]+(?:[_-][a-z\d]+){{3,}}")
_ASSIGNED_NAME = re.compile(r"[A-Za-z_]{1,30}=(?=\w)")
_BEFORE_A_SERIAL_NUMBER = re.compile(rf"(?i)(?:{SERIAL_NUMBER_LABELS})\W{{1,4}}\Z")
_PART = re.compile(r"""(?:[^\n\r\t"`\0\\']|(?<=\w)'(?=\w))+""")
_WORD = re.compile(r"[^ ]+")
_PLAIN_WORD = re.compile(r"[a-z]+|\d+|\W+")
_TRIMMED = re.compile(r"[^\W_](?:.*[^\W_])?")


class Scores:
    """The tokens of one text that the model gives some probability of being private."""

    def __init__(self, tokens: Sequence[DetectedToken]) -> None:
        self._tokens = [token for token in tokens if token.label in KIND_OF_LABEL]
        self._starts = [token.start for token in self._tokens]
        self._ends = [token.end for token in self._tokens]

    def best(self, start: int, end: int) -> tuple[Kind | None, float]:
        """Returns the likeliest kind of a span, and the highest probability of its tokens."""
        tokens = self._within(start, end)
        totals = defaultdict[str, float](float)
        for token in tokens:
            totals[token.label] += token.probability
        kind = KIND_OF_LABEL[max(totals, key=totals.__getitem__)] if tokens else None
        return kind, max((token.probability for token in tokens), default=0)

    def of_kind(self, kind: Kind, start: int, end: int) -> float:
        """Returns the highest probability among a span's tokens of one kind."""
        tokens = self._within(start, end)
        return max((token.probability for token in tokens if KIND_OF_LABEL[token.label] == kind), default=0)

    def likely_runs(self, text: str) -> list[tuple[int, int]]:
        """Joins neighbouring tokens that are likely, unless a new word begins with another label."""
        runs: list[tuple[int, int]] = []
        label = ""
        for token in self._tokens:
            if token.probability >= LIKELY:
                adjoins = runs and not text[runs[-1][1] : token.start].strip(" ")
                is_same_value = adjoins and (token.label == label or text[token.start - 1 : token.start + 1].isalnum())
                runs.append((runs.pop()[0] if is_same_value else token.start, token.end))
                label = token.label
        return runs

    def _within(self, start: int, end: int) -> list[DetectedToken]:
        return self._tokens[bisect_right(self._ends, start) : bisect_left(self._starts, end)]


def findings_in(text: str, tokens: Sequence[DetectedToken]) -> Iterator[Finding]:
    """Yields findings in offsets of characters. They may overlap."""
    if tokens:
        scores = Scores(tokens)
        yield from _likely_values(text, scores)
        yield from _possible_passwords(text, scores)
        yield from _possible_names(text, scores)
        yield from _possible_addresses(text, scores)


def _likely_values(text: str, scores: Scores) -> Iterator[Finding]:
    """Yields what the model marks by itself. A value is cut at quotes and line ends, so that it can be restored."""
    for run in scores.likely_runs(text):
        kind, probability = scores.best(*run)
        is_sure = probability >= SURE
        if kind and (is_sure or (kind in ("person", "address") and _is_in_prose(text, *run))):
            for part in _PART.finditer(text, *run):
                if trimmed := _TRIMMED.search(text, *part.span()):
                    span = _whole_words(text, *trimmed.span(), _PASSWORD_CHARACTER if kind == "secret" else _LETTER)
                    yield from _name(text, *span, is_sure) if kind == "person" else _value(text, *span, kind)


def _name(text: str, start: int, end: int, is_sure: bool) -> Iterator[Finding]:
    start, end = _without_title(text, start, end - len("'s") * text.endswith("'s", start, end))
    names = [(start, end)] if len(text[start:end].encode()) >= MIN_NAME_BYTES else []
    if _NOT_IN_A_NAME.search(text, start, end):  # such as a user name, a password, or a piece of a command
        words = _WORD.finditer(text, start, end) if is_sure else ()
        names = [word.span() for word in words if not (_is_term(word[0]) or _PLAIN_WORD.fullmatch(word[0]))]
    for name in names:
        yield *name, "person"
        parts = [part.span() for part in _NAME_PART.finditer(text, *name)]
        if is_sure and len(parts) > 1:  # so that the memory masks a first or last name where it stands alone
            yield from ((*part, "person") for part in parts)


def _value(text: str, start: int, end: int, kind: Kind) -> Iterator[Finding]:
    if name := _ASSIGNED_NAME.match(text, start, end):
        start = name.end()
    value, before = text[start:end], text[max(start - CONTEXT_CHARS, 0) : start]
    if kind in ("account", "phone"):
        is_number = len(value) >= MIN_NUMBER_CHARS and any(map(str.isdigit, value))
        is_private = is_number and not (_is_hash(value) or _BEFORE_A_SERIAL_NUMBER.search(before))
    else:
        is_private = not (is_reference(value.encode()) or _CONSTANT.fullmatch(value))
    if is_private:
        yield start, end, kind


def _possible_passwords(text: str, scores: Scores) -> Iterator[Finding]:
    for word in _PASSWORD_LIKE.finditer(text):
        if not _is_term(word[0]) and scores.best(*word.span())[1] >= POSSIBLE:
            yield *word.span(), "secret"


def _possible_names(text: str, scores: Scores) -> Iterator[Finding]:
    for name in _NAME.finditer(text):
        start, end = name.span()
        kind, probability = scores.best(start, end)
        if kind == "person":
            # A capitalised neighbour that is far less likely, as in "Ask Kim Lee", is no part of the name.
            words = [word.span() for word in _WORD.finditer(text, start, end) if not _TITLE.match(text, word.start())]
            words = [word for word in words if scores.best(*word)[1] >= probability * LIKELY]
            if words and probability >= (FLOOR if len(words) > 1 else POSSIBLE) and _is_in_prose(text, start, end):
                yield words[0][0], words[-1][1], "person"


def _possible_addresses(text: str, scores: Scores) -> Iterator[Finding]:
    """Yields whole rows of numbers and capitalised words, of which the model often marks only the street."""

    def is_another_value(word: re.Match[str]) -> bool:
        kind, probability = scores.best(*word.span())
        return kind != "address" and probability >= SURE

    def is_before_the_address(word: re.Match[str]) -> bool:
        return word[0].isalpha() and scores.of_kind("address", *word.span()) < LIKELY

    for row in _ADDRESS_LIKE.finditer(text) if scores.of_kind("address", 0, len(text)) >= POSSIBLE else ():
        for is_other, group in groupby(_ADDRESS_WORD.finditer(text, *row.span()), is_another_value):
            words = [word for word in group if scores.best(*word.span())[1] >= FLOOR]
            words = list(dropwhile(is_before_the_address, words))
            if words and not is_other:
                start, end = words[0].start(), words[-1].end()
                probability, has_number = scores.of_kind("address", start, end), any(map(str.isdigit, text[start:end]))
                is_possible = has_number and probability >= POSSIBLE and len(words) >= MIN_ADDRESS_WORDS
                if probability >= SURE or (is_possible and _is_in_prose(text, start, end)):
                    lines = (_TRIMMED.search(text, *part.span()) for part in _PART.finditer(text, start, end))
                    yield from ((*line.span(), "address") for line in lines if line)


def _whole_words(text: str, start: int, end: int, character: str) -> tuple[int, int]:
    """Extends a span over the characters of this class at both ends, since a token may be part of a word."""
    word = re.compile(f"{character}*")
    before = word.match(text[max(start - MAX_WORD_CHARS, 0) : start][::-1]) if word.fullmatch(text[start]) else None
    after = word.match(text, end, end + MAX_WORD_CHARS) if word.fullmatch(text[end - 1]) else None
    return start - (before.end() if before else 0), after.end() if after else end


def _without_title(text: str, start: int, end: int) -> tuple[int, int]:
    """Leaves a title out of a name, so that `Dr. Kim Lee` and `Kim Lee` share a placeholder."""
    title = _TITLE.match(text, start)
    return min(title.end(), end) if title else start, end


def _is_in_prose(text: str, start: int, end: int) -> bool:
    context = text[max(start - CONTEXT_CHARS, 0) : end + CONTEXT_CHARS]
    return len(_CODE_CHARACTER.findall(context)) <= max(MAX_CODE_SHARE * len(context), 1)


def _is_term(word: str) -> bool:
    """Whether a word that mixes letters and digits is a hash, a technical term or an identifier in code."""
    return _is_hash(word) or is_technical_term(word.replace("_", "-").encode()) or bool(_IDENTIFIER.fullmatch(word))


def _is_hash(value: str) -> bool:
    """Whether a value looks like a commit, a digest or a UUID, which agents need to read."""
    return value.islower() and not value.encode().strip(HEXADECIMAL)
