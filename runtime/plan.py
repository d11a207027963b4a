"""Turns flags and a config file into a plan of what the daemon runs, and fetches the models that it needs."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from minicpm_runtime.core.engine_options import AdapterInfo, EngineOptions
from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.core.home import home
from minicpm_runtime.core.instance import RouteSummary
from minicpm_runtime.core.logs import log
from minicpm_runtime.core.server_options import ServerOptions
from minicpm_runtime.core.specs import GatewaySpec, Placement, ProbeSpec, wanted_backend
from minicpm_runtime.core.wire import ChildMessage, Ready, Reload, Role
from minicpm_runtime.gateway.config.file import Config, parse_config, read_config
from minicpm_runtime.gateway.keys import KeyStore
from minicpm_runtime.gateway.settings import ClientSettings
from minicpm_runtime.gateway.strategies.local_first.route import LocalFirstRoute
from minicpm_runtime.manifests import DAEMON_DEFAULT, DETECTOR_DEFAULT, MODELS, VISION_DEFAULT
from minicpm_runtime.runtime.supervision.child import ChildCrashError, spawn
from minicpm_runtime.store.progress import terminal_progress
from minicpm_runtime.store.store import Store

PROBE_SECONDS = 300
DETECTOR_BYTES = 1_600_000_000
VISION_WORKING_BYTES = 1 << 30  # the vision tower's activations, the KV cache and state checkpoints


class Overrides(Struct, frozen=True):
    """The flags that say what to serve. Each one overrides the config."""

    config: Path | None = None
    model: str | None = None
    vision_model: str | None = None
    adapter: str | list[str] | None = None
    gpu_memory_mb: int | None = None
    max_context: int | None = None


class Plan(Struct, frozen=True):
    """The config that the gateway serves, and the workers to start for it."""

    config: Config
    config_text: str
    config_source: str
    text_model: str | None
    vision_model: str | None
    options: EngineOptions  # with the first adapter
    workers: dict[str, Placement]

    @property
    def routes(self) -> list[RouteSummary]:
        return [self.config.summarise(route) for route in self.config.routes.values()]

    @property
    def gateway_config(self) -> Reload:
        return Reload(self.config_text, self.text_model, self.vision_model)

    @property
    def worker_identities(self) -> set[tuple[str, str, str | None]]:
        return {
            (name, worker.role, worker.adapter) for name, worker in self.workers.items() if worker.role != "embedding"
        }

    def check_reload(self, later: "Plan") -> None:
        """Raises unless the workers that this plan started can also serve the later plan."""
        missing = later.worker_identities - self.worker_identities
        if not self.config.detector_model:
            # Refusing would keep a looser policy in force. Redacted routes send nothing until a restart instead.
            missing = {(name, role, adapter) for name, role, adapter in missing if role != "detector"}
        if later.options != self.options or missing:
            raise ConfigError("other local models or new adapter settings need a restart")
        if any(
            later.workers.get(name, worker).rating_tokens > worker.rating_tokens
            for name, worker in self.workers.items()
        ):
            raise ConfigError("a first classifier on a local model, or a larger classifier_view_chars, needs a restart")

    def gateway_spec(self, server: ServerOptions, key: str, routing_log: Path | None = None) -> GatewaySpec:
        log = str(routing_log) if routing_log else None
        return GatewaySpec(server, key, self.gateway_config, self.config_source, self.workers, log)


def make_plan(overrides: Overrides) -> Plan:
    text, source = (read_config(overrides.config), str(overrides.config)) if overrides.config else ("", "config")
    return plan_from_text(text, source, overrides)


def plan_from_text(text: str, source: str, overrides: Overrides) -> Plan:
    wanted_backend()
    store = Store()
    config = parse_config(text, source, store.names())
    for client in config.clients.values():
        refuse_own_key(client)
    text_model = overrides.model or (None if config.routes else DAEMON_DEFAULT)
    vision_model = overrides.vision_model or (None if config.routes else VISION_DEFAULT)
    config = config.serving(text_model, vision_model)
    detector = config.detector_model
    if not (config.local_models or detector) and (
        overrides.adapter or overrides.gpu_memory_mb or overrides.max_context
    ):
        raise ConfigError(f"--adapter, --gpu-memory-mb and --max-context apply to local models, and {source} has none")
    # `role` refuses a name that the store does not know.
    roles = {name: store.role(name) for name in config.local_models}
    _check_roles(roles, {text_model, vision_model})
    if detector and store.role(detector) != "detector":
        raise ConfigError(f'[redaction] model: {detector} is no privacy detector; use "{DETECTOR_DEFAULT}" or "none"')
    vision = [name for name, role in roles.items() if role == "vision" or name == vision_model]
    resident = [name for name, role in roles.items() if role == "text" and name not in vision]
    chosen = overrides.adapter or config.runtime.adapters or config.runtime.adapter
    adapters: list[str | None] = [chosen] if isinstance(chosen, str) else [*(chosen or [None])]
    options = EngineOptions(
        adapter=adapters[0],
        gpu_memory_mb=overrides.gpu_memory_mb or config.runtime.gpu_memory_mb,
        max_context=overrides.max_context or config.runtime.max_context,
        drafts=config.runtime.drafts,
        webgpu=config.runtime.webgpu,
    )
    # A manifest model counts at its full size, even if it is only partly downloaded.
    listing = store.listing()
    sizes = {row.name: MODELS.get(row.name, row).size for row in listing}
    placed = place(resident, vision, adapters, sizes).items()
    workers = {name: replace(worker, rating_tokens=_rating_tokens(config, worker.model)) for name, worker in placed}
    embedders = [row.name for row in listing if row.role == "embedding" and row.state != "cached"]
    workers = _with_encoders(workers, detector, embedders, adapters[0])
    return Plan(config, text, source, text_model, vision_model, options, workers)


def refuse_own_key(client: ClientSettings) -> None:
    """Refuses to send a provider one of our route keys, which `connect` exports under the providers' own variables."""
    if client.api_key and not client.trusted and KeyStore(home()).authenticate(client.api_key):
        raise ConfigError(
            f"{client.api_key_env} holds this daemon's own key, as `connect` exports it; "
            "export the provider's key again, or use another shell"
        )


def place(
    text: Sequence[str], vision: Sequence[str], adapters: Sequence[str | None], sizes: Mapping[str, int]
) -> dict[str, Placement]:
    """Puts every text model on every adapter, sharing its memory by size, and the vision models on the first."""
    spare = sum(sizes[name] + VISION_WORKING_BYTES for name in vision)
    total = sum(sizes[name] for name in text) or 1
    workers = {}
    for name in text:
        for index, adapter in enumerate(adapters):
            share = sizes[name] / total / adapters.count(adapter)
            workers[f"{name}#{index}"] = Placement(name, "text", adapter, share, spare if adapter == adapters[0] else 0)
    return workers | {name: Placement(name, "vision", adapters[0], 1 / len(vision)) for name in vision}


def _with_encoders(
    workers: dict[str, Placement], detector: str | None, embedders: Sequence[str], adapter: str | None
) -> dict[str, Placement]:
    """Adds the encoders to the first adapter, whose other workers leave room for the detector."""
    if detector:
        sharing = {name: worker for name, worker in workers.items() if worker.adapter == adapter}
        workers = workers | {name: replace(worker, reserved_bytes=DETECTOR_BYTES) for name, worker in sharing.items()}
        workers[detector] = Placement(detector, "detector", adapter)
    return workers | {name: Placement(name, "embedding", adapter) for name in embedders}


def _check_roles(roles: Mapping[str, Role], served: set[str | None]) -> None:
    for name, role in roles.items():
        if role == "detector" or (role == "embedding" and name in served):
            use = "[redaction] model" if role == "detector" else "/v1/embeddings, which needs no flag"
            raise ConfigError(f"{name} writes no text, and is for {use}; choose another model")


def _rating_tokens(config: Config, model: str) -> int:
    names = {name for name, target in config.targets.items() if target.local and target.id == model}
    routes = [route for route in config.routes.values() if type(route) is LocalFirstRoute]
    return max((route.rating_tokens for route in routes if route.text_target in names), default=0)


def obtain_models(plan: Plan) -> None:
    """Downloads and verifies the models that always run. The others are fetched on their first request."""
    store = Store()
    residents = [placement for placement in plan.workers.values() if not placement.on_demand]
    for placement in residents:
        if not store.is_stored(placement.model):
            adapter, _ = probe(ProbeSpec(placement.applied_to(plan.options), placement))
            log.info("downloading", model=placement.model, adapter=adapter.name)
    for placement in {placement.model: placement for placement in residents}.values():
        with terminal_progress() as progress, placement.explaining_failure():
            store.ensure(placement.model, progress)


def probe(spec: ProbeSpec) -> tuple[AdapterInfo, int | None]:
    """Tests the adapter in a child process. Returns it, with the model's window if its header can be read."""

    async def ask() -> ChildMessage:
        async with spawn("adapter check", spec) as child:
            return await child.receive(PROBE_SECONDS)

    try:
        ready = asyncio.run(ask())
    except ChildCrashError:
        if spec.options.webgpu != "auto" or spec.options.dawn_crashed:
            raise
        return probe(replace(spec, options=replace(spec.options, dawn_crashed=True)))
    assert isinstance(ready, Ready) and ready.adapter
    return ready.adapter, ready.context_window
