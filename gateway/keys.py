"""Route keys: API keys that open one route, and those with a stricter policy.

Each is two owner-only files in the home folder's `keys`: ID.key holds the secret, for shell commands to read, and
ID.json the rest. The gateway reads them for each request, so issuing or revoking a key takes effect at once.
"""

import hmac
import re
import secrets
import time
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.core.home import write_atomically
from minicpm_runtime.gateway.policy.verdict import Policy

ROUTE_KEY = re.compile(r"mcr-route-([0-9a-f]{8})-[\w-]{43}", re.ASCII)  # its group is the key's id


class RouteKey(Struct, frozen=True):
    """All that is known about a route key, except its secret."""

    version: Literal[1]
    id: str
    name: str  # tells apart the callers of one route
    route: str
    policy: Policy  # the route's when the key was issued; no later config lets the key open a looser one
    created_at: int


class KeyStore:
    def __init__(self, home: Path) -> None:
        self._folder = home / "keys"

    def issue(self, route: str, policy: Policy, name: str) -> RouteKey:
        """Returns the key with this route, policy and name, and creates it if there is none."""
        for key in self.all():
            if (key.route, key.policy, key.name) == (route, policy, name) and self.secret_file(key).exists():
                return key
        key = RouteKey(1, secrets.token_hex(4), name, route, policy, int(time.time()))
        self._folder.mkdir(mode=0o700, exist_ok=True)
        write_atomically(self.secret_file(key), f"mcr-route-{key.id}-{secrets.token_urlsafe(32)}\n".encode())
        write_atomically(self._folder / f"{key.id}.json", msgspec.json.encode(key))
        return key

    def all(self) -> list[RouteKey]:
        return sorted(map(_read, self._folder.glob("*.json")), key=lambda key: key.created_at)

    def secret(self, key: RouteKey) -> str:
        return self.secret_file(key).read_text("ascii", "replace").strip()

    def secret_file(self, key: RouteKey) -> Path:
        return self._folder / f"{key.id}.key"

    def authenticate(self, secret: str) -> RouteKey | None:
        """Returns the key that has this secret, unless it was revoked."""
        if not (found := ROUTE_KEY.fullmatch(secret)):
            return None
        try:
            key = _read(self._folder / f"{found[1]}.json")
            return key if hmac.compare_digest(secret.encode(), self.secret(key).encode()) else None
        except FileNotFoundError:
            return None

    def revoke(self, id_or_secret: str) -> str:
        """Deletes a key's files, and returns its id."""
        key_id = found[1] if (found := ROUTE_KEY.fullmatch(id_or_secret)) else id_or_secret
        if not (files := [path for path in self._folder.glob("*") if path.stem == key_id]):
            raise ConfigError("no route key has that id; `minicpm-runtime key --list` shows them")
        for path in files:
            path.unlink(missing_ok=True)
        return key_id


def _read(path: Path) -> RouteKey:
    try:
        return msgspec.json.decode(path.read_bytes(), type=RouteKey)
    except ValueError:
        remedy = f"revoke it with `minicpm-runtime key --revoke {path.stem}`"
        raise ConfigError(f"{path} is damaged, or from a later release; {remedy}") from None
