"""OpenAI's embeddings protocol: reads a request, writes a reply, and reads an upstream's usage."""

from base64 import b64encode
from typing import Literal, cast

import msgspec
from msgspec import Struct

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.encoding import Embeddings
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.core.events import Failed, Usage
from minicpm_runtime.protocols.parsing import Count, Positive, parse, without_none

PATH = "/v1/embeddings"
MAX_INPUTS = 2048  # OpenAI's own limit, which its clients batch for
FLOAT_BYTES = 4


class EmbeddingRequest(Struct, frozen=True):
    model: str
    input: str | list[str | Count | list[Count]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Positive | None = None

    def texts(self) -> list[str]:
        """Returns the inputs as text. Raises for token ids, which only the caller's own tokenizer can read."""
        inputs = [self.input] if isinstance(self.input, str) else self.input
        if not all(isinstance(each, str) for each in inputs):
            raise InvalidRequestError(
                "input: send text, since token ids do not say which tokenizer made them. "
                "In LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings",
                "input",
            )
        if not 0 < len(inputs) <= MAX_INPUTS:
            raise InvalidRequestError(f"input: send from 1 to {MAX_INPUTS:,} texts in a request", "input")
        if "" in inputs:
            raise InvalidRequestError(f"input[{inputs.index('')}]: is empty; leave it out", "input")
        return cast("list[str]", inputs)


class _Named(Struct):
    model: str = ""


class _Usage(Struct):
    prompt_tokens: Count = 0


class _Reply(Struct):
    data: list[msgspec.Raw]
    usage: _Usage | None = None


_REQUEST = msgspec.json.Decoder(EmbeddingRequest)


def model_in(body: bytes) -> str:
    """Returns a request's model, whatever its other fields hold, or "" if it names none."""
    return parse(msgspec.json.Decoder(_Named), body).model


def decode_request(body: bytes) -> EmbeddingRequest:
    return parse(_REQUEST, body)


def encode_request(request: EmbeddingRequest) -> JsonObject:
    return without_none(**msgspec.structs.asdict(request))


def encode_reply(request: EmbeddingRequest, model: str, embeddings: Embeddings) -> bytes:
    dimensions, tokens = len(embeddings.vectors[0]) // FLOAT_BYTES, sum(embeddings.tokens)
    if request.dimensions not in (None, dimensions):
        raise InvalidRequestError(f"dimensions: {model} gives {dimensions}, and no other number", "dimensions")
    is_base64 = request.encoding_format == "base64"
    vectors = [b64encode(vector).decode() for vector in embeddings.vectors] if is_base64 else embeddings.as_floats()
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return msgspec.json.encode({"object": "list", "data": data, "model": model, "usage": usage})


def read_usage(body: bytes) -> Usage:
    """Returns the usage in an upstream's reply. Raises if that is not a list of embeddings."""
    try:
        usage = msgspec.json.decode(body, type=_Reply).usage
    except (ValueError, RecursionError):
        raise Failed.of_upstream("The upstream's reply is not a list of embeddings").to_error() from None
    return Usage(prompt_tokens=usage.prompt_tokens if usage else 0)
