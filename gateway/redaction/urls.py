"""Finds the URL that each placeholder stands in, and judges whether a host is on the user's own side."""

import ipaddress
import re
from collections.abc import Iterator
from typing import NamedTuple

from minicpm_runtime.gateway.redaction import quoting
from minicpm_runtime.gateway.redaction.placeholders import OPERATOR_LABEL, PLACEHOLDER
from minicpm_runtime.gateway.redaction.quoting import Quoting
from minicpm_runtime.gateway.redaction.regions import repeated

UNKNOWN_HOST = "an unknown host"
MAX_NESTED_URLS = 4
MAX_HOST_CHARS = 253

_SCHEME = r"""(?i:https?:|:\\?/\\?/|(?<=[("'=])//(?=[\w\[])|\b(?=www\.))[/\\]*+"""
_HOST_AND_PORT = r"(?<![\w./@:-])(?=(?:localhost|[\w-]{1,63}+\.[\w.-]{1,200}+)(?::\d{1,5}+)?"
# With no scheme, a host is told from a file's name by the query after it, or by the program that it is given to.
OPENING = re.compile(rf"{_SCHEME}|{_HOST_AND_PORT}(?:/[^\s?]{{0,200}}+)?\?[\w-]{{1,40}}+=)", re.ASCII)
_FETCHED_OPENING = re.compile(rf"{_SCHEME}|{_HOST_AND_PORT}[/?])", re.ASCII)
_FETCHER = re.compile(r"\b(?:curl|wget)\b")
# A form, or the query of a URL that starts with a variable
_FORM_FIELDS = re.compile(r"""(?:(?:-d|--data|--data-raw) ['"]?|\$[\w{}/.-]{1,200}+\?)\w{1,40}+=[^\s'"]*+""")
_NESTED_OPENING = re.compile(_SCHEME)
_AUTHORITY = re.compile(r"[^/\\?#]*+")

# A URL that a program will open runs to the next space or quote. In a shell, a quote may only join two of its parts.
_ADDRESS = re.compile(repeated(r"""[^\s"'<>`\\]++|\\(?![nrt"'])|["']{1,2}+(?=\[\[|[/?&])"""))
# Outside quotes, a shell's separators end it too.
_UNQUOTED_ADDRESS = re.compile(repeated(r"""[^\s"'<>`\\;|&]++|&(?![&\s])|\\[;|&]?|["']{1,2}+(?=\[\[|[/?&])"""))
# In prose and in tables, punctuation ends a URL too. So do Chinese, Japanese and Korean words, which follow it with no
# space, unless they start a part of it.
_CJK = r"\u3040-\u9fff\uac00-\ud7af"
_ADDRESS_IN_PROSE = re.compile(
    repeated(rf"""[^\s"'<>`\\,;|\u3000-\u303f\uff00-\uffef{_CJK}]++|(?<=[/=?&#])[{_CJK}]++|\\(?![nrt"'])""")
)
_LINK_OPENING = re.compile(r"""(?:\]\(|[=(]\\?["']|<)[\w+.-]{0,20}+\Z""")  # in Markdown, HTML or a call
_ARGUMENT_OPENING = re.compile(r"""(?:\A|["']|(?P<unquoted>[\s=]))[\w+.-]{0,20}+\Z""")
_LONGEST_OPENING = 24
_LOCAL_NAME = re.compile(r"(?!0x)[a-z_][a-z\d_-]*+")  # with no dot, such as a service of a Compose file


class UrlPlace(NamedTuple):
    """Where a placeholder stands in a URL."""

    hosts: tuple[str, ...]  # several if one URL is nested in another; none for a placeholder that is itself the host
    quoting: Quoting | None  # None in the host


def urls_of_placeholders(text: str, is_command: bool) -> dict[int, UrlPlace]:
    """Maps the offset of each placeholder that stands in a URL to its place there.

    `is_command` says that a program will act on the text: it is a shell command, or an argument that takes a URL.
    """
    places: dict[int, UrlPlace] = {}
    fetches = is_command and _FETCHER.search(text)
    for form in _FORM_FIELDS.finditer(text) if fetches else ():
        places |= {found.start(): UrlPlace((), quoting.URL_QUERY) for found in PLACEHOLDER.finditer(text, *form.span())}
    for start, end in _addresses(text, _FETCHED_OPENING if fetches else OPENING, is_command):
        places |= {start + offset: place for offset, place in _places_in(text[start:end])}
    return places


def _addresses(text: str, openings: re.Pattern[str], is_command: bool) -> Iterator[tuple[int, int]]:
    """Yields the span of each URL that may hold a placeholder, from its authority to its end."""
    for position, end in _words_with_placeholders(text):
        while position < end and (opening := openings.search(text, position, end)):
            before = text[max(opening.start() - _LONGEST_OPENING, 0) : opening.start()]
            address = _address_after(before, is_command).match(text, opening.end())
            assert address
            yield address.span()
            position = max(address.end(), opening.start() + 1)


def _address_after(before: str, is_command: bool) -> re.Pattern[str]:
    """Returns the pattern for a URL that follows this text."""
    if is_command and (argument := _ARGUMENT_OPENING.search(before)):
        return _UNQUOTED_ADDRESS if argument["unquoted"] else _ADDRESS
    return _ADDRESS if _LINK_OPENING.search(before) else _ADDRESS_IN_PROSE


def _words_with_placeholders(text: str) -> Iterator[tuple[int, int]]:
    """Yields the span of each run without a space that holds a placeholder. No URL reaches past one."""
    end = 0
    while found := PLACEHOLDER.search(text, end):
        start = max(text.rfind(" ", end, found.start()), end)
        end = space if (space := text.find(" ", found.end())) >= 0 else len(text)
        yield start, end


def _places_in(address: str) -> Iterator[tuple[int, UrlPlace]]:
    closing = address.find(")")  # of a Markdown link or a parenthesis, unless the URL opened it
    if closing >= 0 and "(" not in address[:closing] and not _NESTED_OPENING.search(address, closing):
        address = address[:closing]
    authority = _authority(address, 0)
    host_start, query_start = authority.rfind("@") + 1, (address + "?").index("?")
    is_socket = authority.endswith("@") and address.startswith("/", len(authority))  # as in postgres://app:pw@/shop
    hosts = ["localhost" if is_socket else _host(authority)]
    nested = _NESTED_OPENING.finditer(address, len(authority))
    inner = next(nested, None)
    for placeholder in PLACEHOLDER.finditer(address):
        offset = placeholder.start()
        while inner and inner.start() < offset and len(hosts) <= MAX_NESTED_URLS:
            hosts.append(_host(_authority(address, inner.end())) if len(hosts) < MAX_NESTED_URLS else UNKNOWN_HOST)
            inner = next(nested, None)
        if offset < host_start:
            yield offset, UrlPlace(tuple(hosts), quoting.URL_USERINFO)
        elif offset < len(authority):
            is_the_host = hosts[0].endswith(placeholder[0]) and placeholder[0].startswith(f"[[{OPERATOR_LABEL}")
            yield offset, UrlPlace(() if is_the_host else tuple(hosts), None)
        else:
            yield offset, UrlPlace(tuple(hosts), quoting.URL_PATH if offset < query_start else quoting.URL_QUERY)


def _authority(address: str, start: int) -> str:
    found = _AUTHORITY.match(address, start)
    assert found
    return found[0]


def _host(authority: str) -> str:
    """Returns the host without its port. It may hold placeholders."""
    host = authority.rpartition("@")[2]
    if host.startswith("[") and not host.startswith("[["):  # IPv6
        return host[1:].partition("]")[0]
    host = host.partition(":")[0].rstrip(".,;)")
    return host if 0 < len(host) <= MAX_HOST_CHARS else UNKNOWN_HOST


def is_local(host: str) -> bool:
    """Whether the host is this machine, or has a name that only a local network resolves."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return bool(_LOCAL_NAME.fullmatch(host)) or host.endswith(".localhost") or host == "host.docker.internal"
    return address.is_loopback or address.is_unspecified
