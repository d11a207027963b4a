"""The config's targets, ready to be called."""

from collections import Counter
from collections.abc import Collection, Mapping

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.errors import ConfigError, InvalidRequestError
from minicpm_runtime.core.events import Batches, Failed
from minicpm_runtime.core.wire import Tokens
from minicpm_runtime.gateway.config.file import Config
from minicpm_runtime.gateway.monitoring.metrics import Metrics
from minicpm_runtime.gateway.target import Target, TargetState
from minicpm_runtime.gateway.upstream.client import UpstreamClient
from minicpm_runtime.gateway.upstream.target import Upstream
from minicpm_runtime.protocols.codec import Codec


class EmbeddingsOnly:
    """Stands for a local embedding model where a conversation is sent to it."""

    context_window = None
    healthy = True
    _MESSAGE = "This is an embedding model; call it at /v1/embeddings"

    async def generate(self, request: Request) -> Batches:
        yield [Failed.from_error(InvalidRequestError(self._MESSAGE, "model"))]

    async def count_tokens(self, request: Request) -> int:
        raise InvalidRequestError(self._MESSAGE, "model")

    async def tokenize(self, request: Request) -> Tokens:
        raise InvalidRequestError(self._MESSAGE, "model")


class TargetPool:
    """Holds each target by its name: either one of our own workers, or a model behind HTTP. Close it when done."""

    def __init__(
        self,
        config: Config,
        local_models: Mapping[str, Target],
        metrics: Metrics | None = None,
        embedding_models: Collection[str] = (),
    ) -> None:
        self.settings = config.targets
        self.workers: dict[str, Target] = {}
        self.upstreams: dict[str, Upstream] = {}
        self.in_flight = Counter[str]()
        self._clients = {name: UpstreamClient(settings, metrics) for name, settings in config.clients.items()}
        for name, settings in config.targets.items():
            if not settings.local:
                self.upstreams[name] = Upstream(self._clients[settings.llm_client], settings)
            elif settings.id in local_models:
                self.workers[name] = local_models[settings.id]
            elif settings.id in embedding_models:
                self.workers[name] = EmbeddingsOnly()
            else:
                raise ConfigError(f"targets.{name}: the local model {settings.id} is not running; restart to load it")

    def state(self, name: str) -> TargetState:
        target = self.workers[name] if name in self.workers else self.upstreams[name]
        window = min(filter(None, (self.settings[name].context_window, target.context_window)), default=None)
        digest = getattr(target, "digest", None)  # an HTTP target has none, and a library caller's own need not
        return TargetState(target.healthy, window, self.in_flight[name], digest)

    def codec(self, name: str) -> Codec | None:
        """Returns the protocol of an HTTP target, and None for a worker."""
        return self.upstreams[name].client.codec if name in self.upstreams else None

    async def close(self) -> None:
        for client in self._clients.values():
            await client.close()
