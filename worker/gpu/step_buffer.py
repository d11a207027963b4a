"""Packs a step's description for the kernels (wgsl/step.wgsl), and unpacks the tokens that they sample."""

import math
import struct
from collections.abc import Sequence
from hashlib import blake2s

from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.worker.job import MAX_TOP_LOGPROBS, Logprobs
from minicpm_runtime.worker.step import PAGE_TOKENS, SLOTS, Choice, Outcome, Step, is_penalised

HEADER = struct.Struct("<6I8x")
CHOICE = struct.Struct("<2I8sfI5f3I")
HALF_ENTRY = struct.Struct("<4I")  # a token, then a tile
ENTRIES = HEADER.size + SLOTS * CHOICE.size
ENTRY_BYTES = 2 * HALF_ENTRY.size
PLACE_BYTES = ENTRIES + SLOTS * ENTRY_BYTES  # for each step of a burst
RUN = struct.Struct("<3I")
NO_CELL = 0xFFFFFFFF
OUTCOME = struct.Struct(f"<2I2f{MAX_TOP_LOGPROBS}I{MAX_TOP_LOGPROBS}f")

COLDEST = 1e-4  # below this temperature, sampling is greedy
SCORE_RANGE = 1e29  # the kernels mark excluded and broken tokens with scores beyond it


def step_bytes(tokens: int) -> int:
    return ENTRIES + tokens * ENTRY_BYTES


def runs_bytes(tokens: int) -> int:
    return SLOTS * RUN.size + 4 * tokens


def is_adjusted(sampling: Sampling) -> bool:
    return is_penalised(sampling) or bool(sampling.logit_bias)


def pack_step(
    step: Step, serial: int, tile_tokens: int, splits: int, split_keys: int, first_outcome: int = 0
) -> bytearray:
    data = bytearray(step_bytes(step.tokens))
    row = tiles = choices = 0
    for span in step.spans:
        count = len(span.tokens)
        for start in range(0, count, tile_tokens):
            tile = (row + start, min(tile_tokens, count - start), span.position + start, span.slot)
            HALF_ENTRY.pack_into(data, step_bytes(tiles) + HALF_ENTRY.size, *tile)
            tiles += 1
        for position, token in enumerate(span.tokens, span.position):
            HALF_ENTRY.pack_into(data, step_bytes(row), token, position, span.slot, span.pages[position // PAGE_TOKENS])
            row += 1
        if span.choice:
            settings = _settings(span.choice)
            for position in span.chosen_positions:
                # Keyed by position, so that a seed gives one reply however the steps were batched or drafted.
                noise_key = blake2s(b"%d %d" % (span.choice.seed, position), digest_size=8).digest()
                fields = row - 1 - (span.end - position), span.slot, noise_key, *settings
                CHOICE.pack_into(data, HEADER.size + choices * CHOICE.size, *fields)
                choices += 1
    HEADER.pack_into(data, 0, serial, row, choices, splits, split_keys, first_outcome)
    return data


def pack_runs(step: Step) -> bytearray:
    """Which states the step reads and writes, for wgsl/delta_net.wgsl."""
    data = bytearray(b"\xff" * runs_bytes(step.tokens))
    row = 0
    for index, span in enumerate(step.spans):
        RUN.pack_into(data, index * RUN.size, row, len(span.tokens), span.cells.get(span.position, NO_CELL))
        for position, cell in span.cells.items():
            if position > span.position:
                struct.pack_into("<I", data, runs_bytes(row + position - span.position - 1), cell)
        row += len(span.tokens)
    return data


def _settings(choice: Choice) -> tuple[object, ...]:
    sampling = choice.sampling
    temperature = sampling.temperature or 0
    return (
        1 / temperature if temperature >= COLDEST else 0,
        min(max(sampling.top_k or 0, 0), 1 << 24),
        1 if sampling.top_p is None else sampling.top_p,
        math.log(sampling.min_p) if sampling.min_p else -SCORE_RANGE,
        sampling.repetition_penalty or 1,
        sampling.presence_penalty or 0,
        sampling.frequency_penalty or 0,
        is_adjusted(sampling),
        choice.allowed is not None,
        0 if choice.top_logprobs is None else 1 + choice.top_logprobs,
    )


def unpack_outcomes(data: bytes, serial: int, choices: Sequence[Choice]) -> list[Outcome]:
    outcomes = []
    for choice, (stamp, token, peak, logprob, *top) in zip(choices, OUTCOME.iter_unpack(data), strict=False):
        if stamp != serial:
            raise DeviceError("The GPU returned without doing its work; its driver may have reset. Try again.")
        if peak < -SCORE_RANGE:
            outcomes.append(Outcome(token, fault="No token is allowed at this point of the reply."))
        elif not peak < SCORE_RANGE:
            outcomes.append(Outcome(token, fault="The model's output is not finite (NaN). Its file may be damaged."))
        elif (count := choice.top_logprobs) is None:
            outcomes.append(Outcome(token))
        else:
            outcomes.append(
                Outcome(token, Logprobs(logprob, list(zip(top[:count], top[MAX_TOP_LOGPROBS:], strict=False))))
            )
    return outcomes
