"""Reads the config file: Switchyard's TOML, plus `[runtime]`, `[redaction]` and the built-in client `runtime`."""

import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct, field
from msgspec.structs import replace

from minicpm_runtime.core import instance
from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.core.instance import RouteSummary
from minicpm_runtime.gateway.config.checks import check_between_tables, is_trusted
from minicpm_runtime.gateway.config.reader import INVALID, is_name, join, suggestion
from minicpm_runtime.gateway.config.routes import RouteReader
from minicpm_runtime.gateway.policy.verdict import LOOSEST, Policy, strictest
from minicpm_runtime.gateway.redaction.settings import NO_MODEL, RedactionSettings
from minicpm_runtime.gateway.settings import (
    RUNTIME_CLIENT,
    ClientName,
    ClientSettings,
    Name,
    Prices,
    RuntimeSettings,
    Table,
    TargetName,
    TargetSettings,
)
from minicpm_runtime.gateway.strategies.base import Route
from minicpm_runtime.gateway.strategies.by_content import ByContentRoute
from minicpm_runtime.gateway.strategies.passthrough import PassthroughRoute

DEFAULT_ALIAS = Name(instance.DEFAULT_ALIAS)


class Config(Struct, frozen=True, kw_only=True):
    """A config file that has passed every check."""

    runtime: RuntimeSettings = RuntimeSettings()
    redaction: RedactionSettings = field(default_factory=RedactionSettings)
    clients: dict[str, ClientSettings] = {}
    targets: dict[str, TargetSettings] = {}
    routes: dict[str, Route] = {}  # by the id that callers send
    fallback_client: ClientSettings | None = None

    @property
    def local_models(self) -> list[str]:
        return list(dict.fromkeys(target.id for target in self.targets.values() if target.local))

    @property
    def policies(self) -> set[Policy]:
        return {route.data_policy for route in self.routes.values() if route.data_policy}

    @property
    def detector_model(self) -> str | None:
        """The privacy model, if some route sends masked text outside the trust boundary and so needs it."""
        is_needed = any(self.route_policy(route) == "cloud_redacted" for route in self.routes.values())
        return self.redaction.model if is_needed and self.redaction.model != NO_MODEL else None

    def trusts(self, target: str) -> bool:
        return is_trusted(self.targets[target], self.clients)

    @property
    def default_route(self) -> str | None:
        """The id of the route to use when none is named: as set, else `minicpm`, else the first of the strictest."""
        if self.runtime.default_route:
            return self.runtime.default_route
        if DEFAULT_ALIAS in self.routes:
            return DEFAULT_ALIAS
        policies = {route.id: self.route_policy(route) for route in self.routes.values()}
        wanted = strictest(*policies.values())
        return next((name for name, policy in policies.items() if policy == wanted), None)

    @property
    def routes_default_first(self) -> list[Route]:
        default = self.default_route
        return sorted(self.routes.values(), key=lambda route: (route.id != default, route.id))

    def find_route(self, model: str) -> Route | None:
        """Returns the route that a request's `model` names."""
        return self.routes.get(model) or (self.routes.get(self.default_route or "") if model == DEFAULT_ALIAS else None)

    def crosses_boundary(self, route: Route, target: str) -> bool:
        """Whether this route's calls to this target leave the trust boundary.

        Under a data policy, the strong target counts as the cloud even on a trusted client, unless it is our worker.
        """
        if self.targets[target].local:
            return False
        only_embeds = target == route.embedder and target not in route.answer_targets
        is_strong_target = route.data_policy is not None and target not in route.local_targets and not only_embeds
        return is_strong_target or not self.trusts(target)

    def cloud_targets(self, route: Route) -> list[str]:
        """Returns the targets outside the trust boundary that a route may call, its judges included."""
        judges = [*route.judge_targets, *(route.delegate.judge_targets if route.delegate else ())]
        called = dict.fromkeys(filter(None, [*route.reachable_targets, *judges, route.embedder]))
        return [name for name in called if self.crosses_boundary(route, name)]

    def cloud_prices(self, route: Route) -> list[Prices]:
        """Returns the prices of the cloud targets that may answer on a route or, if it has none, of every target."""
        own = [self.targets[name] for name in route.reachable_targets if self.crosses_boundary(route, name)]
        return [target.prices for target in own or self.targets.values() if target.prices]

    def route_policy(self, route: Route) -> Policy:
        """Returns the policy that a route amounts to: local_only if it calls nothing outside the trust boundary."""
        return (route.data_policy or LOOSEST) if self.cloud_targets(route) else "local_only"

    def summarise(self, route: Route) -> RouteSummary:
        """Says in plain words where a route may send a prompt."""
        policy, targets = self.route_policy(route), [self.targets[name] for name in self.cloud_targets(route)]
        hosts = {target.llm_client: urlsplit(self.clients[target.llm_client].base_url).hostname for target in targets}
        cloud = " and ".join(dict.fromkeys(f"{target.id} at {hosts[target.llm_client]}" for target in targets))
        servers = [self.targets[name].llm_client for name in route.reachable_targets if not self.targets[name].local]
        own_servers = f", except to your trusted {', '.join(dict.fromkeys(servers))}" if servers else ""
        description = {
            "local_only": f"nothing leaves this machine{own_servers}",
            "cloud_redacted": f"prompts may go to {cloud}, with the secrets that are found masked",
            "cloud_allowed": f"prompts may go to {cloud}, unmasked",
        }[policy]
        return RouteSummary(route.id, policy, description, route.id == self.default_route)

    def serving(self, text_model: str | None, vision_model: str | None = None) -> "Config":
        """Adds a route for each of these local models, and `minicpm`, which picks one. The file's own routes win."""
        targets, routes = dict(self.targets), dict[str, Route]()

        def add(model: str) -> TargetName:
            name = TargetName(f"{RUNTIME_CLIENT}/{model}")
            target = TargetSettings(id=Name(model), llm_client=ClientName(RUNTIME_CLIENT))
            if targets.setdefault(name, target) != target:
                raise ConfigError(f'targets."{name}": is the name of the built-in target for {model}; rename it')
            routes[model] = PassthroughRoute(id=Name(model), target=name)
            return name

        text, vision = (add(model) if model else None for model in (text_model, vision_model))
        default = self.runtime.default_route
        if (text := text or vision) and default in (None, DEFAULT_ALIAS):
            routes[DEFAULT_ALIAS] = ByContentRoute(id=DEFAULT_ALIAS, text_target=text, vision_target=vision)
        routes |= self.routes
        if default and default not in routes:
            raise ConfigError(f'runtime.default_route: no route has the id "{default}"; {suggestion(default, routes)}')
        return replace(self, targets=targets, routes=routes)


class _TopLevel(Table):
    schema_version: Literal[1] = 1
    fallback_client: ClientName | None = None
    runtime: RuntimeSettings = RuntimeSettings()
    redaction: RedactionSettings | None = None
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
    """Reads a config, or raises ConfigError with a line for each mistake.

    `local_models`, if given, are the only models that the client `runtime` can load.
    """
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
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
    check_between_tables(reader, clients, targets, routes)
    for name, target in targets.items():
        if target.local and local_models is not None:
            reader.choice(target.id, local_models, f"{join('targets', name)}.id")
    if document.get("fallback_client") == RUNTIME_CLIENT:
        reader.note("fallback_client", "must name an HTTP client from [llm_clients]")
    if "fallback_client" in document and any(route.data_policy not in (None, LOOSEST) for route in routes.values()):
        advice = "passes on whatever is sent to an unknown path, past any local_only or cloud_redacted route"
        reader.note("fallback_client", f"{advice}; remove it")
    if reader.mistakes:
        raise ConfigError("\n".join(f"{source}: {mistake}" for mistake in reader.mistakes))
    return Config(
        runtime=top.runtime,
        redaction=top.redaction or RedactionSettings(),
        clients=clients,
        targets=targets,
        routes={route.id: route for route in routes.values()},
        fallback_client=clients[top.fallback_client] if top.fallback_client else None,
    )


def _syntax_advice(text: str, error: Exception) -> str:
    """Suggests a fix for a TOML syntax error, such as a curly quote pasted from a web page."""
    place = re.search(r"line (\d+), column (\d+)", str(error))
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    if found and found in "“”‘’":
        return "; use straight quotes"
    if found == "`":
        return "; remove the Markdown fence"
    if not found.isascii():
        return f"; the character there is U+{ord(found):04X}, so retype it, or quote the text around it"
    if "Invalid value" in str(error):
        return "; text goes in quotes, and true and false in lower case"
    return "; text with backslashes goes in 'single quotes'" if "\\" in str(error) else ""
