"""Secrets known by where they stand: in a command, a call or a file whose layout gives them no name."""

import re
from collections.abc import Iterator

from minicpm_runtime.gateway.patterns import compile_pattern
from minicpm_runtime.gateway.redaction.detectors.values import is_path, is_reference
from minicpm_runtime.gateway.redaction.detectors.words import is_technical_term
from minicpm_runtime.gateway.redaction.findings import Detector, Span, each

REACH = 400  # bytes on either side of a landmark

_QUOTED = r"""(?P<quote>["'])(?P<quoted>[^\0\n]{3,200}?)(?P=quote)"""
_ARGUMENT = rf"""(?:{_QUOTED}|(?P<bare>[^\0- "'\\`<|-](?>(?:(?!;\s)[^\0- "'\\`]){{2,}})))"""
_LAST_WORD = rf" +(?![=:]){_ARGUMENT}(?! [a-z])"  # with more words after it, this is prose
_OPTIONS = r" *(?:(?:\\\r?\n|[^\s|;&]+) +){0,16}?"
_SECRET_NAME = r"[\w/.-]{0,80}(?i:password|secret|token|api_?key)[\w/.-]{0,40}"
_AN_ARGUMENT = r"[^\0\n,()]{1,120}, ?"
_MIXED = r"""(?=[^\s"']*\d)(?=[^\s"']*[A-Za-z])(?P<mixed>[\w!@#$%^&*+?~-]{8,}+)"""

# The option that comes before a secret, and the commands that take it so.
OPTIONS = {
    "-p": r"mysql\w*|mariadb[\w-]*|7za? [aetx]|rar [aetx]|unrar [aetx]",
    "-p +": r"docker login|podman login|az login|oc login|cf login|registry login|mongo\w+|cqlsh|useradd|vsce \w+",
    "-P +": "zip|unzip|sqlcmd|bcp|ipmitool|mosquitto_[ps]ub",
    "-k +": "openssl enc",
    "-w +": r"ldap\w+|add-generic-password|add-internet-password",
    "-a +": "redis-cli|valkey-cli",
    "-c +": r"snmp\w+",
    r"-U ?[^\s%]+%": "smbclient|rpcclient",
    r"-u +[^\s,]+,": "lftp",
    "/p:": "xfreerdp|wfreerdp",
    "-(?:b|-body) +": "gh secret set",
}
# Cues, and what follows them as far as the secret.
AFTER = {
    r"\bsshpass": rf" -p ?{_ARGUMENT}",
    r"\bhttp --?a\w*|\bhttps --?a\w*|\bxh --?a\w*|\bstats auth|\]:587|\]:465": rf"[ =]+[^\s:]+:{_ARGUMENT}",
    r"\bnet user": rf" \S+ (?!/){_ARGUMENT} /",
    r"\bsqlplus |\bexpdp |\bimpdp |jdbc:oracle:\w+:|NEO4J_AUTH[=:] ?": r"(?:-\w+ )*\w+/(?P<bare>[^\0- @]{3,})",
    r"\bsnmp-server community |\benable secret |\benable password |::add-mask::": rf"(?:\d )?{_ARGUMENT}",
    r"\bsecret [05789] |\bpassword [05789] ": _MIXED,  # on a router
    r"\bhtpasswd": rf" -\w*b\w* \S+ \S+ {_ARGUMENT}",
    r"\bmc alias set": rf" \S+ \S+ \S+ {_ARGUMENT}",
    r"ctl add_user|ctl change_password|\bwpa_passphrase": rf" \S+ {_ARGUMENT}",
    r"\bvault login|\bConvertTo-SecureString|\bKey Content +:": rf"(?: -String)? {_ARGUMENT}",
    r" --password|-storepass|-keypass|\brequirepass|\bmasterauth|\baws_secret_access_key": _LAST_WORD,
    r'-requirepass",|-password",|-token",|-Token",|-key",|-Key",': rf'\s*"(?!-){_MIXED}"',  # a command as a list
    r"\bENV |\bsetx |\bsetenv |\bset -g?x ": rf"\w{{0,60}}(?:PASSWORD|SECRET){_LAST_WORD}",
    r"\bmachine \S+ +login|\bmachine \S+\r?\n": rf"(?:\s*login)? \S+\s+password {_ARGUMENT}",  # .netrc
    r":543\d:|:643\d:": r"[\w*-]+:[\w*-]+:(?P<bare>(?:\\\\|(?!\\n)[^\0- ]){3,})",  # .pgpass
    "IDENTIFIED WITH |identified with ": rf"\S+ (?i:by|as) {_QUOTED}",
    "AUTH_SALT|LOGGED_IN_SALT|NONCE_SALT|LOGGED_IN_KEY|NONCE_KEY": rf"""["'], *{_QUOTED} ?\);""",  # WordPress
    r"password is generated for \S+: ": r"(?P<bare>[^\0- ]{6,})",  # MySQL
    r'name="password"\r?\n': r"\s*\n *(?P<bare>[^\0- <]{3,})",  # a form's part
    r"\broot ?[/:]|\badmin ?[/:]|\bubuntu:": rf"(?<![/.]root.)(?<![/.]admin.)(?:(?<= /) )?{_MIXED}(?![/.]\w)",
    r"""'AC[0-9a-f]{32}|"AC[0-9a-f]{32}""": r"\W{1,5}(?P<bare>[0-9a-f]{32})\b",  # Twilio's account, then its token
    "提取码": r":? ?(?P<bare>\w{4})\b",
    r" -u \S+ -p |-pass |auth_pass ": _MIXED,
    r"\bPSK ": _QUOTED,
    r"PWD=\{|Pwd=\{": r"(?P<bare>[^\0- {}]{3,})\}",  # ODBC
    r"\boption key |\bpassphrase (?:for \w[\w ]{0,30} )?is ": _QUOTED,
    # Calls
    r"KeySpec\(|\bbcrypt\.hash\w*\(|\bbcrypt\.checkpw\(|\bbcrypt\.compare\w*\(": rf"b?{_QUOTED}",
    r"auth ?= ?\(|BasicAuth\(|DigestAuth\(|\.login\(|Credentials?\(|\.getConnection\(|WiFi\.begin\(": (
        rf"(?:{_AN_ARGUMENT}){{1,2}}{_QUOTED}\)"
    ),
    r"onnect\(|Auth\(|auth\(|uthenticate\(|ogin\(|PDO\(|__construct\(|Client\(|\.sign\(|\.verify\(|Hmac\(|crypt\(": (
        rf"""(?:{_AN_ARGUMENT}){{1,4}}?b?["']{_MIXED}["']"""
    ),
    # A name, and its value some fields later: Terraform and AWS
    r'\bvariable "': rf'{_SECRET_NAME}" \{{[^{{}}]*?default += {_QUOTED}',
    r'\boutput "': rf'{_SECRET_NAME}" \{{[^{{}}]*?value += {_QUOTED}',
    r'"sensitive": ?true,|"random_password",': rf'[^\0]*?"(?:value|result)": ?{_QUOTED}',
    r'"ParameterKey": ?"|"Name": ?"': rf'{_SECRET_NAME}",[^{{}}]*?"(?:Parameter)?Value": ?{_QUOTED}',
}
PIPED_INTO = r"\| ?(?:sudo -S|(?:sudo )?(?:chpasswd|passwd --stdin)|\w+ login\b)|> ?\S*(?:passw|secret|token)"
PASSWORD_HASH = r"(?:\$(?:[156y]|2[aby]|apr1|argon2i?d?)|pbkdf2_sha256|SCRAM-SHA-256)\$"

_ECHOED = re.compile(rf"echo (?:-n )?{_ARGUMENT} ?\Z".encode())


def _secret_in(found: re.Match[bytes] | None) -> Iterator[Span]:
    if found and (group := found.lastgroup):
        value = found[group]
        if not (is_reference(value) or is_path(value) or (group == "mixed" and is_technical_term(value))):
            yield found.span(group)


def _after(cues: str, layout: str) -> Detector:
    pattern = re.compile(layout.encode())

    def judge(text: bytes, _: int, end: int) -> Iterator[Span]:
        return _secret_in(pattern.match(text, end, end + REACH))

    return Detector("assignment", compile_pattern(cues), judge, cues=each(cues))


def _piped(text: bytes, start: int, _: int) -> Iterator[Span]:
    return _secret_in(_ECHOED.search(text, max(start - REACH, 0), start))


DETECTORS = (
    *(
        _after("|".join(rf"\b{command} " for command in each(commands)), _OPTIONS + option + _ARGUMENT)
        for option, commands in OPTIONS.items()
    ),
    *(_after(cues, layout) for cues, layout in AFTER.items()),
    Detector("assignment", compile_pattern(PIPED_INTO), _piped, cues=["echo "]),
    Detector("assignment", compile_pattern(rf"{PASSWORD_HASH}[\w./=,+$]{{28,}}"), landmarks=[PASSWORD_HASH]),
)
