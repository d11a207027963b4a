"""Finds credentials by their shape: providers' keys and tokens, JWTs, private keys, and passwords in URLs."""

import re
from collections.abc import Iterator

from minicpm_runtime.gateway.patterns import match_end
from minicpm_runtime.gateway.redaction.detectors.base import PatternDetector, text_before
from minicpm_runtime.gateway.redaction.detectors.values import SAMPLE_BYTES, is_reference, looks_random
from minicpm_runtime.gateway.redaction.findings import Span

# Issuers change the length of their keys more often than the prefix, so only the prefix has to match.
PREFIXES = {
    "models": "sk-|sk_|gsk_|hf_|api_org_|r8_|xai-|pplx-|nvapi-|fw_|csk-|tvly-|pcsk_|lsv2_|wandb_v1_|mcr-",
    "GitHub": "ghp_|gho_|ghu_|ghs_|ghr_|github_pat_",
    "GitLab": "glpat-|gldt-|glrt-|glptt-|glcbt-|gloas-",
    "builds": "npm_|pypi-|rubygems_|dckr_pat_|ATATT|ATBB|AKCp|sqa_|sqp_|squ_|bkua_|CCIPAT_",
    "clouds": r"AIza|ya29\.|GOCSPX-|1//0|LTAI|AKID|doo_v1_|dop_v1_|dor_v1_|dapi|pul-|tskey-|nfp_|rnd_",
    "vaults": r"hv[sbr]\.|dp\.[ps][ta]\.|dp\.st\.\w+\.|ops_eyJ",
    "data": "sbp_|sb_secret_|pscale_|glsa_|glc_|NRAK-|NRII-|sntry[su]_|phx_|PMAK-|lin_api_|ntn_|figd_",
    "messages": r"xox[abeprs][-.]|xapp-|SG\.|xkeysib-|key-|re_",
    "payments": "rk_live_|rk_test_|whsec_|shp[acps][tas]_|sq0atp-|sq0csp-|EAA",
}
_PREFIX = "|".join(PREFIXES.values())
TOKEN = rf"(?:\b|_)(?:{_PREFIX})[\w-]{{16}}|\bSG\.[\w-]{{8}}"
# Tokens that have no such prefix.
SHAPES = (
    r"\b(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}\b",  # AWS
    r"\b[0-9a-f]{32}-us\d\d?\b",  # Mailchimp
    r"\bK10[0-9a-f]{64}::\w+:\w+",  # k3s
    r"\bv[1-4]\.(?:local|public)\.[\w.-]{30,}",  # PASETO
    r"\bAGE-SECRET-KEY-1[A-Z0-9]+",
    r"\d{8,10}:AA[\w-]{30,}",  # Telegram
    r"hooks\.slack\.com/(?:services|workflows|triggers)/[\w/]{20,}",
    r"discord(?:app)?\.com/api/webhooks/[\w/-]{30,}",
    r"\bSK[0-9a-f]{32}\b",  # Twilio
    r"\bpat\w{14}\.[0-9a-f]{64}",  # Airtable
    r"\b[MNO][\w-]{23,27}\.G[\w-]{5}\.[\w-]{27,}",  # Discord
)
_ANY_SHAPE = (
    r"AKIA|ASIA|ABIA|ACCA|-us\d|K10|\.local\.|\.public\.|AGE-SECRET|:AA|hooks\.slack|/webhooks/"
    r"|\bSK[0-9a-f]|\bpat\w+\.[0-9a-f]{8}|\.G[\w-]{5}\."
)
JWT = r"\beyJ[\w-]{8,}(?:\.[\w=-]*){2,4}"
_KEY_TITLE = "(?:[A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?|OpenVPN [\\w -]{1,30}[1y]) ?-----?"
KEY_FOOTER = rf"(?m)^(?P<value>[A-Za-z\d+/]+=*)\r?\n-----END {_KEY_TITLE}"
KEY_HEADER = rf"-----? ?BEGIN {_KEY_TITLE}|PuTTY-User-Key-File-\d|LS0tLS1CRUdJTi"
URL_PASSWORD = r"://[\w.%+$@;\\-]*:|://[\w-]{20,}@"
CURL_USER = r"""(?:^|\s)(?:-u|--user|--proxy-user)[ =]['"]?[^\s:]+:"""
_BEFORE_A_KEY = r"/hooks?|/webhooks?|\.infura\.io/(?:ws/)?v3|\.quiknode\.pro|/hc-ping\.com|/webhookb2"
KEY_IN_A_PATH = rf"(?:{_BEFORE_A_KEY})/(?P<value>[\da-f][\da-f@-]{{31,}})"
_AT_A_HOST = r"@(?:tcp\(|unix\(|\d+\.\d+\.\d+\.\d|[\w.-]+:\d\d)"
PASSWORD_WITHOUT_SCHEME = rf"\w:[^\0- :%{{$]{{3,}}{_AT_A_HOST}"

_TOKEN_REST = re.compile(rb"[\w-]*(?:\.[\w-]{12,})*(?:=[\dA-F]{8}\b)?")
_CERTAIN_TOKEN = re.compile(
    rb"sk-[\w-]{0,12}[A-Za-z0-9]{20}|(?:sk-(?:ant|proj|or)|[sr]k_(?:live|test)|gh[pousr]|github_pat|glpat|xox.)[-_]"
)
_JOINED_WORDS = re.compile(rb"(?:[A-Za-z]{1,12}\d{0,3}[-_.]){2,}[A-Za-z]{1,12}\d{0,3}")
_BASE64 = re.compile(rb"[A-Za-z0-9+/=]*")
# Between the lines of a key may come headers, escapes, quotes or an editor's line numbers.
_KEY_LINE = re.compile(rb"(?:(?!-----)[^\0]){0,160}?(?:[A-Za-z0-9+/]{40,}={0,2}|[0-9a-f]{32})")
_SHORT_KEY_LINE = re.compile(rb"(?:\s|\\+[nr]){1,16}[A-Za-z0-9+/]{8,}={0,2}(?![^\s\\\x01\"'])")
_KEY_END = re.compile(rf"[^\0]{{0,160}}?-----? ?END {_KEY_TITLE}".encode())
_UP_TO_HOST = re.compile(rb"""(?:(?!://)[^\s\x01"]){1,4096}?(?=@[\w.\[${-][^\s@/\x01"']{0,256}+(?!@))""")
# A password that nobody escaped may hold `@word/`, which is no host when a dotted one follows.
_PAST_A_FALSE_HOST = re.compile(rb"""@\w+/[^\s\x01"'@/?]{1,64}(?=@[\w-]+[.:])""")
_LONG_USER = re.compile(rb"[\w-]{20,}+(?=@|:[\w-]{0,20}@)")
_PORT = re.compile(rb"\d{2,5}[/?#,;'\\)]")
_OPTION_VALUE = re.compile(rb"""[^\s\x01"']{3,256}""")
_PRIVATE_IN_BASE64 = re.compile(rb"UFJJVkFU|BSSVZBVE|QUklWQVR")  # "PRIVATE" at each of its three alignments
LONGEST_BASE64_HEADER = 60
CURL_LOOKBEHIND_BYTES = 300


def _token(text: bytes, start: int, end: int) -> Iterator[Span]:
    """Yields a token if its prefix leaves no doubt, or if it looks random past the shortest prefix, as in `sk-`."""
    start += text.startswith(b"_", start)
    sample = text[start : match_end(_TOKEN_REST, text, end, start + SAMPLE_BYTES)]
    if _CERTAIN_TOKEN.match(sample) or (not _JOINED_WORDS.fullmatch(sample) and looks_random(sample[3:])):
        yield start, match_end(_TOKEN_REST, text, end)


def _private_key(text: bytes, start: int, end: int) -> Iterator[Span]:
    """Yields a key from its header on, even one cut short. A header with no key after it is left alone."""
    if text.startswith(b"LS0t", start):  # a whole PEM file in base64, as Kubernetes keeps it
        if _PRIVATE_IN_BASE64.search(text, start, start + LONGEST_BASE64_HEADER):
            yield start, match_end(_BASE64, text, end)
        return
    position = end
    while line := _KEY_LINE.match(text, position) or _SHORT_KEY_LINE.match(text, position):
        position = line.end()
    if position > end:
        yield start, match_end(_KEY_END, text, position)


def _url_password(text: bytes, start: int, end: int) -> Iterator[Span]:
    if (user := _LONG_USER.match(text, start + len(b"://"))) and looks_random(user[0]):  # a token as the user
        yield user.span()
    if text.endswith(b":", start, end) and not _PORT.match(text, end) and (password := _UP_TO_HOST.match(text, end)):
        last = match_end(_PAST_A_FALSE_HOST, text, password.end())
        if last > password.end() or not is_reference(password[0]):
            yield end, last


def _password_without_scheme(text: bytes, start: int, end: int) -> Iterator[Span]:
    """Yields the password in `user:password@host` that has no URL scheme before it."""
    first, last = start + 2, text.rindex(b"@", start, end)
    if not (text.startswith(b"//", first) or is_reference(text[first:last])):
        yield first, last


def _curl_password(text: bytes, start: int, end: int) -> Iterator[Span]:
    password = _OPTION_VALUE.match(text, end)
    if password and b"curl" in text_before(text, start, CURL_LOOKBEHIND_BYTES) and not is_reference(password[0]):
        yield password.span()


DETECTORS = (
    PatternDetector("private_key", KEY_HEADER, _private_key, prefilter="- ?BEGIN |PuTTY-|LS0tLS1C"),
    PatternDetector("private_key", KEY_FOOTER, prefilter="-END "),
    PatternDetector("jwt", JWT, prefilter="eyJ"),
    PatternDetector("token", TOKEN, _token, prefilter=rf"(?:\b|_)(?:{_PREFIX})[\w-]{{8}}", overlapping=True),
    PatternDetector("token", "|".join(SHAPES), prefilter=_ANY_SHAPE),
    PatternDetector("url_credential", URL_PASSWORD, _url_password, prefilter=r"://[^\s/]*[:@]"),
    PatternDetector("url_credential", CURL_USER, _curl_password, prefilter=r"(?:^|\s)(?:-u|--user|--proxy-user)[ =]"),
    PatternDetector("url_credential", PASSWORD_WITHOUT_SCHEME, _password_without_scheme, prefilter=_AT_A_HOST),
    PatternDetector("url_credential", KEY_IN_A_PATH, prefilter=_BEFORE_A_KEY),
)
