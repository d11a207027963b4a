"""The interface that both the WebGPU engine and the llama.cpp sidecar implement. Importing it does not load wgpu."""

from abc import abstractmethod
from typing import Protocol

from minicpm_runtime.core.engine_options import AdapterInfo, MemoryStats
from minicpm_runtime.worker.job import Job


class EngineInterface(Protocol):
    """A loaded model that runs many jobs at once. One thread owns it, and calls `step` while it is busy."""

    adapter: AdapterInfo
    context_window: int

    @property
    @abstractmethod
    def busy(self) -> bool: ...

    @abstractmethod
    def submit(self, job: Job) -> None:
        """Queues a job, or raises if it is invalid or the queue is full."""

    @abstractmethod
    def cancel(self, job: Job) -> None:
        """Ends a job as cancelled, unless it has ended already."""

    @abstractmethod
    def step(self) -> None:
        """Advances the running jobs, and calls their listeners."""

    @abstractmethod
    def memory(self) -> MemoryStats: ...

    @abstractmethod
    def close(self) -> None: ...
