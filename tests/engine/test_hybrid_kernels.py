"""The delta net's kernels and those of gated attention against float64."""

import numpy as np
import pytest

from minicpm_runtime.formats.hybrid import HybridConfig
from minicpm_runtime.worker.gpu.attention import plan_attention
from minicpm_runtime.worker.gpu.decoder import LAYER_TYPES
from minicpm_runtime.worker.gpu.kernel_configs import DeltaNetConfig, PagedAttentionConfig
from minicpm_runtime.worker.gpu.layer import BatchShape
from minicpm_runtime.worker.gpu.matrix import Matrix
from minicpm_runtime.worker.gpu.step_buffer import pack_state_slots
from minicpm_runtime.worker.gpu.tuning import AttentionCandidate, SoftwareTuning, Tuning
from minicpm_runtime.worker.gpu.workspace import Workspace
from minicpm_runtime.worker.step import Span, Step
from support.engines import relative_error
from support.hybrids import TINY_HYBRID
from support.operations import get, put, rms_norm, upload_step

HEADS, SIZE = 3, 128
WIDTH = HEADS * SIZE
DELTA_NET_LAYER, ATTENTION_LAYER = 0, 1


class Floats(dict):
    def floats(self, name):
        return np.ravel(self.get(name, np.ones(4))).astype(np.float32)


def mixer(index, workspace, tensors, units):
    """A layer without its linear layers, and with a cache that is all NaN."""
    spec = workspace.config.layer_spec(index)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("minicpm_runtime.worker.gpu.layer.Linear", lambda *_, **__: None)
        layer = LAYER_TYPES[spec.type](
            workspace, spec, tensors, dict.fromkeys(["qkv", "out", "gate_up", "down"], Matrix([]))
        )
    layer.grow_cache(units)
    workspace.memory.write(layer.cache, 0, np.full(layer.cache.size, 0xFF, np.uint8))
    return layer


def normal(random, *shape):
    return random.normal(size=shape).astype(np.float32).astype(float)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def delta_net(tensors, projected):
    inputs, gates, rates = np.split(projected, [3 * WIDTH, 4 * WIDTH], axis=1)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(inputs, ((3, 0), (0, 0))), 4, axis=0)
    convolved = (windows * tensors["ssm_conv1d.weight"]).sum(-1)
    q, k, v = (convolved * sigmoid(convolved)).reshape(-1, 3, HEADS, SIZE).swapaxes(0, 1)
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    decays = np.exp(tensors["ssm_a"] * np.logaddexp(0, rates[:, : 2 * HEADS : 2] + tensors["ssm_dt.bias"]))
    strengths = sigmoid(rates[:, 1 : 2 * HEADS : 2])
    state, results = np.zeros((HEADS, SIZE, SIZE)), []
    for t in range(len(projected)):
        state *= decays[t, :, None, None]
        change = strengths[t, :, None] * (v[t] - np.einsum("hkv,hk->hv", state, k[t]))
        state += k[t, :, :, None] * change[:, None]
        results.append(np.einsum("hkv,hk->hv", state, q[t]) / np.sqrt(SIZE))
    return rms_norm(np.array(results), tensors["ssm_norm.weight"], 1e-6).reshape(-1, WIDTH) * gates * sigmoid(gates)


@pytest.mark.parametrize(
    "shape",
    [
        SoftwareTuning().delta(1, 1),
        Tuning().delta(1, 1),
        Tuning().delta(99, 1),
        DeltaNetConfig(columns=128, lanes=2, chunk=3),
    ],
    ids=str,
)
def test_the_delta_net_matches_float64_from_every_saved_state(memory, shape):
    random = np.random.default_rng(0)
    workspace = Workspace(memory, HybridConfig(**TINY_HYBRID | {"delta_heads": HEADS}), SoftwareTuning())
    tensors = Floats({"ssm_conv1d.weight": normal(random, 3 * WIDTH, 4), "ssm_norm.weight": normal(random, SIZE)})
    tensors |= {"ssm_a": np.array([-1.0, -16, -0.5]), "ssm_dt.bias": np.array([-4.0, -9, 1])}
    layer = mixer(DELTA_NET_LAYER, workspace, tensors, 9)
    sequences = normal(random, 2, 45, 4 * WIDTH + 8)
    sequences[0, 5:7] *= 200  # far into the range where exp overflows
    expected = [delta_net(tensors, sequence) for sequence in sequences]
    # Each span is a sequence and its state_slots by position, from its start to its end.
    for spans in (
        [(0, {0: None, 16: 0, 36: 1, 37: 2}), (1, {0: None, 1: 3})],
        [(0, {37: 2, 38: 4}), (1, {1: 3, 3: 5}), (0, {16: 0, 45: 6})],
        [(1, {3: 5, 21: 7}), (0, {36: 1, 40: 8})],
    ):
        step, inputs, wanted = Step(), [], []
        for sequence, state_slots in spans:
            start, end = min(state_slots), max(state_slots)
            step.spans.append(
                Span(
                    0, start, [0] * (end - start), [], 0, state_slots={at: state_slots[at] for at in state_slots if at}
                )
            )
            inputs += list(sequences[sequence, start:end])
            wanted += list(expected[sequence][start:end])
        put(workspace, "projected", inputs)
        memory.write(workspace.buffers["state_slots"], 0, pack_state_slots(step))
        memory.device.run(layer.mixer_commands(BatchShape(step.num_tokens, len(spans), 0, None), shape))
        found = get(workspace, "mixer_output", step.num_tokens, WIDTH)
        assert np.max([relative_error(*pair) for pair in zip(found, wanted, strict=True)]) < 2e-5


@pytest.mark.parametrize(("size", "workgroups", "splits"), [(256, 1, 1), (32, 400, 2)])
def test_gated_attention_matches_float64(memory, size, workgroups, splits):
    random, tokens, heads, turning = np.random.default_rng(0), 40, 4, size // 8
    tuning = SoftwareTuning()
    tuning.attention = lambda *_: AttentionCandidate(
        PagedAttentionConfig(rows=1, row_teams=1, key_teams=1, keys=32, unroll=1), workgroups
    )
    workspace = Workspace(memory, HybridConfig(**TINY_HYBRID | {"head_size": size}), tuning)
    norms = Floats({f"attn_{part}_norm.weight": normal(random, size) for part in "qk"})
    layer = mixer(ATTENTION_LAYER, workspace, norms, 3)
    projected = 3 * normal(random, tokens, 2 * heads + 4, size)
    turns = np.ones((tokens, size // 2), complex)
    turns[:, :turning] = np.exp(1j * normal(random, tokens, turning))

    def rotated(x, part):
        x = rms_norm(x, norms[f"attn_{part}_norm.weight"], 1e-6)
        pairs = (x[..., :turning] + 1j * x[..., turning : 2 * turning]) * turns[:, None, :turning]
        return np.concatenate([pairs.real, pairs.imag, x[..., 2 * turning :]], axis=-1)

    q, gates = rotated(projected[:, : 2 * heads : 2], "q"), projected[:, 1 : 2 * heads : 2]
    k, v = (x.astype(np.float16).repeat(2, axis=1) for x in (rotated(projected[:, -4:-2], "k"), projected[:, -2:]))
    weights = np.exp(np.einsum("thd,khd->htk", q, k) / np.sqrt(size)) * np.tri(tokens)
    expected = np.einsum("htk,khd->thd", weights / weights.sum(-1, keepdims=True), v) * sigmoid(gates)

    step = Step([Span(0, 0, [0] * tokens, [2, 0, 1], 0)])
    tiling, split_keys = plan_attention(workspace, step)
    upload_step(workspace, step, tiling.tile_tokens, tiling.splits, split_keys)
    put(workspace, "page_table", [2, 0, 1], np.uint32)
    put(workspace, "rope_cos_sin", turns, np.complex64)
    put(workspace, "projected", projected)
    memory.device.run(layer.mixer_commands(BatchShape(tokens, 1, 0, tiling)))
    assert tiling.splits == splits
    assert relative_error(get(workspace, "mixer_output", tokens, heads, size), expected) < 1e-4
