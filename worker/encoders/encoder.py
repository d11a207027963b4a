"""What both encoders share: packing sequences into batches, and taking turns among requests."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import ClassVar, Generic, Protocol, TypeVar

from tokenizers import Tokenizer

from minicpm_runtime.core.encoding import Detections, Embeddings
from minicpm_runtime.core.engine_options import AdapterInfo, MemoryStats
from minicpm_runtime.core.errors import DeviceLostError, as_user_error
from minicpm_runtime.core.events import Failed
from minicpm_runtime.worker.gpu.encoder_graph import MAX_SEQUENCES
from minicpm_runtime.worker.gpu.encoder_runner import EncoderRunner, Results, Tokens

SOFTWARE_BATCH_TOKENS = 256  # about a second of the detector's work on a CPU


class HasTokens(Protocol):
    @property
    def ids(self) -> Tokens: ...


Request = TypeVar("Request")
Reply = TypeVar("Reply", bound=Detections | Embeddings)
Item = TypeVar("Item", bound=HasTokens)


class Encoder(ABC, Generic[Request, Reply]):
    """Serves requests a batch at a time and in turn, so that a long one never holds up a short one."""

    request_type: ClassVar[type]

    def __init__(self, runner: EncoderRunner, tokenizer: Tokenizer, adapter: AdapterInfo) -> None:
        self.adapter = adapter
        self.context_window = runner.graph.window
        self._runner = runner
        self._tokenizer = tokenizer
        self._batch_tokens = SOFTWARE_BATCH_TOKENS if adapter.software else runner.graph.max_tokens
        self._jobs: dict[int, Generator[None, None, Reply]] = {}  # in the order of their next turns

    @abstractmethod
    def work(self, request: Request) -> Generator[None, None, Reply]:
        """Computes a reply, and yields between batches."""

    def run(self, request: Request) -> Reply:
        """Computes a reply at once."""
        job = self.work(request)
        while True:
            try:
                next(job)
            except StopIteration as done:
                reply: Reply = done.value
                return reply

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def submit(self, request_id: int, request: Request) -> None:
        self._jobs = {request_id: self.work(request)} | self._jobs

    def cancel(self, request_id: int) -> None:
        self._jobs.pop(request_id, None)

    def step(self) -> list[tuple[int, Reply | Failed]]:
        """Gives one request its turn, and returns its reply if that finishes it."""
        request_id = next(iter(self._jobs))
        job = self._jobs.pop(request_id)
        try:
            next(job)
        except StopIteration as done:
            return [(request_id, done.value)]
        except DeviceLostError:
            raise
        except Exception as error:
            return [(request_id, Failed.from_error(as_user_error(error)))]
        self._jobs[request_id] = job
        return []

    def memory(self) -> MemoryStats:
        memory = self._runner.memory
        return MemoryStats(memory.held_bytes, memory.peak_bytes, memory.peak_bytes)  # it never grows

    def warm_up(self) -> int | None:
        """Prepares for the first request. Returns the bytes read in a second, where users should be warned of it."""
        return None

    def _forward(self, items: Iterable[Item]) -> Iterator[tuple[list[Item], Results]]:
        """Yields each batch of items with its results. The GPU computes the next batch meanwhile."""
        launched: deque[tuple[list[Item], Callable[[], Results]]] = deque()
        ahead = 0 if self.adapter.software else 1  # on a CPU, that would only lengthen another request's wait
        for batch in self._batches(items):
            launched.append((batch, self._runner.launch([item.ids for item in batch])))
            if len(launched) > ahead:
                oldest, results = launched.popleft()
                yield oldest, results()
        for batch, results in launched:
            yield batch, results()

    def _batches(self, items: Iterable[Item]) -> Iterator[list[Item]]:
        batch: list[Item] = []
        tokens = 0
        for item in items:
            if batch and (tokens + len(item.ids) > self._batch_tokens or len(batch) == MAX_SEQUENCES):
                yield batch
                batch, tokens = [], 0
            batch.append(item)
            tokens += len(item.ids)
        if batch:
            yield batch
