"""The shape of MiniCPM-V's language model, in which most layers are a gated delta net and a few are gated attention."""

from dataclasses import dataclass
from typing import Any, ClassVar

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.llama import LlamaConfig, Shapes, count, unsupported

DELTA_SIZE = 128  # of a delta head's keys, and of its values
CONVOLUTION_TAPS = 4


@dataclass(frozen=True, slots=True)
class HybridConfig(LlamaConfig):
    architecture: ClassVar[str] = "qwen35"

    attention_interval: int
    delta_heads: int

    @classmethod
    def _read_fields(cls, file: GgufFile) -> dict[str, Any]:
        heads = count(file, "ssm.group_count")
        for key, supported in _delta_keys(heads).items():
            if (found := count(file, key)) != supported:
                raise unsupported(file.path, f"{key} = {found} (supported: {supported})")
        own = {"attention_interval": count(file, "full_attention_interval"), "delta_heads": heads}
        return LlamaConfig._read_fields(file) | own

    @property
    def rotated(self) -> int:
        return self.head_size // 4

    @property
    def attention_layers(self) -> int:
        return self.layers // self.attention_interval

    @property
    def delta_width(self) -> int:
        return self.delta_heads * DELTA_SIZE

    def attends(self, layer: int) -> bool:
        return (layer + 1) % self.attention_interval == 0

    def _layer_shapes(self, layer: int) -> Shapes:
        mixer = self._gated_attention_shapes() if self.attends(layer) else self._delta_shapes()
        return mixer | self._ffn_shapes() | {"post_attention_norm.weight": (self.hidden,)}

    def _gated_attention_shapes(self) -> Shapes:
        return self._attention_shapes() | {
            "attn_q.weight": (2 * self.heads * self.head_size, self.hidden),  # each head's query, then its gate
            "attn_q_norm.weight": (self.head_size,),
            "attn_k_norm.weight": (self.head_size,),
        }

    def _delta_shapes(self) -> Shapes:
        return {
            "attn_norm.weight": (self.hidden,),
            "attn_qkv.weight": (3 * self.delta_width, self.hidden),
            "attn_gate.weight": (self.delta_width, self.hidden),
            "ssm_alpha.weight": (self.delta_heads, self.hidden),
            "ssm_beta.weight": (self.delta_heads, self.hidden),
            "ssm_conv1d.weight": (3 * self.delta_width, CONVOLUTION_TAPS),
            "ssm_a": (self.delta_heads,),
            "ssm_dt.bias": (self.delta_heads,),
            "ssm_norm.weight": (DELTA_SIZE,),
            "ssm_out.weight": (self.hidden, self.delta_width),
        }

    def _own_keys(self) -> dict[str, Any]:
        # The sections change nothing while a token has one position, as every token does here, an image's too.
        third = -(-self.rotated // 6)
        return _delta_keys(self.delta_heads) | {
            "ssm.group_count": self.delta_heads,
            "full_attention_interval": self.attention_interval,
            "rope.dimension_sections": [third, third, self.rotated // 2 - 2 * third, 0],
        }


def _delta_keys(heads: int) -> dict[str, int]:
    return {
        "ssm.conv_kernel": CONVOLUTION_TAPS,
        "ssm.state_size": DELTA_SIZE,
        "ssm.time_step_rank": heads,  # the number of value heads
        "ssm.inner_size": heads * DELTA_SIZE,
    }
