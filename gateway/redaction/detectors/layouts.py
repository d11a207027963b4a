"""Finds secrets by their position: in a command, a call, a known file format, a list or a Kubernetes Secret."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain

from minicpm_runtime.gateway.patterns import match_end
from minicpm_runtime.gateway.redaction.detectors.base import PatternDetector
from minicpm_runtime.gateway.redaction.detectors.keywords import ANY_PASSWORD, PASSWORD
from minicpm_runtime.gateway.redaction.detectors.values import is_path, is_random_key, is_reference, is_technical_term
from minicpm_runtime.gateway.redaction.findings import Finding, Span

REACH_BYTES = 400  # how many bytes from its keyword a secret may end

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
# Keywords, each with a pattern for what follows it. The last named group that matches is the secret.
LAYOUTS = {
    r"\bsshpass": rf" -p ?{_ARGUMENT}",
    r"\bhttp --?a\w*|\bhttps --?a\w*|\bxh --?a\w*|\bstats auth|\]:587|\]:465": rf"[ =]++[^\s:]+:{_ARGUMENT}",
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

LONGEST_MANIFEST = 1 << 14

_ANY_LIST = rf"""{ANY_PASSWORD}|(?:keys|tokens|secrets)["']?(?::\r?\n|(?::| =) ?\[)"""
LIST = rf"""(?i)(?:{PASSWORD}|keys|tokens|secrets)["']?(?::\r?\n|(?::| =) ?\[\s*[^\]])"""
RECOVERY_CODES = "recovery[ _-]codes|backup[ _-]codes|scratch[ _-]codes|恢复码|备用码"
SECRET_KIND = r"""kind"?: ?"?Secret\b"""

_ITEM = re.compile(rb"""\s*+(?:- ++(?P<bare>[^\0- "':]++)(?![^\r\n])|[-,]?\s*+["'](?P<quoted>[^\0- "']++)["'](?!:))""")
_CODE = re.compile(
    rb"""(?>(?:[\s,"'*`\[-]++|\d\d?[.)] )+)((?=[\w-]{0,12}\d)(?:\d{4} \d{4}|[^\W_]{4,}+(?:-\w{4,})+|[^\W_]{8,}))"""
)
_TO_THE_CODES = re.compile(rb"[^\n:]{0,80}:?")
_DATA = re.compile(rb"""\b(?:data|stringData)(?::\r?\n|": ?\{)""")
_DIVIDER = re.compile(rb"---(?<![-#=]---)(?<![-#=\w] ---)\r?\n")  # behind any gutter, but not as a comment's end
_NO_MEMBER = rb"(?: *+(?:#[^\n\0]*+)?\r?\n)*"
_MAPPING = re.compile(rb"(?<=\{)[^{}\0]*|%s( +)[^\n\0]*(?:\n%s\1[^\n\0]*)*" % (_NO_MEMBER, _NO_MEMBER))
_MEMBER = re.compile(rb"""[\w"]: ?["']?([^\0- "'][^\0\x01\r\n"']{3,})""")


def _secret_in(found: re.Match[bytes] | None) -> Iterator[Span]:
    """Yields the last named group of a layout's match, unless it is a reference, a path or a technical term."""
    if found and (group := found.lastgroup):
        value = found[group]
        if not (is_reference(value) or is_path(value) or (group == "mixed" and is_technical_term(value))):
            yield found.span(group)


def _layout_detector(keywords: str, layout: str) -> PatternDetector:
    pattern = re.compile(layout.encode())

    def extract(text: bytes, _: int, end: int) -> Iterator[Span]:
        return _secret_in(pattern.match(text, end, end + REACH_BYTES))

    return PatternDetector("assignment", keywords, extract)


def _piped(text: bytes, start: int, _: int) -> Iterator[Span]:
    """Yields what `echo` pipes into a command that reads a password."""
    return _secret_in(_ECHOED.search(text, max(start - REACH_BYTES, 0), start))


def _list_items(text: bytes, start: int, end: int) -> Iterator[Span]:
    position = text.find(b"[", start, end) + 1 or end
    are_passwords = text[start : start + 3].lower() not in (b"key", b"tok", b"sec")
    while item := _ITEM.match(text, position):
        value, position = item[item.lastgroup or 0], item.end()
        if is_random_key(value) or (are_passwords and not value.isalpha() and not is_reference(value)):
            yield item.span(item.lastgroup or 0)


def _recovery_codes(text: bytes, _: int, end: int) -> Iterator[Span]:
    position = match_end(_TO_THE_CODES, text, end)
    while code := _CODE.match(text, position):
        position = code.end()
        yield code.span(1)


class KubernetesSecrets(PatternDetector):
    """Finds every value under `data` or `stringData` in a YAML or JSON document whose kind is Secret."""

    def find(self, text: bytes, within: Sequence[Span]) -> Iterator[Finding]:
        read_to = 0  # a list of Secrets has no `---` between them, so each is read from where the last one stopped
        for kind in chain.from_iterable(self.pattern.finditer(text, *span) for span in within):
            earliest, latest = max(kind.start() - LONGEST_MANIFEST, read_to), kind.end() + LONGEST_MANIFEST
            first = max((each.end() for each in _DIVIDER.finditer(text, earliest, kind.start())), default=earliest)
            divider = _DIVIDER.search(text, max(kind.end(), read_to), latest)
            last = divider.start() if divider else latest
            read_to = last if divider else last - len(b'stringData": {')
            while data := _DATA.search(text, first, last):
                first = match_end(_MAPPING, text, data.end(), data.end() + LONGEST_MANIFEST)
                members = _MEMBER.finditer(text, data.end(), first)
                yield from ((*member.span(1), self.kind) for member in members if not is_reference(member[1]))


DETECTORS = (
    *(_layout_detector(rf"\b(?:{commands}) ", _OPTIONS + option + _ARGUMENT) for option, commands in OPTIONS.items()),
    *(_layout_detector(keywords, layout) for keywords, layout in LAYOUTS.items()),
    PatternDetector("assignment", PIPED_INTO, _piped, prefilter="echo "),
    PatternDetector("assignment", rf"{PASSWORD_HASH}[\w./=,+$]{{28,}}", prefilter=PASSWORD_HASH),
    PatternDetector("assignment", LIST, _list_items, prefilter=_ANY_LIST),
    PatternDetector("assignment", f"(?i){RECOVERY_CODES}", _recovery_codes),
    KubernetesSecrets("assignment", SECRET_KIND),
)
