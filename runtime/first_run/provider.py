"""Describes the chosen provider as a client, checks its key, and reads its list of models."""

import asyncio
from http import HTTPStatus
from urllib.parse import parse_qsl, urlsplit

import msgspec

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.gateway.settings import ClientSettings
from minicpm_runtime.gateway.upstream.client import SECRET_HEADER, UpstreamClient
from minicpm_runtime.protocols.providers import HOSTED, PROVIDERS
from minicpm_runtime.runtime.doctor import ask_for_models
from minicpm_runtime.runtime.plan import refuse_own_key

# Gemini refuses a key with a 400.
REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
# The names under which providers list a model's context window.
WINDOW_FIELDS = ("max_input_tokens", "context_length", "context_window", "max_context_length", "max_model_len")


class ModelList(msgspec.Struct):
    data: list[dict[str, object]]


def make_client(provider: str, base_url: str, key_variable: str | None) -> ClientSettings:
    """Returns the client for a row of the provider table, or for any other server of OpenAI's Chat protocol."""
    row = PROVIDERS.get(provider, HOSTED)
    keys = {
        "provider": provider if provider in PROVIDERS else None,
        "format": row.formats[0],
        "base_url": base_url.strip(),
        "api_key_env": key_variable or row.key_variable,
    }
    client = msgspec.convert(keys, ClientSettings)
    for key, advice in client.mistakes():
        raise ConfigError(f"{'--base-url' if key == 'base_url' else 'the key'}: {advice}")
    url = urlsplit(client.base_url)
    if url.username or url.password or any(SECRET_HEADER.search(name) for name, _ in parse_qsl(url.query)):
        raise ConfigError("--base-url holds a credential; export it, and name its variable with --api-key-env")
    refuse_own_key(client)
    return client


def check_key(client: ClientSettings) -> tuple[str, dict[str, int | None]]:
    """Returns the outcome in words, and each listed model's window. Raises if the provider refuses the key."""
    status, body = asyncio.run(ask_for_models(UpstreamClient(client)))
    if status == HTTPStatus.OK and (path := client.rules.key_path):
        status, _ = asyncio.run(ask_for_models(UpstreamClient(client), path))
    host, variable = urlsplit(client.base_url).hostname, client.api_key_env
    if status in REFUSALS:
        remedy = f"check the key in {variable}" if variable else "name the key's variable with --api-key-env"
        raise ConfigError(f"{host} answered {status}; {remedy}")
    windows = _windows(body)
    if status != HTTPStatus.OK or windows is None:
        return f"{host} gave no list of models (status {status}), so the key and the base URL are unchecked.", {}
    return f"{host} accepts the key in {variable}." if variable else f"{host} answers.", windows


def _windows(body: bytes) -> dict[str, int | None] | None:
    try:
        models = msgspec.json.decode(body, type=ModelList).data
    except (ValueError, RecursionError):
        return None
    windows: dict[str, int | None] = {}
    for model in models:
        if isinstance(name := model.get("id"), str) and name.isprintable():
            sizes = (size for size in map(model.get, WINDOW_FIELDS) if type(size) is int and size > 0)
            windows[name.removeprefix("models/")] = next(sizes, None)  # Gemini lists its models under that prefix
    return windows
