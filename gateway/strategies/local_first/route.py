"""`capability_router`: the local model answers what it can, and the cloud the rest, as a data policy allows."""

from minicpm_runtime.gateway.strategies.base import Strategy
from minicpm_runtime.gateway.strategies.local_first.settings import LocalFirstSettings


class LocalFirstRoute(LocalFirstSettings):
    def strategy(self) -> Strategy:
        # Imported here because its JSON Schema validator is slow to load, and every command reads the config.
        from minicpm_runtime.gateway.strategies.local_first.flow import LocalFirstStrategy

        return LocalFirstStrategy(self)
