"""The OpenAI Chat Completions protocol."""

from minicpm_runtime.protocols.chat.decode import decode_request
from minicpm_runtime.protocols.chat.encode import can_replay, encode_request, replay_request, set_effort
from minicpm_runtime.protocols.chat.reader import ChatReader
from minicpm_runtime.protocols.chat.workarounds import WORKAROUNDS
from minicpm_runtime.protocols.chat.writer import ChatWriter
from minicpm_runtime.protocols.codec import Codec
from minicpm_runtime.protocols.openai_common import OPENAI, openai_error

CHAT = Codec(
    format="openai_chat",
    public_name="openai-chat-completions",
    family=OPENAI,
    path="/v1/chat/completions",
    decode_request=decode_request,
    encode_request=encode_request,
    replay_request=replay_request,
    can_replay=can_replay,
    workarounds=WORKAROUNDS,
    encode_error=openai_error,
    writer=ChatWriter,
    reader=ChatReader,
    set_effort=set_effort,
    legacy_names={"max_completion_tokens": "max_tokens"},
)
