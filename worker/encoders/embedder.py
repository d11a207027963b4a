"""An embedding model: texts or token ids in, one vector for each out."""

from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from minicpm_runtime.core.encoding import Embeddings, EmbedRequest
from minicpm_runtime.core.engine_options import AdapterInfo
from minicpm_runtime.core.errors import ContextOverflowError, InvalidRequestError, RequestFailedError
from minicpm_runtime.formats.encoders import BertConfig
from minicpm_runtime.worker.encoders.encoder import Encoder
from minicpm_runtime.worker.gpu.encoder_runner import EncoderRunner

TOKENIZER_CHARACTERS = 64 << 10  # in one call, which other requests wait for
MAX_TOKEN_CHARACTERS = 256  # a text with more than this for each token of the window is refused untokenised


class Input(NamedTuple):
    ids: list[int]


class Embedder(Encoder[EmbedRequest, Embeddings]):
    request_type = EmbedRequest

    def __init__(self, runner: EncoderRunner, tokenizer: Tokenizer, adapter: AdapterInfo, config: BertConfig) -> None:
        super().__init__(runner, tokenizer, adapter)
        self.config = config

    def work(self, request: EmbedRequest) -> Generator[None, None, Embeddings]:
        reply = Embeddings([], [])
        for batch, vectors in self._forward(self._inputs(request.inputs)):
            if reply.vectors:
                yield
            if self.config.normalize:
                vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
            reply.vectors += [vector.tobytes() for vector in vectors]
            reply.tokens += [len(each.ids) for each in batch]
        return reply

    def _inputs(self, inputs: list[str | list[int]]) -> Iterator[Input]:
        for group in self._groups(inputs):
            texts = [each for _, each in group if isinstance(each, str)]
            # For one text, waking the tokenizer's threads takes longer than the work.
            many = len(texts) > 1
            encodings = iter(self._tokenizer.encode_batch_fast(texts) if many else map(self._tokenizer.encode, texts))
            for index, each in group:
                ids = next(encodings).ids if isinstance(each, str) else self._checked_ids(index, each)
                if len(ids) > self.context_window:
                    raise self._too_long(index, f"{len(ids):,} tokens")
                yield Input(ids)

    def _groups(self, inputs: list[str | list[int]]) -> Iterator[list[tuple[int, str | list[int]]]]:
        """Yields the numbered inputs in groups that are quick to tokenise."""
        group: list[tuple[int, str | list[int]]] = []
        characters = 0
        for index, each in enumerate(inputs):
            if isinstance(each, str) and len(each) > MAX_TOKEN_CHARACTERS * self.context_window:
                raise self._too_long(index, f"{len(each):,} characters")
            group.append((index, each))
            characters += len(each)
            if characters >= TOKENIZER_CHARACTERS:
                yield group
                group, characters = [], 0
        yield group

    def _checked_ids(self, index: int, ids: list[int]) -> list[int]:
        if not ids or min(ids) < 0 or max(ids) >= self.config.vocab:
            raise InvalidRequestError(f"input {index} needs token ids from 0 to {self.config.vocab - 1}.", "input")
        return ids

    def _too_long(self, index: int, size: str) -> RequestFailedError:
        message = f"input {index} has {size}, and the model takes at most {self.context_window} tokens. Split it."
        return RequestFailedError(ContextOverflowError.status, ContextOverflowError.code, message, "input")
