"""E-mail addresses, and phone, card and bank numbers."""

import re
from collections.abc import Sequence
from functools import lru_cache, partial

import phonenumbers
from stdnum import iban, luhn

from minicpm_runtime.gateway.redaction.findings import Detector, Kind, Span
from minicpm_runtime.gateway.redaction.settings import compile_pattern

# Scripts that put spaces between words. In the others an address cannot be told from the sentence round it.
_LETTER = r"A-Za-z\x{c0}-\x{d6}\x{d8}-\x{f6}\x{f8}-\x{24f}\x{300}-\x{52f}\x{1e00}-\x{1eff}"
_CJK = r"\x{3040}-\x{30ff}\x{4e00}-\x{9fff}\x{ac00}-\x{d7af}"
_DOMAIN = rf"(?:[{_LETTER}\d-]+\.)+(?:xn--[a-z\d]+|[{_LETTER}]{{2,}})|[{_CJK}]+\.(?:[a-z]{{2,}}|[{_CJK}]{{2}})"
EMAIL = rf"(?:[{_LETTER}\d_](?:[{_LETTER}\d_.%+-]|'[{_LETTER}])*|[{_CJK}]{{1,4}})@(?:{_DOMAIN})"
CARD = (
    r"\b(?:[2-6]\d{3}|1800)(?:\d{9,15}|[ .-]\d{6}[ .-]\d{4,5}|(?:[ .-]{1,2}\d{4}){2}[ .-]{1,2}\d{1,4}(?:[ -]\d{3})?)\b"
)
IBAN = r"\b(?:[A-Z]{2}\d\d(?:[ -]?[A-Z\d]{4}){2,7}(?:[ -]?[A-Z\d]{1,3})?|[a-z]{2}\d\d[a-z]{0,4}\d{10,26})\b"
PHONE = (
    r"\+\(?[1-9](?:[ ().-]{0,2}\d){7,16}"
    r"|(?:\b1[ .-])?(?:\([2-9]\d\d\) ?|\b[2-9]\d\d[.-])\d{3}[ .-]\d{4}\b"
    r"|\b1[3-9]\d[ -]?\d{4}[ -]?\d{4}\b"
    r"|(?:\(0\d{1,4}\) ?|\b0\d{2,4}[ /-])(?:\d{5,8}|\d{2,8}(?:[ -]\d{2,5}){1,3})\b"
    r"|\b0\d(?:(?:[ .-]\d\d){4}|[ -]\d{3,4}[ -]\d{4})\b"
)
_NUMBER = r"(?:[ _-]?(?:number|num|no\.?|#))"
PHONE_LABEL = rf"(?:phone|mobile|\btel\.?|\bfax|\bcell|whatsapp|telefon){_NUMBER}?|call me|电话|電話|手机号?码?"
CARD_LABEL = rf"(?:card|\bcc){_NUMBER}|credit[ _-]?card|卡号"
BANK_LABEL = rf"(?:account|acct|routing){_NUMBER}|bank[ _-]?account|sort[ _-]?code|\b(?:aba|bsb)\b|账号|账户"
_LABEL_TO_VALUE = r"""(?:\\*["'])?(?: is| at| on|是|为)?[ \t:：=#>]*(?:\\*["'\x01])?"""

_NOT_A_MAILBOX = re.compile(rb"git@.*|.*@\dx\.\w+|.*\.(?:png|jpe?g|gif|svg|webp|js|ts|css|json|service|patch|diff)")
_URL_USER = re.compile(rb"""://[\w.%@-]*:(?!\d{2,5}[/?#,;])[^\s,"']*\Z""")
# Issuers' leading digits, each with the lengths that it uses.
_ISSUED = re.compile(
    rb"4(?:\d{12}|\d{15}|\d{18})|(?:5[0-8]|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12}|(?:35|6\d)\d{14,17}"
)
# Kinds so short or rare that only their grouping tells them from an id.
_SHORT_CARD = re.compile(rb"(?:5[06-8]|6\d)\d\d \d{4} \d{4}|(?:1800|2131)(?: ?\d{4}){2} ?\d{3}")
_IN_A_LONGER_NUMBER = re.compile(rb"\d[.-]|.[+/=_]|[a-fA-F]-")
_GOES_ON = re.compile(rb"[.:/-]\d")
_GROUP_ENDS = re.compile(rb"\w(?=\W|\Z)")
_NOT_DIGITS = re.compile(rb"\D")
_DECIMAL = re.compile(rb"\+\d+\.\d+")
_DATE = re.compile(rb"\d\d[/-]\d\d[/-]\d{2,4}\b")
_NORTH_AMERICAN = re.compile(rb"(?:1\W)?\(?[2-9]\d\d\W+\d{3}\W\d{4}")
SHORTEST_NATIONAL = 9


def _email(text: bytes, start: int, end: int) -> Span | None:
    if _NOT_A_MAILBOX.fullmatch(text, start, end) or _URL_USER.search(text, max(start - 100, 0), start):
        return None
    is_user_at_host = text.endswith(b"://", 0, start) and not text.startswith(b":", end)
    return None if is_user_at_host else (start, end)


def _group_ends(text: bytes, start: int, end: int) -> list[int]:
    """Where a number may end, furthest first: a candidate can run on into whatever follows it."""
    return [group.end() for group in _GROUP_ENDS.finditer(text, start, end)][::-1]


def _card(text: bytes, start: int, end: int) -> Span | None:
    if text[max(start - 1, 0) : start] == b"." and text[max(start - 2, 0) : start - 1].isdigit():
        return None
    for last in _group_ends(text, start, end)[:2]:
        digits = _NOT_DIGITS.sub(b"", text[start:last])
        if (_ISSUED.fullmatch(digits) or _SHORT_CARD.fullmatch(text, start, last)) and luhn.is_valid(digits.decode()):
            return start, last
    return None


def _iban(text: bytes, start: int, end: int) -> Span | None:
    for last in _group_ends(text, start, end)[:4]:
        if iban.is_valid(text[start:last].decode(), check_country=False):
            return start, last
    return None


def _phone(regions: Sequence[str], text: bytes, start: int, end: int) -> Span | None:
    number = text[start:end]
    if number.startswith(b"+"):
        if _DECIMAL.fullmatch(number) or text[max(start - 1, 0) : start].isalnum():
            return None
        ends = _group_ends(text, start, end)[:3]
        last = next((last for last in ends if _is_valid(text[start:last], None)), None)
        # Ranges are opened faster than any list of them is updated, so the right length is enough.
        last = last or next((last for last in ends if _is_valid(text[start:last], None, by_length=True)), None)
        return (start, last) if last else None
    if _IN_A_LONGER_NUMBER.fullmatch(text, max(start - 2, 0), start) and text[start - 1] != ord("="):
        return None
    if _GOES_ON.match(text, end) or _DATE.match(number) or len(_NOT_DIGITS.sub(b"", number)) < SHORTEST_NATIONAL:
        return None
    known = _NORTH_AMERICAN.fullmatch(number) or any(_is_valid(number, region) for region in regions)
    return (start, end) if known else None


@lru_cache(maxsize=4096)
def _is_valid(number: bytes, region: str | None, by_length: bool = False) -> bool:
    try:
        parsed = phonenumbers.parse(number.decode(), region)
    except phonenumbers.NumberParseException:
        return False
    if by_length:
        return phonenumbers.is_possible_number_with_reason(parsed) == phonenumbers.ValidationResult.IS_POSSIBLE
    if not phonenumbers.is_valid_number(parsed):
        return False
    # Some valid number has almost any digits, so one with no country code must be written as its country writes it.
    national = phonenumbers.format_number(parsed, phonenumbers.PhoneNumberFormat.NATIONAL).encode()
    written, expected = re.findall(rb"\d+", number), re.findall(rb"\d+", national)
    same_digits = b"".join(written) == b"".join(expected)
    return region is None or (same_digits and (written[0] == expected[0] or len(written) == 1))


def _labelled(kind: Kind, label: str, fewest_digits: int) -> Detector:
    """A number that is called what it is needs no checksum."""
    number = rf"\+?\(?\d(?:[ ()./-]{{0,2}}\d){{{fewest_digits - 1},22}}"
    return Detector(kind, compile_pattern(f"(?i)(?:{label}){_LABEL_TO_VALUE}(?P<value>{number})"))


def detectors(phone_regions: Sequence[str]) -> tuple[Detector, ...]:
    return (
        Detector("card", compile_pattern(CARD), _card, overlapping=True),
        _labelled("card", CARD_LABEL, 12),
        Detector("bank", compile_pattern(IBAN), _iban, overlapping=True),
        _labelled("bank", BANK_LABEL, 6),
        Detector("email", compile_pattern(EMAIL), _email),
        Detector("phone", compile_pattern(PHONE), partial(_phone, [region.upper() for region in phone_regions])),
        _labelled("phone", PHONE_LABEL, 7),
    )
