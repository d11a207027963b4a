"""The requests and replies of the two encoders: the privacy detector and an embedding model."""

from array import array

from msgspec import Struct


class DetectRequest(Struct, frozen=True):
    texts: list[str]
    threshold: float = 0.5  # the odds at which a label beats the background; lower finds more


class Span(Struct, frozen=True, array_like=True):
    """A labelled stretch of a text: `text[start:end]`, which has no whitespace at either end."""

    start: int
    end: int
    label: str  # the model's own, such as "private_person" or "secret"
    probability: float  # of that label, as the mean over the span's tokens


class Detections(Struct, tag=True):
    spans: list[list[Span]]  # for each text, in order and with no overlaps


class EmbedRequest(Struct, frozen=True):
    inputs: list[str | list[int]]  # texts, or token ids of the model's own vocabulary


class Embeddings(Struct, tag=True):
    vectors: list[bytes]  # for each input, as little-endian float32
    tokens: list[int]  # in each input, special tokens included

    def as_floats(self) -> list[list[float]]:
        return [array("f", vector).tolist() for vector in self.vectors]
