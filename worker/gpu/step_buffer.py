"""Packs a step's description for the kernels (wgsl/step.wgsl), and unpacks the tokens that they sample."""

import math
import struct
from collections.abc import Sequence
from hashlib import blake2s

from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.worker.job import MAX_TOP_LOGPROBS, Logprobs
from minicpm_runtime.worker.step import PAGE_TOKENS, SLOTS, SampledToken, SamplingParams, Step

# These mirror the structs of wgsl/step.wgsl, delta_net.wgsl and sample_common.wgsl.
HEADER = struct.Struct("<6I8x")
SAMPLING_PARAMS = struct.Struct("<2I8sfI5f4I4x")
HALF_ENTRY = struct.Struct("<4I")  # an entry is a Token, then a Tile
ENTRIES_OFFSET = HEADER.size + SLOTS * SAMPLING_PARAMS.size
ENTRY_BYTES = 2 * HALF_ENTRY.size
DECODE_STEP_BYTES = ENTRIES_OFFSET + SLOTS * ENTRY_BYTES  # the room for each step of a multi-step decode
SPAN = struct.Struct("<3I")
NO_STATE = 0xFFFFFFFF
SAMPLED_TOKEN = struct.Struct(f"<2I2f{MAX_TOP_LOGPROBS}I{MAX_TOP_LOGPROBS}f")

MIN_TEMPERATURE = 1e-4  # below this temperature, sampling is greedy
MAX_TOP_K = 1 << 24  # the kernels count tokens in f32, which is exact up to here
SCORE_RANGE = 1e29  # the kernels mark masked and non-finite tokens with scores beyond it


def step_bytes(tokens: int) -> int:
    return ENTRIES_OFFSET + tokens * ENTRY_BYTES


def state_slots_bytes(tokens: int) -> int:
    return SLOTS * SPAN.size + 4 * tokens


def has_penalty_table(sampling: Sampling) -> bool:
    penalised = sampling.presence_penalty or sampling.frequency_penalty or (sampling.repetition_penalty or 1) != 1
    return bool(penalised or sampling.logit_bias)


def pack_step(
    step: Step, serial: int, tile_tokens: int, splits: int, split_keys: int, first_sample: int = 0
) -> bytearray:
    """Returns the bytes of the `batch` buffer. The kernels stamp their results with `serial`."""
    data = bytearray(step_bytes(step.num_tokens))
    row = tiles = samples = 0
    for span in step.spans:
        count = len(span.tokens)
        for start in range(0, count, tile_tokens):
            tile = (row + start, min(tile_tokens, count - start), span.position + start, span.slot)
            HALF_ENTRY.pack_into(data, step_bytes(tiles) + HALF_ENTRY.size, *tile)
            tiles += 1
        for position, token in enumerate(span.tokens, span.position):
            HALF_ENTRY.pack_into(data, step_bytes(row), token, position, span.slot, span.pages[position // PAGE_TOKENS])
            row += 1
        if span.sampling_params:
            settings = _sampling_fields(span.sampling_params)
            for draft_tokens, position in enumerate(span.sample_positions):
                # Keyed by position, so that a seed gives one reply however the steps were batched or drafted.
                noise_key = blake2s(b"%d %d" % (span.sampling_params.seed, position), digest_size=8).digest()
                fields = row - 1 - (span.end - position), span.slot, noise_key, *settings, draft_tokens
                SAMPLING_PARAMS.pack_into(data, HEADER.size + samples * SAMPLING_PARAMS.size, *fields)
                samples += 1
    HEADER.pack_into(data, 0, serial, row, samples, splits, split_keys, first_sample)
    return data


def pack_state_slots(step: Step) -> bytearray:
    """Returns the bytes that tell wgsl/delta_net.wgsl which state slots the step reads and writes."""
    data = bytearray(b"\xff" * state_slots_bytes(step.num_tokens))
    row = 0
    for index, span in enumerate(step.spans):
        SPAN.pack_into(data, index * SPAN.size, row, len(span.tokens), span.state_slots.get(span.position, NO_STATE))
        for position, slot in span.state_slots.items():
            if position > span.position:
                struct.pack_into("<I", data, state_slots_bytes(row + position - span.position - 1), slot)
        row += len(span.tokens)
    return data


def _sampling_fields(params: SamplingParams) -> tuple[object, ...]:
    sampling = params.sampling
    temperature = sampling.temperature or 0
    return (
        1 / temperature if temperature >= MIN_TEMPERATURE else 0,
        min(max(sampling.top_k or 0, 0), MAX_TOP_K),
        1 if sampling.top_p is None else sampling.top_p,
        math.log(sampling.min_p) if sampling.min_p else -SCORE_RANGE,
        sampling.repetition_penalty or 1,
        sampling.presence_penalty or 0,
        sampling.frequency_penalty or 0,
        has_penalty_table(sampling),
        params.allowed is not None,
        0 if params.top_logprobs is None else 1 + params.top_logprobs,
    )


def unpack_samples(data: bytes, serial: int, samples: Sequence[SamplingParams]) -> list[SampledToken]:
    """Reads the `sampled_tokens` buffer. Raises if a result lacks the step's `serial`."""
    results = []
    for params, (stamp, token, max_score, logprob, *top) in zip(samples, SAMPLED_TOKEN.iter_unpack(data), strict=False):
        if stamp != serial:
            raise DeviceError("The GPU returned without doing its work; its driver may have reset. Try again.")
        if max_score < -SCORE_RANGE:
            results.append(SampledToken(token, error="No token is allowed at this point of the reply."))
        elif not max_score < SCORE_RANGE:
            error = "The model's output is not finite (NaN). Its file may be damaged."
            results.append(SampledToken(token, error=error))
        elif (count := params.top_logprobs) is None:
            results.append(SampledToken(token))
        else:
            likeliest = list(zip(top[:count], top[MAX_TOP_LOGPROBS:], strict=False))
            results.append(SampledToken(token, Logprobs(logprob, likeliest)))
    return results
