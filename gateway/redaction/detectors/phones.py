"""Finds phone numbers by their country code, by the way that their digits are grouped, or by a label."""

import re
from collections.abc import Iterator, Sequence
from functools import cache

from phonenumbers import PhoneMetadata, region_code_for_country_code

from minicpm_runtime.gateway.redaction.detectors.base import PatternDetector, text_before
from minicpm_runtime.gateway.redaction.detectors.personal import NUMBER, digits_of, group_ends, labelled
from minicpm_runtime.gateway.redaction.findings import Span

INTERNATIONAL = r"\+\(?[1-9](?:(?:[ ().-]{0,2}| / )\d){7,16}|\b00[1-9]\d{0,2}[ .-](?:[ ().-]{0,2}\d){7,13}"
NATIONAL = (
    r"(?:\b1[ .-])?(?:\([2-9]\d\d\) ?|\b[2-9]\d\d[ .-])\d{3}[ .-]\d{4}\b",  # North America
    r"\b8 ?\(?\d{3}(?:\) ?| )\d{3}[ -]\d\d[ -]?\d\d\b",  # Russia
    r"(?:\(\d\d\) ?|\b\d\d[ -])\d{4,5}-\d{4}\b|\(\d\d\) ?\d{4,5} \d{4}\b",  # Brazil, Mexico
    r"\b[6-9]\d\d(?:(?: \d\d){3}|(?: \d{3}){2})\b",  # Spain, Portugal, Poland
    r"\b[6-9]\d{4}[ -]\d{5}\b",  # India
    r"\b1[3-9]\d[ -]\d{4}[ -]\d{4}\b",  # China
    # Most other countries begin with a 0.
    r"(?:\(0\d{1,5}\) ?|\b0[1-9]\d{1,3}[ /-])(?:\d{5,8}|\d{2,8}(?:[ -]\d{2,5}){1,3})\b",
    r"\b0[1-9](?:(?:[ .-]\d\d){4}|[ -]\d{3,4}[ -]\d{4}|\d{8,9})\b",
)
_NAMES = (
    r"phone|mobile|msisdn|whatsapp|telefono?|teléfono?|téléphone|celular|телефона?|\b(?:tel\.?|fax|cell|mob\b|ph\b)"
    "|电话|電話|手机|手機|座机|传真|携帯|전화"
)
_WHICH = rf"(?:{NUMBER}|号码?|號碼|番号|번호|[ _-]?\(?(?:home|work|office|\d\b)\)?)?"
LABELS = rf"(?:{_NAMES}){_WHICH}|call me|contact{NUMBER}|联系方式|wa\.me/"
# After these, only a number of full length is taken for one.
HINTS = r"\b(?:call|ring|dial|text|sms|reach|contact|(?:my|his|her|their|our) number)(?: (?:me|us|him|her|them))?"

_DECIMAL = re.compile(rb"\+\d+\.\d+")
_IN_A_LONGER_NUMBER = re.compile(rb"(?:\d[.-]|[+/_]|[a-fA-F]-)\Z")
_GOES_ON = re.compile(rb"[.:/-]\d|-[a-f]")
_NO_PHONE = re.compile(rb"\d\d[/-]\d\d[/-]\d{2,4}\b.*|0123456789\d?|.* 000")  # a date, the digits, a round sum
# Ids and sizes can have the digits of a mobile number, as in a list of CI runs or after `databaseId`.
SERIAL_NUMBER_LABELS = (
    r"\b(?:push|pull_request(?:_target)?|schedule|(?:workflow|repository)_(?:dispatch|run|call)|merge_group"
    r"|release|dynamic|run (?:view|watch|rerun|cancel|download|delete))"
    r"|(?<![a-z])(?:run|job|build|pipeline|workflow|artifact|order|invoice|ticket)(?:[ _-]?(?:id|number|no))?"
)
_BEFORE_AN_ID = re.compile(
    rb"(?i)(?:%s"
    rb"|(?:database|suite|deployment|task|comment|event|request|transaction)[ _-]?id|(?<![\w-])(?<![a-z] )id"
    rb"""|size|bytes|offset|timestamp)["']?[ \t:=#(|]{1,24}["'\x01]?\Z""" % SERIAL_NUMBER_LABELS.encode()
)
_AFTER_A_QUANTITY = re.compile(rb" (?:bytes|[nm]s)\b")
LOOKBEHIND_BYTES = 60
SHORTEST_NATIONAL = 9


def _international(text: bytes, start: int, end: int) -> Iterator[Span]:
    if _DECIMAL.fullmatch(text, start, end) or text_before(text, start, 1).isalnum():
        return
    for last in group_ends(text, start, end)[:3]:
        digits = digits_of(text[start:last]).lstrip(b"0")
        # Countries open new ranges of numbers faster than libphonenumber lists them, so the right length is enough.
        if any(_is_possible(digits[:size], digits[size:]) for size in (1, 2, 3)):
            yield start, last
            return


def _is_possible(country_code: bytes, national: bytes) -> bool:
    lengths = _lengths(country_code)
    return len(national) in lengths or len(national.removeprefix(b"0")) in lengths


@cache
def _lengths(country_code: bytes) -> Sequence[int]:
    country = PhoneMetadata.metadata_for_region(region_code_for_country_code(int(country_code)))
    return country.general_desc.possible_length if country and country.general_desc else ()


def _national(text: bytes, start: int, end: int) -> Iterator[Span]:
    if len(digits_of(text[start:end])) >= SHORTEST_NATIONAL and not _NO_PHONE.fullmatch(text, start, end):
        yield from _alone(text, start, end)


def _mobile_pattern(region: str) -> str:
    """Returns a pattern for the mobile numbers that a region has issued, written as bare digits."""
    country = PhoneMetadata.metadata_for_region(region.upper())
    issued = country and (country.mobile or country.general_desc)
    return rf"\b(?:(?:00)?{country and country.country_code}-?)?(?:{issued and issued.national_number_pattern})\b"


def _alone(text: bytes, start: int, end: int) -> Iterator[Span]:
    """Yields the candidate unless it is part of a longer number, a path or a UUID."""
    if not (_IN_A_LONGER_NUMBER.search(text, max(start - 2, 0), start) or _GOES_ON.match(text, end)):
        yield start, end


def _ungrouped(text: bytes, start: int, end: int) -> Iterator[Span]:
    """Takes bare digits for a mobile number, unless the word beside them says that they are an id or a quantity."""
    if not (_BEFORE_AN_ID.search(text_before(text, start, LOOKBEHIND_BYTES)) or _AFTER_A_QUANTITY.match(text, end)):
        yield from _alone(text, start, end)


def detectors(regions: Sequence[str]) -> tuple[PatternDetector, ...]:
    return (
        PatternDetector("phone", INTERNATIONAL, _international),
        PatternDetector("phone", "|".join(NATIONAL), _national),
        *(PatternDetector("phone", _mobile_pattern(region), _ungrouped) for region in regions),
        labelled("phone", LABELS, fewest_digits=7),
        labelled("phone", HINTS, fewest_digits=10),
    )
