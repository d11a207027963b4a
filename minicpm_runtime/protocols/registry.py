"""The codecs, by their name in the config."""

from minicpm_runtime.protocols.chat import CHAT
from minicpm_runtime.protocols.messages import MESSAGES
from minicpm_runtime.protocols.responses import RESPONSES

CODECS = {codec.format: codec for codec in (CHAT, RESPONSES, MESSAGES)}
