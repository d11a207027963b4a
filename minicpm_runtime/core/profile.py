"""What the engine must know about a model beyond its file."""

from msgspec import Struct

from minicpm_runtime.core.conversation import Sampling


class Profile(Struct, frozen=True, forbid_unknown_fields=True):
    stop_ids: tuple[int, ...] = ()  # beside those that the file implies
    sampling: Sampling = Sampling()
    sampling_without_thinking: Sampling | None = None
    reasoning_repetition_penalty: float | None = None
