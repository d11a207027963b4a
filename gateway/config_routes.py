"""Which table a route's `type` stands for."""

from collections.abc import Collection, Mapping
from typing import Any

from minicpm_runtime.gateway.config_reader import INVALID, Reader
from minicpm_runtime.gateway.routing.noop import NoopRoute
from minicpm_runtime.gateway.routing.passthrough import PassthroughRoute
from minicpm_runtime.gateway.routing.strategy import Route

_TYPES: dict[str, type[Route]] = {"noop": NoopRoute, "passthrough": PassthroughRoute}


class RouteReader(Reader):
    def __init__(self, known_names: Mapping[Any, Collection[str]]) -> None:
        super().__init__(known_names)
        self.readers[Route] = self._route

    def _route(self, raw: dict[str, Any], key: str) -> Any:
        raw = dict(raw)
        kind = self.choice(raw.pop("type", None), _TYPES, f"{key}.type")
        return INVALID if kind is INVALID else self.table(raw, _TYPES[kind], key)
