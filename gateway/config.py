"""The config file: Switchyard's TOML, plus `[runtime]` and the built-in client `runtime`."""

import tomllib
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from minicpm_runtime.errors import ConfigError
from minicpm_runtime.gateway.config_reader import INVALID, Reader, is_name, join
from minicpm_runtime.gateway.config_routes import RouteReader
from minicpm_runtime.gateway.config_tables import (
    RUNTIME_CLIENT,
    ClientName,
    ClientSettings,
    Mistakes,
    Name,
    RuntimeSettings,
    Table,
    TargetName,
    TargetSettings,
)
from minicpm_runtime.gateway.routing.by_content import ByContentRoute
from minicpm_runtime.gateway.routing.passthrough import PassthroughRoute
from minicpm_runtime.gateway.routing.strategy import Route

DEFAULT_ROUTE = Name("minicpm")


class Config(Struct, frozen=True, kw_only=True):
    runtime: RuntimeSettings = RuntimeSettings()
    clients: dict[str, ClientSettings] = {}
    targets: dict[str, TargetSettings] = {}
    routes: dict[str, Route] = {}  # by the id that callers send
    fallback_client: ClientSettings | None = None

    @property
    def local_models(self) -> list[str]:
        return list(dict.fromkeys(target.id for target in self.targets.values() if target.local))

    def serving(self, text_model: str | None, vision_model: str | None = None) -> "Config":
        """Adds a route for each of these local models, and one that picks between them. The file's routes win."""
        targets, routes = dict(self.targets), dict[str, Route]()

        def add(model: str) -> TargetName:
            name = TargetName(f" {model}")  # the space keeps it apart from every name that a file can hold
            targets[name] = TargetSettings(id=Name(model), llm_client=ClientName(RUNTIME_CLIENT))
            routes[model] = PassthroughRoute(id=Name(model), target=name)
            return name

        text, vision = (add(model) if model else None for model in (text_model, vision_model))
        if text := text or vision:
            routes[DEFAULT_ROUTE] = ByContentRoute(id=DEFAULT_ROUTE, text_target=text, vision_target=vision)
        return replace(self, targets=targets, routes=routes | self.routes)


class _TopLevel(Table, frozen=True, kw_only=True):
    schema_version: Literal[1] = 1
    fallback_client: ClientName | None = None
    runtime: RuntimeSettings = RuntimeSettings()
    llm_clients: dict[str, Any] = {}
    targets: dict[str, Any] = {}
    routes: dict[str, Any] = {}


def load_config(path: Path | str | None) -> Config:
    if path is None:
        return Config()
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the config: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: the config is not UTF-8 text; save it as UTF-8") from None
    return parse_config(text, str(path))


def parse_config(text: str, source: str = "config") -> Config:
    """Raises ConfigError with a line for each mistake."""
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{source}: not valid TOML: {error}") from None

    def section(name: str) -> dict[str, Any]:
        return document[name] if isinstance(document.get(name), dict) else {}

    def tables(name: str, kind: type[Table]) -> dict[str, Any]:
        for label in section(name):
            if not is_name(label):
                reader.note(join(name, label), "the table's name is empty or has stray spaces; remove them")
        read = {label: reader.value(raw, kind, join(name, label)) for label, raw in section(name).items()}
        return {label: table for label, table in read.items() if table is not INVALID}

    reader = RouteReader({TargetName: section("targets"), ClientName: [*section("llm_clients"), RUNTIME_CLIENT]})
    top = reader.table(document, _TopLevel, "")
    clients, targets = tables("llm_clients", ClientSettings), tables("targets", TargetSettings)
    routes = tables("routes", Route)
    _check_between_tables(reader, clients, targets, routes)
    if document.get("fallback_client") == RUNTIME_CLIENT:
        reader.note("fallback_client", "must name an HTTP client from [llm_clients]")
    if reader.mistakes:
        raise ConfigError("\n".join(f"{source}: {mistake}" for mistake in reader.mistakes))
    return Config(
        runtime=top.runtime,
        clients=clients,
        targets=targets,
        routes={route.id: route for route in routes.values()},
        fallback_client=clients[top.fallback_client] if top.fallback_client else None,
    )


def _check_between_tables(
    reader: Reader, clients: dict[str, ClientSettings], targets: dict[str, TargetSettings], routes: dict[str, Route]
) -> None:
    if RUNTIME_CLIENT in clients:
        reader.note(f"llm_clients.{RUNTIME_CLIENT}", "is the built-in client for local models; rename this one")
    for name, target in targets.items():
        for key, advice in _target_mistakes(target, clients.get(target.llm_client)):
            reader.note(f"{join('targets', name)}.{key}", advice)
    first_with_id: dict[str, str] = {}
    for name, route in routes.items():
        key = join("routes", name)
        if (first := first_with_id.setdefault(route.id, key)) != key:
            reader.note(f"{key}.id", f"is also the id of {first}; give each route its own")
        used = [targets[target] for target in (*route.answer_targets, *route.judge_targets) if target in targets]
        used_clients = [clients[target.llm_client] for target in used if target.llm_client in clients]
        if len({client.anthropic for client in used_clients if client.forward_auth}) > 1:
            reader.note(key, "would forward one credential to both OpenAI and Anthropic clients; split the route")


def _target_mistakes(target: TargetSettings, client: ClientSettings | None) -> Mistakes:
    if target.reasoning_effort and client and client.anthropic:
        yield "reasoning_effort", "an Anthropic client has no such setting; put output_config in extra_body"
    if target.local:
        for key in ("extra_body", "reasoning_effort"):
            if getattr(target, key):
                yield key, "applies to HTTP clients only; remove it, and send such settings with the request"
