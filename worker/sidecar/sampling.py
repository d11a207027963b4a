"""Our sampling settings and token masks, as fields of llama-server's /completion."""

import numpy as np

from minicpm_runtime.core.conversation import JsonObject, Sampling
from minicpm_runtime.worker.job import TokenMask

LIFT = 200  # at temperature 1, far more than separates any two logits


def sampling_fields(sampling: Sampling, allowed: TokenMask | None, vocabulary: int, reply_tokens: int) -> JsonObject:
    """Every field is given, since the server's defaults are not "off"."""
    temperature, repetition = sampling.temperature or 0, sampling.repetition_penalty or 1
    bias: dict[int, float | bool] = dict(sampling.logit_bias or {})
    if allowed is not None:
        bits = np.unpackbits(allowed.view(np.uint8), count=vocabulary, bitorder="little")
        if 2 * int(bits.sum()) > vocabulary:
            bias |= dict.fromkeys(np.flatnonzero(bits == 0).tolist(), False)
        else:  # lifting the few is the same as banning the many, unless a penalty then scales the lift
            lift, repetition = LIFT * max(1, temperature), 1
            bias = {token: lift + bias.get(token, 0) for token in np.flatnonzero(bits).tolist()}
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
