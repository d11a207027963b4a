"""Converts our sampling settings and token masks to the fields of llama-server's /completion."""

import numpy as np

from minicpm_runtime.core.conversation import JsonObject, Sampling
from minicpm_runtime.worker.job import TokenMask

ALLOW_BIAS = 200  # at temperature 1, far more than separates any two logits


def sampling_fields(sampling: Sampling, allowed: TokenMask | None, vocabulary: int, reply_tokens: int) -> JsonObject:
    """Returns every sampling field, since the server turns some samplers on by default."""
    temperature, repetition = sampling.temperature or 0, sampling.repetition_penalty or 1
    bias: dict[int, float | bool] = dict(sampling.logit_bias or {})
    if allowed is not None:
        bits = np.unpackbits(allowed.view(np.uint8), count=vocabulary, bitorder="little")
        if 2 * int(bits.sum()) > vocabulary:
            bias |= dict.fromkeys(np.flatnonzero(bits == 0).tolist(), False)
        else:  # boosting the few allowed tokens equals banning the rest, provided that no penalty scales the boost
            boost, repetition = ALLOW_BIAS * max(1, temperature), 1
            bias = {token: boost + bias.get(token, 0) for token in np.flatnonzero(bits).tolist()}
    return {
        "samplers": ["penalties", "top_k", "temperature", "top_p", "min_p"],
        "temperature": temperature,
        "top_k": min(sampling.top_k or 0, vocabulary) if temperature else 1,
        "top_p": 1 if sampling.top_p is None else sampling.top_p,
        "min_p": sampling.min_p or 0,
        "repeat_penalty": repetition,
        "presence_penalty": sampling.presence_penalty or 0,
        "frequency_penalty": sampling.frequency_penalty or 0,
        "repeat_last_n": reply_tokens,  # so that the prompt is not counted
        "logit_bias": list(bias.items()),
    }
