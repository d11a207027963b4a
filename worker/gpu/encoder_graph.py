"""What the encoders' forward passes share: their weights, their buffers, and the common operations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from minicpm_runtime.formats.encoders import BertConfig, PrivacyFilterConfig, is_encoder_matrix
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.worker.gpu.device import BoundKernel
from minicpm_runtime.worker.gpu.kernel_configs import largest_divisor, mma_activation_bytes
from minicpm_runtime.worker.gpu.linear import Linear
from minicpm_runtime.worker.gpu.matrix import Matrix, shard_buffers, shard_parameters, upload_tensors
from minicpm_runtime.worker.gpu.memory import Memory
from minicpm_runtime.worker.gpu.step_buffer import step_bytes
from minicpm_runtime.worker.gpu.tuning import Tuning
from minicpm_runtime.worker.gpu.webgpu.implementation import Command
from minicpm_runtime.worker.gpu.workspace import Buffers
from minicpm_runtime.worker.step import SLOTS

MAX_SEQUENCES = 128  # in one batch
THREADS = 64
# A batch runs with the kernel configs of the next size up, so that few kernels are compiled.
SIZE_CLASSES = (32, 512)

Config = TypeVar("Config", bound=BertConfig | PrivacyFilterConfig)


class EncoderBatch(NamedTuple):
    """The sizes of a batch, whose sequences lie end to end with no padding."""

    sequences: int
    tokens: int
    longest: int


Operation = Callable[[EncoderBatch], list[Command]]


class EncoderGraph(ABC, Generic[Config]):
    """An encoder on the GPU. A subclass sizes its buffers and lists its operations, which end in `results`."""

    window: int  # the most tokens in a sequence
    max_tokens: int  # and in a batch

    def __init__(self, memory: Memory, tuning: Tuning, config: Config) -> None:
        self.memory = memory
        self.tuning = tuning
        self.limits = memory.device.limits
        self.config = config
        self.buffers: Buffers = {}
        self.matrices: dict[str, Matrix] = {}
        self.constants: dict[str, object] = {
            "SLOTS": SLOTS,
            "HEADS": config.heads,
            "KV_HEADS": config.kv_heads,
            "HEAD_SIZE": config.head_size,
            "EPSILON": config.norm_epsilon,
        }

    @abstractmethod
    def buffer_sizes(self) -> dict[str, int]: ...

    @abstractmethod
    def operations(self) -> Iterator[Operation]: ...

    @abstractmethod
    def read_results(self, floats: NDArray[np.float32], batch: EncoderBatch) -> NDArray[np.float32]:
        """Returns the part of the `results` buffer that a batch filled, as rows."""

    def load(self, file: GgufFile, on_bytes: Callable[[int], None]) -> None:
        self.matrices, others = upload_tensors(self.memory, file, on_bytes, is_encoder_matrix)
        self.buffers |= others
        sizes = {
            "batch": step_bytes(self.max_tokens),
            "sequences": 8 * MAX_SEQUENCES,
            "last_sampled": 4,  # which embed.wgsl binds, though no token here refers to it
            **self.buffer_sizes(),
        }
        self.buffers |= {name: self.memory.allocate(size) for name, size in sizes.items()}

    def bind(self, kernel: str, buffers: Buffers | None = None, **parameters: object) -> BoundKernel:
        return self.memory.device.kernel(kernel, **self.constants | parameters).bind(self.buffers | (buffers or {}))

    def named(self, **names: str) -> Buffers:
        """Returns buffers by the names that a kernel gives them."""
        return {role: self.buffers[name] for role, name in names.items()}

    def activation_sizes(self, rows: int, width: int, value_bytes: int) -> dict[str, int]:
        """Returns the sizes of the buffers in which a linear layer prepares its input."""
        f16_bytes = mma_activation_bytes(rows, width) if self.limits.matrix_cores else 0
        return {"activations": max(f16_bytes, value_bytes * rows * width), "activation_scales": rows * width // 4}

    def embed(self, buffers: Buffers, **parameters: object) -> Operation:
        kernels = [
            self.bind(
                "embed", buffers | shard_buffers([shard]), **shard_parameters([shard]), **parameters, THREADS=THREADS
            )
            for shard in self.matrices["token_embd.weight"].shards
        ]
        return lambda batch: [kernel.command(batch.tokens) for kernel in kernels]

    def linear(self, name: str, source: str, epilogue: str, target: str, norm: str | None = None) -> Operation:
        matrix, buffers = self.matrices[f"{name}.weight"], self.named(bias=f"{name}.bias", output=target)
        linear = Linear(self, matrix, source, epilogue, self.buffers[f"{norm}.weight"] if norm else None, buffers)
        sizes = (*SIZE_CLASSES, self.max_tokens)
        # For a short query, matrix cores save less than their extra dispatch costs.
        cores = {size: self.limits.matrix_cores if size > SIZE_CLASSES[0] else None for size in sizes}
        configs = {size: self.tuning.linear(size, matrix, cores[size]) for size in sizes}
        return lambda batch: linear.commands(batch.tokens, configs[min(size for size in sizes if size >= batch.tokens)])

    def attention(self, source: str, target: str, band: int = 0, sinks: str | None = None) -> Operation:
        buffers = self.named(input=source, output=target) | (self.named(sinks=sinks) if sinks else {})
        heads = self.config.heads
        thread_heads = largest_divisor(heads // self.config.kv_heads, self.tuning.max_thread_heads)
        kernel = self.bind(
            "attention_encoder",
            buffers,
            HEAD_QUADS=self.config.head_size // 4,
            PATCHES_PER_TOKEN=1,
            THREADS=THREADS,
            THREAD_HEADS=thread_heads,
            BAND=band,
            has_sinks=sinks is not None,
            windowed=False,
        )
        return lambda batch: [kernel.command(-(-batch.longest // THREADS), heads // thread_heads, batch.sequences)]
