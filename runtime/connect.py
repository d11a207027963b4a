"""Builds the shell command that points a client at the daemon. It reads its key from a file, and never holds it."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.home import KEY_VARIABLE, home
from minicpm_runtime.core.instance import RouteSummary, find_route, running_daemon
from minicpm_runtime.gateway.keys import KeyStore
from minicpm_runtime.runtime.daemon_client import call_daemon

MAX_REPLY_TOKENS = 32_000
# Below this window, Claude Code's margin and first prompt leave no room: it compacts on every turn, and then gives up.
CLAUDE_CODE_MIN_WINDOW = 65_536
# About how many tokens an agent's instructions and tools take, before the user has said a word.
FIRST_PROMPT_TOKENS = {"claude-code": 13_000, "codex": 10_000, "opencode": 8_000}


@dataclass(frozen=True)
class Connection:
    """What a client needs to know to use one route."""

    url: str
    route: RouteSummary
    context_window: int | None
    key_file: Path

    @property
    def reply_tokens(self) -> int:
        """The part of the window that the client should reserve for a reply."""
        return min(MAX_REPLY_TOKENS, self.context_window // 4) if self.context_window else MAX_REPLY_TOKENS

    def assignments(self, key_variable: str, **variables: object) -> list[str]:
        """Returns shell assignments of the key to `key_variable`, and of the other variables that are not None."""
        given = [f"{name}={shlex.quote(str(value))}" for name, value in variables.items() if value is not None]
        return [f'{key_variable}="$(cat {shlex.quote(str(self.key_file))})"', *given]


def claude_code(connection: Connection) -> list[str]:
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("OPUS", "SONNET", "HAIKU")]
    is_small = connection.context_window is not None and connection.context_window < CLAUDE_CODE_MIN_WINDOW
    variables = connection.assignments(
        "ANTHROPIC_AUTH_TOKEN",
        ANTHROPIC_API_KEY="",
        ANTHROPIC_BASE_URL=connection.url,
        **dict.fromkeys(["ANTHROPIC_MODEL", *tiers, "CLAUDE_CODE_SUBAGENT_MODEL"], connection.route.id),
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=connection.context_window,
        CLAUDE_CODE_MAX_OUTPUT_TOKENS=connection.reply_tokens,
        CLAUDE_CODE_DISABLE_UNKNOWN_MODEL_WINDOW_ENFORCEMENT=1 if is_small else None,
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1,
    )
    return [*variables, "claude"]


def codex(connection: Connection) -> list[str]:
    window = connection.context_window
    settings = {
        "analytics.enabled": False,
        "model": connection.route.id,
        "model_context_window": window,
        "model_auto_compact_token_limit": window and window - connection.reply_tokens,
        "model_provider": "minicpm",
        "model_providers.minicpm.name": "MiniCPM runtime",
        "model_providers.minicpm.base_url": f"{connection.url}/v1",
        "model_providers.minicpm.env_key": KEY_VARIABLE,
        "model_providers.minicpm.wire_api": "responses",
    }
    flags = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items() if value is not None]
    return [*connection.assignments(KEY_VARIABLE), "codex", *(f"-c {shlex.quote(flag)}" for flag in flags)]


def opencode(connection: Connection) -> list[str]:
    window = connection.context_window
    limit = {"limit": {"context": window, "output": connection.reply_tokens}} if window else {}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{connection.url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}"},
        "models": {connection.route.id: limit},
    }
    # Without small_model, opencode asks a hosted model for each conversation's title.
    models = dict.fromkeys(("model", "small_model"), f"minicpm/{connection.route.id}")
    config = json.dumps({"provider": {"minicpm": provider}, **models})
    return [*connection.assignments(KEY_VARIABLE, OPENCODE_CONFIG_CONTENT=config), "opencode"]


def openai(connection: Connection) -> list[str]:
    return ["export", *connection.assignments("OPENAI_API_KEY", OPENAI_BASE_URL=f"{connection.url}/v1")]


def anthropic(connection: Connection) -> list[str]:
    return ["export", *connection.assignments("ANTHROPIC_API_KEY", ANTHROPIC_BASE_URL=connection.url)]


CLIENTS: dict[str, Callable[[Connection], list[str]]] = {
    "claude-code": claude_code,
    "codex": codex,
    "opencode": opencode,
    "openai": openai,
    "anthropic": anthropic,
}


def window_warning(client: str, connection: Connection) -> str | None:
    """Says so if the window cannot hold the client's first prompt beside a reply."""
    needed, window = FIRST_PROMPT_TOKENS.get(client, 0), connection.context_window
    if window is None or needed <= window - connection.reply_tokens:
        return None
    return (
        f"Warning: {client}'s first prompt takes about {needed:,} tokens, and will not fit in this window beside a "
        "reply. Raise max_context or gpu_memory_mb under [runtime], or pick another route with --model."
    )


def find_connection(client: str, model: str | None) -> Connection:
    """Picks the route, and issues this client's key for it."""
    daemon = running_daemon()
    if daemon is None or daemon.state != "serving":
        raise MiniCPMError("no daemon is serving; run `minicpm-runtime start` first, so that its real window is known")
    if (route := find_route(daemon.routes, model)) is None:
        names = ", ".join(route.id for route in daemon.routes)
        raise MiniCPMError(f"the daemon has no route {model!r}; use one of {names}")
    keys = KeyStore(home())
    key = keys.issue(route.id, route.policy, client)
    listed = call_daemon(daemon, "GET", f"/v1/models/{quote(route.id)}", keys.secret(key))
    return Connection(daemon.url, route, listed["context_length"], keys.secret_file(key))
