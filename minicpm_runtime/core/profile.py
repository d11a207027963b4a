"""A model's generation defaults, and the valid ranges of sampling settings."""

import math
from collections.abc import Mapping

from msgspec import Struct

from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.core.errors import InvalidRequestError

_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_k": (-1, math.inf),  # clients turn it off with 0 or -1
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


class Profile(Struct, frozen=True, forbid_unknown_fields=True):
    """The stop tokens and default sampling settings of one model."""

    stop_ids: tuple[int, ...] = ()  # in addition to those that the file implies
    sampling: Sampling = Sampling()
    sampling_without_thinking: Sampling | None = None
    reasoning_repetition_penalty: float | None = None


def check_ranges(settings: object, ranges: Mapping[str, tuple[float, float]]) -> None:
    """Raises InvalidRequestError for the first attribute of `settings` that is set and outside its range."""
    for field, (low, high) in ranges.items():
        value = getattr(settings, field)
        if value is not None and not low <= value <= high:
            allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise InvalidRequestError(f"{field} must be {allowed}, not {value}.", field)


def check_sampling(sampling: Sampling) -> None:
    check_ranges(sampling, _SAMPLING_RANGES)
