"""The OpenAI Responses protocol."""

from minicpm_runtime.protocols.codec import Codec, TokenCounting
from minicpm_runtime.protocols.openai_common import OPENAI, openai_error
from minicpm_runtime.protocols.responses.decode import decode_request
from minicpm_runtime.protocols.responses.encode import encode_request, replay_request, set_effort
from minicpm_runtime.protocols.responses.reader import ResponsesReader
from minicpm_runtime.protocols.responses.writer import ResponsesWriter
from minicpm_runtime.protocols.tools import has_legal_names
from minicpm_runtime.protocols.workarounds import WORKAROUNDS

RESPONSES = Codec(
    format="openai_responses",
    public_name="openai-responses",
    family=OPENAI,
    path="/v1/responses",
    compact_path="/v1/responses/compact",
    counting=TokenCounting(
        path="/v1/responses/input_tokens",
        request_fields=("model", "input", "instructions", "conversation", "tools", "tool_choice", "text", "reasoning"),
        reply_fields={"object": "response.input_tokens"},
    ),
    decode_request=decode_request,
    encode_request=encode_request,
    replay_request=replay_request,
    can_replay=has_legal_names,
    workarounds=WORKAROUNDS,
    encode_error=openai_error,
    writer=ResponsesWriter,
    reader=ResponsesReader,
    set_effort=set_effort,
)
