"""OpenAI Chat Completions."""

from minicpm_runtime.protocols.chat.decode import decode_request
from minicpm_runtime.protocols.chat.encode import encode_request, replay_request
from minicpm_runtime.protocols.chat.reader import ChatReader
from minicpm_runtime.protocols.chat.writer import ChatWriter
from minicpm_runtime.protocols.codec import Codec
from minicpm_runtime.protocols.openai_common import openai_error

CHAT = Codec("openai_chat", decode_request, encode_request, replay_request, openai_error, ChatWriter, ChatReader, {})
