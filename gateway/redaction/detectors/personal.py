"""Finds e-mail addresses, and card and bank numbers."""

import re
from collections.abc import Iterator

from stdnum import iban, luhn

from minicpm_runtime.gateway.redaction.detectors.base import PatternDetector, text_before
from minicpm_runtime.gateway.redaction.findings import Kind, Span

# Scripts that put spaces between words. In the others an address cannot be told from the sentence round it.
_LETTER = r"A-Za-z\x{c0}-\x{d6}\x{d8}-\x{f6}\x{f8}-\x{24f}\x{300}-\x{52f}\x{1e00}-\x{1eff}"
_CJK = r"\x{3040}-\x{30ff}\x{4e00}-\x{9fff}\x{ac00}-\x{d7af}"
_DOMAIN = rf"(?:[{_LETTER}\d-]+\.)+(?:xn--[a-z\d]+|[{_LETTER}]{{2,}})|[{_CJK}]+\.(?:[a-z]{{2,}}|[{_CJK}]{{2}})"
EMAIL = rf"(?:[{_LETTER}\d_](?:[{_LETTER}\d_.%+-]|'[{_LETTER}])*|[{_CJK}]{{1,4}})@(?:{_DOMAIN})"
SPELT_OUT = r"(?i)[\w.+-]+ ?[\[(]at[\])] ?[\w-]+(?:(?: ?[\[(]dot[\])] ?|\.)[a-z][\w-]+)+"
_MAESTRO = r"(?:50(?:18|20|38)|5[6-8]\d\d|6304|6390|6759|676[1-3]|0604)"  # the only cards as short as 12 digits
CARD = (
    r"\b(?:[2-6]\d{3}|1800)(?:\d{9,15}|[ .-]\d{6}[ .-]\d{4,5}|(?:[ .-]{1,2}\d{4}){2}[ .-]{1,2}\d{1,4}(?:[ -]\d{3})?)\b"
    rf"|\b{_MAESTRO}(?:[ -]?\d{{4}}){{2}}\b"
)
IBAN = (
    r"\b(?:[A-Z]{2}\d\d(?:[ -]?[A-Z\d]{4}){2,7}(?:[ -]?[A-Z\d]{1,3})?"
    r"|[a-z]{2}\d\d[a-z]{0,4}\d{10,26}(?:[a-z]\d{2,11})?)\b"
)
NUMBER = r"(?:[ _-]?(?:number|nummer|num|no\.?|nr\.?|#))"
CARD_LABELS = rf"(?:card|\bcc|karten){NUMBER}|credit[ _-]?card|debit[ _-]?card|卡号|卡號|信用卡|银行卡|カード番号"
BANK_LABELS = (
    rf"(?:checking|savings|beneficiary) account|(?:account|acct|\bacc|a/c|routing|konto){NUMBER}"
    r"|bank[ _-]?account|sort[ _-]?code|\baba\b|\bbsb\b|\bclabe\b|账号|帐号|帳號|账户(?:号码)?|口座番号"
)
AFTER_A_BRANCH = r"(?:sort[ _-]?code|\bbsb|\baba|routing)[^a-z\n]+(?:(?:number|no)[^a-z\n]+)?acc(?:oun)?t?"
_LABEL_TO_VALUE = r"""(?:\\*["'])?(?: is| at| on|是|为|は)?[ \t:：=#>*]*(?:\\*["'\x01])?"""

_NOT_A_MAILBOX = re.compile(rb"git@.*|.*@\dx\.\w+|.*\.(?:png|jpe?g|gif|svg|webp|js|ts|css|json|service|patch|diff)")
_URL_USER = re.compile(rb"""://[\w.%@-]*:(?!\d{2,5}[/?#,;])[^\s,"']*\Z""")
# Issuers' leading digits, each with the lengths that it uses.
_ISSUED = re.compile(
    rb"4(?:\d{12}|\d{15}|\d{18})|(?:5[0-8]|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12}|(?:35|6\d)\d{14,17}"
    rb"|(?:1800|2131)\d{11}|%s\d{8,15}" % _MAESTRO.encode()
)
_IN_A_LONGER_NUMBER = re.compile(rb"(?:\d\.|-[\da-f]{4}-)\Z")  # a fraction, or the end of a UUID
_GROUP_ENDS = re.compile(rb"\w\b")
_NOT_DIGITS = bytes(set(range(256)) - set(b"0123456789"))
URL_LOOKBEHIND_BYTES = 100


def _email(text: bytes, start: int, end: int) -> Iterator[Span]:
    before = text_before(text, start, URL_LOOKBEHIND_BYTES)
    is_user_at_host = before.endswith(b"://") and not text.startswith(b":", end)
    if not (is_user_at_host or _NOT_A_MAILBOX.fullmatch(text, start, end) or _URL_USER.search(before)):
        yield start, end


def digits_of(number: bytes) -> bytes:
    return number.translate(None, _NOT_DIGITS)


def group_ends(text: bytes, start: int, end: int) -> list[int]:
    """Returns where a number may end, furthest first, since a candidate can run on into what follows it."""
    return [group.end() for group in _GROUP_ENDS.finditer(text, start, end)][::-1]


def _card(text: bytes, start: int, end: int) -> Iterator[Span]:
    if not _IN_A_LONGER_NUMBER.search(text, max(start - len("-0000-"), 0), start):
        for last in group_ends(text, start, end)[:2]:
            if _ISSUED.fullmatch(digits := digits_of(text[start:last])) and luhn.is_valid(digits.decode()):
                yield start, last
                return


def _iban(text: bytes, start: int, end: int) -> Iterator[Span]:
    for last in group_ends(text, start, end)[:4]:
        if iban.is_valid(text[start:last].decode(), check_country=False):
            yield start, last
            return


def labelled(kind: Kind, labels: str, fewest_digits: int) -> PatternDetector:
    """Returns a detector for a number that follows one of these labels, and so needs no checksum."""
    number = rf"\+?\(?\d(?:[ ()./-]{{0,2}}\d){{{fewest_digits - 1},22}}"
    label = f"(?i)(?:{labels}){_LABEL_TO_VALUE}"
    return PatternDetector(kind, f"{label}(?P<value>{number})", prefilter=rf"{label}\+?\(?\d")


DETECTORS = (
    PatternDetector("card", CARD, _card, overlapping=True),
    labelled("card", CARD_LABELS, fewest_digits=12),
    PatternDetector("bank", IBAN, _iban, overlapping=True),
    labelled("bank", BANK_LABELS, fewest_digits=6),
    labelled("bank", AFTER_A_BRANCH, fewest_digits=6),
    PatternDetector("email", EMAIL, _email, prefilter=r"\S@[^\s.]+\."),
    PatternDetector("email", SPELT_OUT, prefilter=r"[\[(]at[\])]"),
)
