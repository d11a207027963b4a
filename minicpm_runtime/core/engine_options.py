"""An engine's options, and what it reports of its hardware. Free of wgpu, so that any process may import it."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

ASSUMED_BYTES = 4 << 30  # of GPU memory, where neither the user nor the system says
SYSTEM_SHARE = 0.9  # the rest is for the display and the driver

WebGpuName = Literal["wgpu", "dawn"]
WebGpuChoice = Literal["auto", WebGpuName]

OnProgress = Callable[[int, int], None]  # takes the bytes uploaded so far, and the total


class EngineOptions(Struct, frozen=True):
    adapter: str | None = None  # an index, or part of a name or backend
    gpu_memory_mb: int | None = None
    max_context: int | None = None  # the user's cap on the context window
    checked_shaders: bool = False  # keeps wgpu's bounds checks, for files that nobody has approved
    drafts: bool = True  # speculative decoding
    scratch_tokens: int = 0  # the KV cache that is reserved for the scratch pool, beyond the context window
    webgpu: WebGpuChoice = "auto"
    dawn_crashed: bool = False  # set by the supervisor, so that "auto" takes wgpu from then on


class AdapterInfo(Struct, frozen=True):
    name: str
    backend: str
    kind: str
    software: bool
    memory_bytes: int | None
    webgpu: WebGpuName | None = None  # None under llama.cpp
    webgpu_reason: str = ""

    def describe(self) -> str:
        """Names the adapter and its backend, and says which WebGPU implementation runs it and why."""
        name = f"{self.name} (software)" if self.software else self.name
        return f"{name}, {self.backend}" + (f" through {self.webgpu} ({self.webgpu_reason})" if self.webgpu else "")

    @property
    def default_budget_bytes(self) -> int:
        """The memory that models may use, where `gpu_memory_mb` is not set."""
        return int(self.memory_bytes * SYSTEM_SHARE) if self.memory_bytes else ASSUMED_BYTES


class MemoryStats(Struct, frozen=True):
    held_bytes: int
    peak_bytes: int
    budget_bytes: int
