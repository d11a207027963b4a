"""Validates a request's sampling settings, and merges them with the model's defaults."""

import math
from dataclasses import dataclass

from msgspec import structs

from minicpm_runtime.core.conversation import Request, Sampling
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.core.profile import Profile, check_ranges, check_sampling
from minicpm_runtime.core.stop_strings import check_stop_strings
from minicpm_runtime.worker.job import MAX_TOP_LOGPROBS

MAX_BIAS = 100.0

_REQUEST_RANGES = {"max_tokens": (1, math.inf), "thinking_budget": (0, math.inf), "top_logprobs": (0, MAX_TOP_LOGPROBS)}


@dataclass(frozen=True, slots=True)
class PhaseSampling:
    """The settings for reasoning and for the answer. They are one object where they do not differ."""

    reasoning: Sampling
    answer: Sampling


def check_settings(request: Request, vocabulary_size: int) -> None:
    check_sampling(request.sampling)
    check_ranges(request, _REQUEST_RANGES)
    for token, bias in (request.sampling.logit_bias or {}).items():
        if not (0 <= token < vocabulary_size and -MAX_BIAS <= bias <= MAX_BIAS):
            message = f"logit_bias takes token ids below {vocabulary_size} and biases between -100 and 100."
            raise InvalidRequestError(message, "logit_bias")
    check_stop_strings(request.stop)


def resolve_sampling(requested: Sampling, profile: Profile, thinking: bool | None, banned: list[int]) -> PhaseSampling:
    defaults = (profile.sampling_without_thinking if thinking is False else None) or profile.sampling
    answer = structs.replace(defaults, **{k: v for k, v in structs.asdict(requested).items() if v is not None})
    if answer.top_k is not None and answer.top_k < 1:
        answer = structs.replace(answer, top_k=None)
    if banned:
        answer = structs.replace(answer, logit_bias=(answer.logit_bias or {}) | dict.fromkeys(banned, -MAX_BIAS))
    if requested.repetition_penalty is not None or profile.reasoning_repetition_penalty is None:
        return PhaseSampling(answer, answer)
    return PhaseSampling(structs.replace(answer, repetition_penalty=profile.reasoning_repetition_penalty), answer)
