"""Secrets known by where they stand: in a command, a call or a file whose layout gives them no name."""

import re
from collections.abc import Iterator

from minicpm_runtime.gateway.patterns import compile_pattern
from minicpm_runtime.gateway.redaction.detectors.values import is_path, is_reference
from minicpm_runtime.gateway.redaction.detectors.words import is_technical_term
from minicpm_runtime.gateway.redaction.findings import Detector, Span

REACH = 400  # bytes on either side of a landmark

_QUOTED = r"""(?P<quote>["'])(?P<quoted>[^\0\n]{3,200}?)(?P=quote)"""
_ARGUMENT = rf"""(?:{_QUOTED}|(?P<bare>[^\0- "'\\`<|-](?>(?:(?!;\s)[^\0- "'\\`]){{2,}})))"""
_LAST_WORD = rf" +(?![=:]){_ARGUMENT}(?! [a-z])"  # with more words after it, this is prose
_OPTIONS = r" *(?:(?:\\\r?\n|[^\s|;&]+) +){0,16}?"
_SECRET_NAME = r"[\w/.-]{0,80}(?i:password|secret|token|api_?key)[\w/.-]{0,40}"
_MIXED = r"""(?=[^\s"']*\d)(?=[^\s"']*[A-Za-z])(?P<mixed>[\w!@#$%^&*+?~-]{8,}+)"""

# The option that comes before a secret, and the commands that take it so.
OPTIONS = {
    "-p": r"mysql\w*|mariadb[\w-]*|7za? [aetx]|(?:un)?rar [aetx]",
    "-p +": r"(?:docker|podman|az|oc|cf|registry|skopeo) login|mongo(?:sh|dump|restore|export|import)?|cqlsh",
    "-P +": r"(?:un)?zip|sqlcmd|bcp|ipmitool|mosquitto_[ps]ub",
    "-k +": "openssl enc",
    "-w +": r"ldap(?:search|add|modify|delete|whoami)|add-(?:generic|internet)-password",
    "-a +": "(?:redis|valkey)-cli",
    "-c +": "snmp(?:walk|get|set|bulkwalk)",
    r"-U ?[^\s%]+%": "(?:smb|rpc)client",
    r"-u +[^\s,]+,": "lftp",
    "/p:": "[xw]freerdp",
    "-(?:b|-body) +": "gh secret set",
}
# A landmark, and what follows it as far as the secret.
AFTER = {
    r"\bsshpass": rf" -p ?{_ARGUMENT}",
    r"\b(?:https?|xh) (?:-a|--auth)|\bstats auth|\]:(?:25|465|587)\b": rf"[ =]+[^\s:]+:{_ARGUMENT}",
    r"\bnet user": rf" \S+ (?!/){_ARGUMENT} /",
    r"\b(?:sqlplus|expdp|impdp) |jdbc:oracle:\w+:|NEO4J_AUTH[=:] ?": r"(?:-\w+ )*\w+/(?P<bare>[^\0- @]{3,})",
    r"\bsnmp-server community|\benable (?:secret|password)(?: \d)?|::add-mask::": rf" ?{_ARGUMENT}",
    r"\b(?:secret|password|key-string) [05789] ": _MIXED,  # on a router
    r"\bhtpasswd": rf" -\w*b\w* \S+ \S+ {_ARGUMENT}",
    r"\bmc alias set": rf" \S+ \S+ \S+ {_ARGUMENT}",
    r"\brabbitmqctl (?:add_user|change_password)|\bwpa_passphrase ": rf" ?\S+ {_ARGUMENT}",
    r"\bvault login|\bConvertTo-SecureString|\bKey Content +:": rf"(?: -String)? {_ARGUMENT}",
    r" --password|-(?:store|key)pass|\brequirepass|\bmasterauth|\baws_secret_access_key": _LAST_WORD,
    r'"--?(?:requirepass|password|token|api-key)",': rf"\s*(?!.-){_QUOTED}",  # a command as a list
    r"\bENV |\bset(?:x|env| -g?x) ": rf"\w{{0,60}}(?:PASSWORD|SECRET){_LAST_WORD}",
    r"\bmachine \S+(?:\s+login|\r?\n)": rf"(?:\s*login)? \S+\s+password {_ARGUMENT}",  # .netrc
    r":[56]43\d:": r"[\w*-]+:[\w*-]+:(?P<bare>(?:\\\\|(?!\\n)[^\0- ]){3,})",  # .pgpass
    r"(?i:identified with) ": rf"\S+ (?i:by|as) {_QUOTED}",
    r"""(?:AUTH|LOGGED_IN|NONCE)_(?:SALT|KEY)["'],""": rf" *{_QUOTED} ?\);",  # WordPress
    r"password is generated for \S+: ": r"(?P<bare>[^\0- ]{6,})",  # MySQL
    r'name="(?:password|passwd|token|api_?key)"\r?\n': r"\s*\n *(?P<bare>[^\0- <]{3,})",  # a form's part
    r"\b(?:root|admin|administrator)(?:[/:]| / )": rf"(?<![/.]root.)(?<![/.]admin.){_MIXED}(?![/.]\w)",
    r"\bAC[0-9a-f]": r"[0-9a-f]{31}\W{1,5}(?P<bare>[0-9a-f]{32})\b",  # Twilio's account, then its token
    # Calls
    r"\bbcrypt\.(?:hash\w*|checkpw|compare\w*)\(": rf"b?{_QUOTED}",
    r"auth ?= ?[(\[]|(?:Basic|Digest|Ntlm)Auth\(|\.login\(|Credentials?\(|\.getConnection\(|WiFi\.begin\(": (
        rf"""(?:[^\0\n,()]{{1,120}}, ?){{1,2}}{_QUOTED}[)\]]"""
    ),
    r"(?i:connect|auth|authenticate|log_?in|sign_?in|pdo|__construct|client|\.sign|\.verify|hmac|crypt|bind_s)\(": (
        rf"""(?:[^\0\n,()]{{1,120}}, ?){{1,4}}?b?["']{_MIXED}["']"""
    ),
    # A name, and its value some fields later: Terraform and AWS
    r'\bvariable "': rf'{_SECRET_NAME}" \{{[^{{}}]*?default += {_QUOTED}',
    r'"sensitive": ?true,|"random_password",': rf'[^\0]*?"(?:value|result)": ?{_QUOTED}',
    r'"(?:ParameterKey|Name)": ?"': rf'{_SECRET_NAME}",[^{{}}]*?"(?:Parameter)?Value": ?{_QUOTED}',
}
PIPED_INTO = r"\| ?(?:sudo -S|(?:sudo )?(?:chpasswd|passwd --stdin)|\w+ login\b)"
PASSWORD_HASH = (
    r"\$(?:[156y]|2[aby]|apr1|argon2i?d?)\$[\w./=,+$]{28,}|\b(?:pbkdf2_sha256|SCRAM-SHA-256)\$[\w/=+$:]{28,}"
)

_ECHOED = re.compile(rf"echo (?:-n )?{_ARGUMENT} ?\Z".encode())


def _secret_in(found: re.Match[bytes] | None) -> Iterator[Span]:
    if found and (group := found.lastgroup):
        value = found[group]
        if not (is_reference(value) or is_path(value) or (group == "mixed" and is_technical_term(value))):
            yield found.span(group)


def _after(landmark: str, layout: str) -> Detector:
    pattern = re.compile(layout.encode())

    def judge(text: bytes, _: int, end: int) -> Iterator[Span]:
        return _secret_in(pattern.match(text, end, end + REACH))

    return Detector("assignment", compile_pattern(landmark), judge)


def _piped(text: bytes, start: int, _: int) -> Iterator[Span]:
    return _secret_in(_ECHOED.search(text, max(start - REACH, 0), start))


DETECTORS = (
    *(_after(rf"\b(?:{commands}) ", _OPTIONS + option + _ARGUMENT) for option, commands in OPTIONS.items()),
    *(_after(landmark, layout) for landmark, layout in AFTER.items()),
    Detector("assignment", compile_pattern(PIPED_INTO), _piped),
    Detector("assignment", compile_pattern(PASSWORD_HASH)),
)
