"""The config file: Switchyard's TOML, plus `[runtime]` and the built-in client `runtime`."""

import re
import tomllib
from collections.abc import Collection, Iterator
from itertools import combinations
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


class _TopLevel(Table):
    schema_version: Literal[1] = 1
    fallback_client: ClientName | None = None
    runtime: RuntimeSettings = RuntimeSettings()
    llm_clients: dict[str, Any] | None = None
    targets: dict[str, Any] | None = None
    routes: dict[str, Any] | None = None


def load_config(path: Path | str | None) -> Config:
    return Config() if path is None else parse_config(read_config(path), str(path))


def read_config(path: Path | str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the config: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: the config is not UTF-8 text; save it as UTF-8") from None


def parse_config(text: str, source: str = "config", local_models: Collection[str] | None = None) -> Config:
    """Raises ConfigError with a line for each mistake. `local_models`, if given, are all that `runtime` can load."""
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{source}: not valid TOML: {error}{_syntax_advice(text, error)}") from None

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
    for name, target in targets.items():
        if target.local and local_models is not None:
            reader.choice(target.id, local_models, f"{join('targets', name)}.id")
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


def _syntax_advice(text: str, error: Exception) -> str:
    """Text pasted from a page or a word processor holds characters that look right and are not."""
    place = re.search(r"line (\d+), column (\d+)", str(error))
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    if found and found in "“”‘’":
        return "; use straight quotes"
    if not found.isascii():
        return f"; the character there is U+{ord(found):04X}, so retype it, or quote the text around it"
    return "; text with backslashes goes in 'single quotes'" if "\\" in str(error) else ""


def _check_between_tables(
    reader: Reader, clients: dict[str, ClientSettings], targets: dict[str, TargetSettings], routes: dict[str, Route]
) -> None:
    if RUNTIME_CLIENT in clients:
        reader.note(f"llm_clients.{RUNTIME_CLIENT}", "is the built-in client for local models; rename this one")
    first_with_model: dict[tuple[str, str], TargetSettings] = {}
    for name, target in targets.items():
        twin = first_with_model.setdefault((target.llm_client, target.id), target)
        if (twin.extra_body, twin.reasoning_effort) != (target.extra_body, target.reasoning_effort):
            advice = "an earlier target has this id and client, with another extra_body or reasoning_effort"
            reader.note(join("targets", name), f"{advice}; make them the same, or add a second client")
        for key, advice in _target_mistakes(target, clients.get(target.llm_client)):
            reader.note(f"{join('targets', name)}.{key}", advice)
    first_with_id: dict[str, str] = {}
    for name, route in routes.items():
        key = join("routes", name)
        if (first := first_with_id.setdefault(route.id, key)) != key:
            reader.note(f"{key}.id", f"is also the id of {first}; give each route its own")
        for advice in dict.fromkeys(_route_mistakes(route, clients, targets)):
            reader.note(key, advice)


def _route_mistakes(
    route: Route, clients: dict[str, ClientSettings], targets: dict[str, TargetSettings]
) -> Iterator[str]:
    """Headers, logs and metrics name a target by its model id, so within a route an id must mean one thing."""
    judges = [*route.judge_targets, *(route.delegate.judge_targets if route.delegate else ())]
    used = {name: targets[name] for name in (*route.reachable_targets, *judges) if name in targets}
    for (name, target), (other_name, other) in combinations(used.items(), 2):
        if target.id != other.id:
            continue
        both = f"the targets {name} and {other_name} share the id {target.id}"
        if target.llm_client != other.llm_client:
            yield f"{both} on two clients; give them different ids, or routes of their own"
        elif {name, other_name} <= {*route.reachable_targets} and target.system_prompt != other.system_prompt:
            yield f"{both} but not their system_prompt; make the prompts the same, or use separate routes"
    drafter = used.get(route.drafting_target or "")
    if drafter and drafter.system_prompt and any(used[name].id == drafter.id for name in judges if name in used):
        yield f"{route.drafting_target} has a system_prompt and shares its id with the judge; remove the prompt"
    used_clients = [clients[target.llm_client] for target in used.values() if target.llm_client in clients]
    if len({client.anthropic for client in used_clients if client.forward_auth}) > 1:
        yield "would forward one credential to both OpenAI and Anthropic clients; split the route"


def _target_mistakes(target: TargetSettings, client: ClientSettings | None) -> Mistakes:
    if target.reasoning_effort and client and client.anthropic:
        yield "reasoning_effort", "an Anthropic client has no such setting; put output_config in extra_body"
    if target.local:
        for key in ("extra_body", "reasoning_effort"):
            if getattr(target, key):
                yield key, "applies to HTTP clients only; remove it, and send such settings with the request"
