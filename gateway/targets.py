"""The config's targets, ready to be called."""

from collections.abc import Mapping

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.gateway.config.file import Config
from minicpm_runtime.gateway.monitoring.metrics import Metrics
from minicpm_runtime.gateway.target import Target
from minicpm_runtime.gateway.upstream.client import UpstreamClient
from minicpm_runtime.gateway.upstream.target import Upstream


def build_targets(
    config: Config, local_targets: Mapping[str, Target], metrics: Metrics | None = None
) -> tuple[dict[str, Target], list[UpstreamClient]]:
    """`local_targets` are by model name, the result by target name. Close the clients when done."""
    clients = {name: UpstreamClient(settings, metrics) for name, settings in config.clients.items()}
    targets: dict[str, Target] = {}
    for name, settings in config.targets.items():
        if not settings.local:
            targets[name] = Upstream(clients[settings.llm_client], settings)
        elif settings.id in local_targets:
            targets[name] = local_targets[settings.id]
        else:
            raise ConfigError(f"targets.{name}: the local model {settings.id} is not running; restart to load it")
    return targets, list(clients.values())
