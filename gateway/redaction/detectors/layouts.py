"""Secrets known by where they stand: in a command, a call or a file whose layout gives them no name."""

import re
from collections.abc import Callable

from minicpm_runtime.gateway.patterns import compile_pattern
from minicpm_runtime.gateway.redaction.detectors.values import is_path, is_reference
from minicpm_runtime.gateway.redaction.findings import Detector, Span

REACH = 400  # bytes on either side of a landmark

_QUOTED = r"""(?P<quote>["'])(?P<quoted>[^\0\n]{3,200}?)(?P=quote)"""
_ARGUMENT = rf"""(?:{_QUOTED}|(?P<bare>[^\0- "'\\`<|-](?>(?:(?!;\s)[^\0- "'\\`]){{2,}})))"""
_LAST_WORD = rf" +(?![=:]){_ARGUMENT}(?! [a-z])"  # with more words after it, this is prose
_OPTIONS = r"(?: +(?:\\\r?\n|[^\s|;&]+)){0,16}? +"
_SECRET_NAME = r"[\w/.-]{0,80}(?i:password|secret|token|api_?key)[\w/.-]{0,40}"

# A landmark, and what follows it as far as the secret.
AFTER = {
    r"\bmysql\w{0,8}|\bmariadb": rf"{_OPTIONS}-p{_ARGUMENT}",
    r"\bsshpass": rf" -p ?{_ARGUMENT}",
    r"\b(?:docker|podman|az|oc|registry) login|\bmongo(?:sh|dump|restore)": rf"{_OPTIONS}-p +{_ARGUMENT}",
    r"\b(?:un)?zip": rf"{_OPTIONS}-P +{_ARGUMENT}",
    r"\b7za? [aetx]|\b(?:un)?rar [aetx]": rf"{_OPTIONS}-p{_ARGUMENT}",
    r"\bopenssl enc": rf"{_OPTIONS}-k +{_ARGUMENT}",
    r"\bldap(?:search|add|modify|delete|whoami)": rf"{_OPTIONS}-w +{_ARGUMENT}",
    r"\b(?:smb|rpc)client": rf"{_OPTIONS}-U ?[^\s%]+%{_ARGUMENT}",
    r"\b(?:https?|xh) (?:-a|--auth)": rf"[ =][^\s:]+:{_ARGUMENT}",
    r"\b[xw]freerdp": rf"{_OPTIONS}/p:{_ARGUMENT}",
    r"\bbcrypt\.(?:hash\w*|checkpw|compare\w*)\(": rf"b?{_QUOTED}",
    r"\bnet user": rf" \S+ (?!/){_ARGUMENT} /",
    r"\bsqlplus |jdbc:oracle:\w+:": r"(?:-\w+ )*\w+/(?P<bare>[^\0- @]{3,})",
    r"\bsnmp-server community|\benable (?:secret|password)(?: \d)?": rf" {_ARGUMENT}",
    r"\bredis-cli": rf"{_OPTIONS}-a +{_ARGUMENT}",
    r"\bsqlcmd|\bipmitool|\bmosquitto_[ps]ub": rf"{_OPTIONS}-P +{_ARGUMENT}",
    r"\bhtpasswd": rf" -\w*b\w* \S+ \S+ {_ARGUMENT}",
    r"\bgh secret set": rf"{_OPTIONS}(?:-b|--body) +{_ARGUMENT}",
    r"\bvault login|\bConvertTo-SecureString": rf"(?: -String)? {_ARGUMENT}",
    r" --password|-(?:store|key)pass|\brequirepass|\bmasterauth|\baws_secret_access_key": _LAST_WORD,
    r"\bENV |\bset(?:x|env| -g?x) ": rf"\w{{0,60}}(?:PASSWORD|SECRET){_LAST_WORD}",
    r"\bmachine ": rf"\S+\s+login \S+\s+password {_ARGUMENT}",  # .netrc
    r"\bauth ?= ?\(|BasicAuth\(|\.login\(|Credentials?\(|\.getConnection\(": (
        rf"""(?:[^\0\n,()]{{1,120}}, ?){{1,2}}{_QUOTED}\)"""
    ),
    r'\bvariable "': rf'{_SECRET_NAME}" \{{[^{{}}]*?default += {_QUOTED}',  # Terraform
    r'"(?:ParameterKey|Name)": ?"': rf'{_SECRET_NAME}",[^{{}}]*?"(?:Parameter)?Value": ?{_QUOTED}',  # AWS
    r":[56]43\d:": r"[\w*-]+:[\w*-]+:(?P<bare>(?:\\\\|(?!\\n)[^\0- ]){3,})",  # .pgpass
}
# A landmark, and what leads up to it from the secret.
BEFORE = {
    r"\| ?(?:sudo -S|(?:sudo )?chpasswd|\w+ login\b)": rf"echo (?:-n )?{_ARGUMENT} ?\Z",
}
PASSWORD_HASH = r"\$(?:[156y]|2[aby]|apr1|argon2i?d?)\$[\w./=,+$]{28,}"


def _secret_in(found: re.Match[bytes] | None) -> Span | None:
    if found is None:
        return None
    group = "quoted" if found.groupdict().get("quoted") else "bare"
    return None if is_reference(found[group]) or is_path(found[group]) else found.span(group)


def _after(layout: str) -> Callable[[bytes, int, int], Span | None]:
    pattern = re.compile(layout.encode())
    return lambda text, _, end: _secret_in(pattern.match(text, end, end + REACH))


def _before(layout: str) -> Callable[[bytes, int, int], Span | None]:
    pattern = re.compile(layout.encode())
    return lambda text, start, _: _secret_in(pattern.search(text, max(start - REACH, 0), start))


DETECTORS = (
    *(Detector("assignment", compile_pattern(landmark), _after(layout)) for landmark, layout in AFTER.items()),
    *(Detector("assignment", compile_pattern(landmark), _before(layout)) for landmark, layout in BEFORE.items()),
    Detector("assignment", compile_pattern(PASSWORD_HASH)),
)
