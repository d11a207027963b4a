"""The Qwen3.5 architecture of MiniCPM-V's language model: gated delta nets, with a few layers of gated attention."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.llama import LayerSpec, LlamaConfig, Shapes, read_count, unsupported

DELTA_SIZE = 128  # of a delta head's keys, and of its values
CONVOLUTION_TAPS = 4


@dataclass(frozen=True, slots=True)
class HybridConfig(LlamaConfig):
    """A hybrid model's hyperparameters. Every `attention_interval`th layer is attention."""

    architecture: ClassVar[str] = "qwen35"
    has_projector: ClassVar[bool] = True

    attention_interval: int
    delta_heads: int

    @classmethod
    def _read_fields(cls, file: GgufFile) -> dict[str, Any]:
        heads = read_count(file, "ssm.group_count")
        for key, supported in _delta_keys(heads).items():
            if (found := read_count(file, key)) != supported:
                raise unsupported(file.path, f"{key} = {found} (supported: {supported})")
        own = {"attention_interval": read_count(file, "full_attention_interval"), "delta_heads": heads}
        return LlamaConfig._read_fields(file) | own

    @property
    def rotary_dim(self) -> int:
        return self.head_size // 4

    @property
    def delta_width(self) -> int:
        return self.delta_heads * DELTA_SIZE

    def attends(self, layer: int) -> bool:
        return (layer + 1) % self.attention_interval == 0

    def layer_spec(self, layer: int) -> LayerSpec:
        if self.attends(layer):
            return replace(
                LlamaConfig.layer_spec(self, layer),
                type="gated_attention",
                projected_width=2 * (self.heads + self.kv_heads) * self.head_size,  # queries, gates, keys and values
                ffn_norm="post_attention_norm",
            )
        # Queries, keys, values and gates, then each head's alpha and beta, padded to a multiple of four.
        projected_width = 4 * self.delta_width + 4 * -(-self.delta_heads // 2)
        # The recurrent matrix, and the convolution's earlier queries, keys and values.
        state_floats = self.delta_width * (DELTA_SIZE + 3 * (CONVOLUTION_TAPS - 1))
        return LayerSpec(
            type="delta_net",
            mixer_width=self.delta_width,
            projected_width=projected_width,
            state_bytes=4 * state_floats,
            ffn_norm="post_attention_norm",
        )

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

    def _extra_metadata(self) -> dict[str, Any]:
        # M-RoPE's sections have no effect here, since every token, an image's too, has a single position.
        third = -(-self.rotary_dim // 6)
        return _delta_keys(self.delta_heads) | {
            "ssm.group_count": self.delta_heads,
            "full_attention_interval": self.attention_interval,
            "rope.dimension_sections": [third, third, self.rotary_dim // 2 - 2 * third, 0],
        }


def _delta_keys(heads: int) -> dict[str, int]:
    return {
        "ssm.conv_kernel": CONVOLUTION_TAPS,
        "ssm.state_size": DELTA_SIZE,
        "ssm.time_step_rank": heads,  # the number of value heads
        "ssm.inner_size": heads * DELTA_SIZE,
    }
