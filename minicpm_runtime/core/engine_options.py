"""An engine's options, and what it reports of its hardware. Free of wgpu, so that any process may import it."""

from msgspec import Struct


class EngineOptions(Struct, frozen=True):
    adapter: str | None = None  # an index, or part of a name or backend
    gpu_memory_mb: int | None = None
    max_context: int | None = None
    checked_shaders: bool = False  # keeps wgpu's bounds checks, for files that nobody has approved
    drafts: bool = True  # speculative decoding
    scratch_tokens: int = 0  # the KV cache that is reserved for the scratch pool, beyond the context window


class AdapterInfo(Struct, frozen=True):
    name: str
    backend: str
    kind: str
    software: bool
    memory_bytes: int | None


class MemoryStats(Struct, frozen=True):
    held_bytes: int
    peak_bytes: int
    budget_bytes: int
