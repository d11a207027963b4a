"""Anthropic Messages."""

from minicpm_runtime.protocols.codec import Codec

from minicpm_runtime.protocols.messages.decode import decode_request
from minicpm_runtime.protocols.messages.encode import DEFAULT_MAX_TOKENS, encode_request, replay_request
from minicpm_runtime.protocols.messages.reader import MessagesReader
from minicpm_runtime.protocols.messages.writer import MessagesWriter, anthropic_error

MESSAGES = Codec(
    "anthropic_messages",
    decode_request,
    encode_request,
    replay_request,
    anthropic_error,
    MessagesWriter,
    MessagesReader,
    {"max_tokens": DEFAULT_MAX_TOKENS},
)
