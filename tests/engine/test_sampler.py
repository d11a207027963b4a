"""The sample_scores, sample and logprobs kernels against a sampler that sorts, in float64."""

import numpy as np
import pytest

from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.worker.gpu.sampler import Sampler
from minicpm_runtime.worker.gpu.step_buffer import SAMPLED_TOKEN, unpack_samples
from minicpm_runtime.worker.gpu.tuning import SoftwareTuning, Tuning
from minicpm_runtime.worker.step import SLOTS, SamplingParams, Span, Step
from support.divergence import log_softmax
from support.operations import put, upload_step, workspace_for

VOCAB = 9001


@pytest.fixture(params=[Tuning, SoftwareTuning])
def sample(memory, request):
    workspace = workspace_for(memory, request.param(), vocab=VOCAB)
    sampler = Sampler(workspace)

    def sample(logits, batch):
        # The padding is high, to show that it is never chosen.
        put(workspace, "logits", np.tile(np.pad(logits, (0, -VOCAB % 4), constant_values=99), (len(batch), 1)))
        for slot, params in enumerate(batch):
            sampler.upload(slot, params)
        upload_step(workspace, Step([Span(slot, 0, [0], [0], 0, params) for slot, params in enumerate(batch)]))
        memory.device.run(sampler.commands(len(batch), any(each.top_logprobs is not None for each in batch)))
        return unpack_samples(bytes(memory.read(workspace.buffers["sampled_tokens"])), 1, batch)

    return sample


@pytest.fixture
def logits():
    return np.random.default_rng(0).normal(0, 3, VOCAB).astype(np.float32)


def distribution(logits, sampling):
    order = np.argsort(-logits)
    p = np.exp(log_softmax(logits[order] / sampling.temperature))
    if sampling.top_k:
        p[sampling.top_k :] = 0
    p /= p.sum()
    p[(np.cumsum(p) - p >= (sampling.top_p or 2)) | (p < (sampling.min_p or 0) * p[0])] = 0
    return (p / p.sum())[np.argsort(order)]


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(temperature=1.0),
        Sampling(temperature=1.5, top_k=7),
        Sampling(temperature=1.2, top_p=0.4),
        Sampling(temperature=2.0, min_p=0.3),
        Sampling(temperature=3.0, top_k=20, top_p=0.5, min_p=0.05),
        Sampling(temperature=2.0, top_k=200, top_p=0.2),
        Sampling(temperature=0.5, top_k=100_000, top_p=0.99),
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(sample, logits, sampling):
    draws = [
        result.token
        for start in range(0, 640, SLOTS)
        for result in sample(logits, [SamplingParams(sampling, seed) for seed in range(start, start + SLOTS)])
    ]
    counts, expected = np.bincount(draws, minlength=VOCAB), distribution(logits, sampling) * len(draws)
    assert not counts[expected == 0].any()
    common = expected >= 10
    assert common.sum() >= 3
    assert counts[common].all()
    deviations = np.append(counts[common] - expected[common], counts[~common].sum() - expected[~common].sum())
    chi_square = (deviations**2 / np.append(expected[common], expected[~common].sum() + 1)).sum()
    assert chi_square < common.sum() + 4 * np.sqrt(2 * common.sum())


@pytest.mark.parametrize(
    "filters", [{"top_k": 1}, {"top_p": 0.0}, {"top_p": 1e-9}, {"min_p": 1.0}, {"temperature": 1e-9}]
)
def test_the_narrowest_filters_are_greedy(sample, logits, filters):
    results = sample(logits, [SamplingParams(Sampling(**{"temperature": 5.0} | filters), seed) for seed in range(8)])
    assert {result.token for result in results} == {logits.argmax()}


def test_top_k_holds_when_the_likeliest_tokens_all_fall_to_a_few_threads(sample, logits):
    crowded = np.flatnonzero(np.arange(VOCAB) // 4 % 282 < 12)
    logits[crowded] = 20 + np.linspace(0, 1, len(crowded))
    results = sample(logits, [SamplingParams(Sampling(temperature=1, top_k=14), seed) for seed in range(SLOTS)])
    assert len({result.token for result in results}) > 7
    assert {result.token for result in results} <= set(crowded[-14:])


def test_greedy_takes_the_first_of_a_tie(sample, logits):
    logits[[VOCAB - 1, 4000, 8000]] = 50
    assert sample(logits, [SamplingParams(Sampling(), 0)])[0].token == 4000


@pytest.mark.parametrize("shift", [0, -30])
def test_penalties_and_bias_rank_tokens_as_defined_and_count_each_choice(sample, logits, shift):
    logits += shift
    top = np.argsort(-logits)[:3].tolist()
    sampling = Sampling(
        repetition_penalty=1.05, presence_penalty=0.2, frequency_penalty=0.3, logit_bias={top[0]: -1.5, VOCAB - 1: 12}
    )
    reply = [top[1], top[1], top[2]]
    for turn in range(25):
        uses = np.bincount(reply, minlength=VOCAB)
        penalised = np.where(logits > 0, logits / 1.05, logits * 1.05) - 0.2 - 0.3 * uses
        scores = np.where(uses > 0, penalised, logits)
        scores[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        reply.append(sample(logits, [SamplingParams(sampling, 0, output_tokens=None if turn else reply)])[0].token)
        assert reply[-1] == scores.argmax()
    assert len(set(reply)) > 5


def test_a_mask_leaves_only_its_tokens(sample, logits):
    allowed = np.zeros(VOCAB + 23, bool)
    allowed[[31, 32, 5000, VOCAB - 1, VOCAB + 1]] = True
    mask = np.packbits(allowed, bitorder="little").view(np.uint32)
    results = sample(logits, [SamplingParams(Sampling(temperature=50, top_k=9), seed, mask) for seed in range(SLOTS)])
    assert {result.token for result in results} == {31, 32, 5000, VOCAB - 1}
    assert "No token is allowed" in sample(logits, [SamplingParams(Sampling(), 0, mask * 0)])[0].error


def test_logprobs_are_the_models_own(sample, logits):
    logits[[5, 6, 5 + 1024]] = 14
    expected = log_softmax(logits)
    wanted = [20, None, 0]
    results = sample(logits, [SamplingParams(Sampling(temperature=9), 1, top_logprobs=count) for count in wanted])
    assert results[1].logprobs is None
    assert results[2].logprobs.top == []
    assert results[0].logprobs.chosen == pytest.approx(expected[results[0].token], abs=1e-4)
    best = np.argsort(-logits, kind="stable")[:20]
    assert results[0].logprobs.top == [(token, pytest.approx(expected[token], abs=1e-4)) for token in best]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(temperature=1, top_k=5, top_p=0.5)], ids=["greedy", "sampled"]
)
def test_one_logit_that_is_not_finite_is_a_fault(sample, logits, value, sampling):
    logits[777] = value
    assert "not finite" in sample(logits, [SamplingParams(sampling, 0)])[0].error


def test_a_readback_of_zeros_is_an_error_and_not_token_0():
    with pytest.raises(DeviceError, match="without doing its work"):
        unpack_samples(bytes(SAMPLED_TOKEN.size), 1, [SamplingParams(Sampling(), 0)])
