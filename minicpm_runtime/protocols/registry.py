"""The registry of protocols, by the name that the config's `format` gives them."""

from minicpm_runtime.protocols.chat import CHAT
from minicpm_runtime.protocols.messages import MESSAGES
from minicpm_runtime.protocols.responses import RESPONSES

CODECS = {codec.format: codec for codec in (CHAT, RESPONSES, MESSAGES)}
