"""The folder that holds all state, and the API key in it."""

import os
import re
import secrets
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from minicpm_runtime.core.errors import ConfigError

HOME_VARIABLE = "MINICPM_RUNTIME_HOME"
KEY_VARIABLE = "MINICPM_RUNTIME_API_KEY"


def home() -> Path:
    """Returns the home folder, which is created owner-only on first use."""
    default = platformdirs.user_data_dir("minicpm-runtime", appauthor=False)
    path = Path(os.environ.get(HOME_VARIABLE) or default).expanduser().absolute()
    with _as_config_error(path):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def default_config_path() -> Path:
    """Returns the config that `init` writes, and that commands read when they are given no other."""
    return home() / "config.toml"


def api_key() -> str:
    """Returns the owner's key: the environment's, or else the stored one, which is generated on first use."""
    if key := os.environ.get(KEY_VARIABLE, "").strip():
        return _valid_key(key, KEY_VARIABLE)
    path = home() / "key"
    with _as_config_error(path):
        if not _stored_key(path):
            _generate_key(path)
        if path.stat().st_mode & 0o077:
            path.chmod(0o600)
        return _valid_key(_stored_key(path), str(path))


def key_expression() -> str:
    """Returns a shell expression that expands to the owner's key, so that printed commands never hold it."""
    if os.environ.get(KEY_VARIABLE, "").strip():
        return f"${KEY_VARIABLE}"
    return f"$(cat {shlex.quote(str(home() / 'key'))})"


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces a file with an owner-only one. Readers see the old content or the new, even after a crash."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(descriptor)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _stored_key(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace").strip() if path.exists() else ""


def _generate_key(path: Path) -> None:
    from filelock import FileLock  # slow to import, and needed once

    with FileLock(path.with_name(".key.lock"), mode=0o600):
        if not _stored_key(path):
            write_atomically(path, f"mcr-{secrets.token_urlsafe(32)}\n".encode())


def _valid_key(key: str, source: str) -> str:
    if not re.fullmatch(r"[!-~]+", key):
        raise ConfigError(f"The API key in {source} cannot be sent in a header. Use one line of ASCII with no spaces.")
    return key


@contextmanager
def _as_config_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot use {path}: {error.strerror}. Set {HOME_VARIABLE} to a writable folder.") from error
