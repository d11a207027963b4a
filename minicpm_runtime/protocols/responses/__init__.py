"""OpenAI Responses."""

from minicpm_runtime.protocols.codec import Codec
from minicpm_runtime.protocols.openai_common import openai_error
from minicpm_runtime.protocols.responses.decode import decode_request
from minicpm_runtime.protocols.responses.encode import encode_request, replay_request
from minicpm_runtime.protocols.responses.reader import ResponsesReader
from minicpm_runtime.protocols.responses.writer import ResponsesWriter

RESPONSES = Codec(
    "openai_responses",
    decode_request,
    encode_request,
    replay_request,
    openai_error,
    ResponsesWriter,
    ResponsesReader,
    {},
)
