"""The requests and replies of the two encoders: the privacy detector and an embedding model."""

from array import array

from msgspec import Struct


class DetectRequest(Struct, frozen=True):
    texts: list[str]
    threshold: float = 0.5  # the least probability of a token that is returned


class DetectedToken(Struct, frozen=True, array_like=True):
    """One token, `text[start:end]`, with its likeliest kind. The tokens of one character have the same offsets."""

    start: int
    end: int
    label: str  # the model's own, such as "private_person" or "secret"
    probability: float  # of that kind


class Detections(Struct, tag=True):
    spans: list[list[DetectedToken]]  # for each text, in order


class EmbedRequest(Struct, frozen=True):
    inputs: list[str | list[int]]  # texts, or token ids of the model's own vocabulary


class Embeddings(Struct, tag=True):
    vectors: list[bytes]  # for each input, as little-endian float32
    tokens: list[int]  # in each input, special tokens included

    def as_floats(self) -> list[list[float]]:
        return [array("f", vector).tolist() for vector in self.vectors]
