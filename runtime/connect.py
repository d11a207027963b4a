"""Shell text that points a client at the running daemon. It reads the key when run, and never holds it."""

import http.client
import json
import shlex
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import urlsplit

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.home import KEY_VARIABLE, api_key, key_expression
from minicpm_runtime.core.instance import DaemonRecord, running_daemon

LONGEST_REPLY = 32_000


@dataclass(frozen=True)
class Connection:
    url: str
    model: str
    window: int | None

    @property
    def reply_tokens(self) -> int:
        """Clients set this much of the window aside."""
        return min(LONGEST_REPLY, self.window // 4) if self.window else LONGEST_REPLY


def assignments(key_variable: str, **variables: object) -> list[str]:
    given = [f"{name}={shlex.quote(str(value))}" for name, value in variables.items() if value is not None]
    return [f'{key_variable}="{key_expression()}"', *given]


def claude_code(connection: Connection) -> list[str]:
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("OPUS", "SONNET", "HAIKU")]
    # Its own margin and opening prompt fill a small window, so that it would compact on every turn and then give up.
    is_small = connection.window is not None and connection.window < 65_536
    variables = assignments(
        "ANTHROPIC_AUTH_TOKEN",
        ANTHROPIC_API_KEY="",
        ANTHROPIC_BASE_URL=connection.url,
        **dict.fromkeys(["ANTHROPIC_MODEL", *tiers, "CLAUDE_CODE_SUBAGENT_MODEL"], connection.model),
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=connection.window,
        CLAUDE_CODE_MAX_OUTPUT_TOKENS=connection.reply_tokens,
        CLAUDE_CODE_DISABLE_UNKNOWN_MODEL_WINDOW_ENFORCEMENT=1 if is_small else None,
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1,
    )
    return [*variables, "claude"]


def codex(connection: Connection) -> list[str]:
    settings = {
        "analytics.enabled": False,
        "model": connection.model,
        "model_context_window": connection.window,
        "model_auto_compact_token_limit": connection.window and connection.window - connection.reply_tokens,
        "model_provider": "minicpm",
        "model_providers.minicpm.name": "MiniCPM runtime",
        "model_providers.minicpm.base_url": f"{connection.url}/v1",
        "model_providers.minicpm.env_key": KEY_VARIABLE,
        "model_providers.minicpm.wire_api": "responses",
    }
    flags = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items() if value is not None]
    return [*assignments(KEY_VARIABLE), "codex", *(f"-c {shlex.quote(flag)}" for flag in flags)]


def opencode(connection: Connection) -> list[str]:
    limit = {"limit": {"context": connection.window, "output": connection.reply_tokens}} if connection.window else {}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{connection.url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}"},
        "models": {connection.model: limit},
    }
    # Without small_model, it has a hosted model write each conversation's title.
    models = dict.fromkeys(("model", "small_model"), f"minicpm/{connection.model}")
    config = json.dumps({"provider": {"minicpm": provider}, **models})
    return [*assignments(KEY_VARIABLE, OPENCODE_CONFIG_CONTENT=config), "opencode"]


def openai(connection: Connection) -> list[str]:
    return ["export", *assignments("OPENAI_API_KEY", OPENAI_BASE_URL=f"{connection.url}/v1")]


def anthropic(connection: Connection) -> list[str]:
    return ["export", *assignments("ANTHROPIC_API_KEY", ANTHROPIC_BASE_URL=connection.url)]


CLIENTS: dict[str, Callable[[Connection], list[str]]] = {
    "claude-code": claude_code,
    "codex": codex,
    "opencode": opencode,
    "openai": openai,
    "anthropic": anthropic,
}


def find_connection(model: str | None) -> Connection:
    record = running_daemon()
    if record is None or record.state != "serving":
        raise MiniCPMError("no daemon is serving; run `minicpm-runtime start` first, so that its real window is known")
    listing = list_models(record)
    windows = {entry["id"]: entry["context_length"] for entry in listing["data"]}
    model = model or listing["default_model"]
    if model not in windows:
        raise MiniCPMError(f"the daemon has no route {model!r}; use one of {', '.join(windows)}")
    return Connection(record.url, model, windows[model])


def list_models(record: DaemonRecord) -> JsonObject:
    address = urlsplit(record.url).netloc
    connection = http.client.HTTPConnection(address, timeout=10)
    if context := record.tls_context():
        connection = http.client.HTTPSConnection(address, timeout=10, context=context)
    with closing(connection):
        connection.request("GET", "/v1/models", headers={"Authorization": f"Bearer {api_key()}"})
        reply = connection.getresponse()
        if reply.status != 200:
            raise MiniCPMError(f"the daemon answered {reply.status}; set {KEY_VARIABLE} as it was for `start`")
        listing: JsonObject = json.load(reply)
    return listing
