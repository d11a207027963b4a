"""From flags and a config file to what the daemon runs, with every model on disk and verified."""

import asyncio
import os
from pathlib import Path

import structlog
from msgspec import Struct

from minicpm_runtime.errors import ConfigError
from minicpm_runtime.gateway.config import Config, parse_config, read_config
from minicpm_runtime.manifests import DAEMON_DEFAULT
from minicpm_runtime.runtime.child import spawn
from minicpm_runtime.runtime.listening import Listening
from minicpm_runtime.runtime.progress import terminal_progress
from minicpm_runtime.runtime.specs import GatewaySpec, ProbeSpec
from minicpm_runtime.runtime.store import Store
from minicpm_runtime.wire import Ready, Report
from minicpm_runtime.worker.options import AdapterInfo, EngineOptions

PROBE_SECONDS = 300


class Wishes(Struct, frozen=True):
    """The flags that say what to serve. Each one overrides the config."""

    config: Path | None = None
    model: str | None = None
    vision_model: str | None = None
    adapter: str | None = None
    gpu_memory_mb: int | None = None
    max_context: int | None = None


class Plan(Struct, frozen=True):
    config: Config
    config_text: str
    config_source: str
    text_model: str | None
    options: EngineOptions

    def gateway_spec(self, listening: Listening, key: str, routing_log: Path | None = None) -> GatewaySpec:
        return GatewaySpec(
            listening=listening,
            key=key,
            config_text=self.config_text,
            config_source=self.config_source,
            text_model=self.text_model,
            worker_models=self.config.local_models,
            routing_log=str(routing_log) if routing_log else None,
        )


def make_plan(wishes: Wishes) -> Plan:
    backend = os.environ.get("MINICPM_RUNTIME_BACKEND") or "webgpu"
    if backend != "webgpu":
        raise ConfigError(f"MINICPM_RUNTIME_BACKEND is {backend!r}, but this version has only webgpu; unset it")
    text, source = (read_config(wishes.config), str(wishes.config)) if wishes.config else ("", "config")
    config = parse_config(text, source, Store().names())
    text_model = wishes.model or (None if config.routes else DAEMON_DEFAULT)
    config = config.serving(text_model)
    _check_models(config.local_models, wishes.vision_model)
    options = EngineOptions(
        adapter=wishes.adapter or config.runtime.adapter,
        gpu_memory_mb=wishes.gpu_memory_mb or config.runtime.gpu_memory_mb,
        max_context=wishes.max_context or config.runtime.max_context,
    )
    return Plan(config, text, source, text_model, options)


def _check_models(names: list[str], vision_model: str | None) -> None:
    roles = {name: Store().role(name) for name in names}  # refuses a name that the store does not know
    if vision := vision_model or next((name for name, role in roles.items() if role == "vision"), None):
        raise ConfigError(f"{vision}: this version runs no vision model; take it out of the flags and the config")


def obtain_models(plan: Plan) -> None:
    store = Store()
    for name in plan.config.local_models:
        if not store.is_stored(name):
            adapter, _ = probe(ProbeSpec(plan.options, name))
            structlog.get_logger().info("downloading", model=name, adapter=adapter.name)
        with terminal_progress() as progress:
            store.ensure(name, progress)


def probe(spec: ProbeSpec) -> tuple[AdapterInfo, int | None]:
    """The adapter, and the model's window on it where the model's header can be had."""

    async def ask() -> Report:
        async with spawn("adapter check", "minicpm_runtime.worker.probe", spec) as child:
            return await child.next_report(PROBE_SECONDS)

    report = asyncio.run(ask())
    assert isinstance(report, Ready) and report.adapter
    return report.adapter, report.context_window
