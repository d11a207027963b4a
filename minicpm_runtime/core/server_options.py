"""The address, TLS files and shutdown timeout of the gateway's HTTP server."""

import errno
import ipaddress
import socket
import ssl

from msgspec import Struct
from msgspec.structs import replace

from minicpm_runtime.core.errors import ConfigError

WILDCARD_TO_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class ServerOptions(Struct, frozen=True):
    host: str = "127.0.0.1"
    port: int = 4000
    backlog: int = 65535
    tls_cert: str | None = None
    tls_key: str | None = None
    shutdown_seconds: float = 30.0

    @property
    def url(self) -> str:
        host = WILDCARD_TO_LOOPBACK.get(self.host, self.host)
        return f"{'https' if self.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{self.port}"

    @property
    def resolves_to_loopback(self) -> bool:
        found = socket.getaddrinfo(self.host, None)
        return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)

    def tls_context(self) -> ssl.SSLContext | None:
        if not (self.tls_cert or self.tls_key):
            return None
        if not (self.tls_cert and self.tls_key):
            raise ConfigError("--tls-cert and --tls-key go together")
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except OSError as error:
            raise ConfigError(
                f"{self.tls_cert} and {self.tls_key} are not a PEM certificate and its unencrypted key: {error}"
            ) from None
        return context

    def with_free_port(self) -> "ServerOptions":
        """Checks that the port is free, and replaces port 0 with one that is."""
        if not self.host:
            raise ConfigError("--host is empty; give an address, such as 127.0.0.1")
        try:
            family, *_, address = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0]
            with socket.create_server(address, family=family) as server:
                return replace(self, port=server.getsockname()[1])
        except (OSError, UnicodeError) as error:
            raise self.bind_error(error) from None

    def bind_error(self, error: Exception) -> ConfigError:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            return ConfigError(
                f"port {self.port} on {self.host} is in use; end what holds it or pick another with --port"
            )
        return ConfigError(f"cannot listen on {self.host} port {self.port}: {error}; check --host and --port")
