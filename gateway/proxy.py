"""The front door: who may come in."""

import hmac
import ipaddress
import re
from collections.abc import Iterable

from aiohttp import web

from minicpm_runtime.core.errors import ConfigError, RequestFailedError
from minicpm_runtime.gateway.settings import is_loopback

KEY_HEADERS = ("authorization", "x-api-key", "x-minicpm-key")
HOST = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::\d+)?")


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _host_name(header: str) -> str:
    found = HOST.fullmatch(header.lower())
    return (found[1] or found[2]).removesuffix(".") if found else header.lower()


class FrontDoor:
    def __init__(self, key: str, bound_host: str, allowed_hosts: Iterable[str]) -> None:
        if not key.strip():
            raise ConfigError("The gateway does not run without a key: unset MINICPM_RUNTIME_API_KEY to generate one")
        self._key = key.encode()
        self._names = {_host_name(name) for name in ("localhost", "127.0.0.1", bound_host, *allowed_hosts)}
        self._on_network = not is_loopback(bound_host)
        self._last_own_host = "localhost"

    def check_origin(self, request: web.BaseRequest) -> None:
        """A web page can reach a loopback port, by its address or by pointing its own name there."""
        host = request.headers.get("host", "")
        if host != self._last_own_host and not self._is_own(_host_name(host)):
            advice = "to allow another name, add it to allowed_hosts under [runtime]"
            raise RequestFailedError(403, "host_not_allowed", f"The Host header does not name this machine; {advice}")
        self._last_own_host = host
        origin = request.headers.get("origin")
        if origin is not None and origin.lower() != f"{request.scheme}://{host.lower()}":
            raise RequestFailedError(403, "origin_not_allowed", "Web pages of other origins may not call this gateway")

    def _is_own(self, name: str) -> bool:
        return name in self._names or is_loopback(name) or (self._on_network and _address(name) is not None)

    def check_key(self, request: web.BaseRequest) -> None:
        for name in KEY_HEADERS:
            if value := request.headers.get(name):
                offered = value[7:] if value[:7].lower() == "bearer " else value
                if hmac.compare_digest(offered.strip().encode(errors="surrogateescape"), self._key):
                    return
        advice = "send the one that `minicpm-runtime key` prints as a bearer token, x-api-key or x-minicpm-key"
        raise RequestFailedError(401, "invalid_api_key", f"The key is missing or wrong: {advice}")
