"""The registry of protocols, by the name that the config's `format` gives them."""

from collections.abc import Container
from itertools import chain
from typing import TYPE_CHECKING, Literal

from minicpm_runtime.protocols.chat import CHAT
from minicpm_runtime.protocols.codec import Codec
from minicpm_runtime.protocols.messages import MESSAGES
from minicpm_runtime.protocols.responses import RESPONSES

CODECS = {codec.format: codec for codec in (CHAT, RESPONSES, MESSAGES)}

if TYPE_CHECKING:
    Format = str
else:
    Format = Literal[*CODECS]  # so that decoding a config or a body checks the name


def guess_codec(path: str, headers: Container[str]) -> Codec:
    """Returns the protocol that a caller seems to speak, so that any error can be written in its shape."""
    by_headers = (codec for codec in CODECS.values() if any(name in headers for name in codec.family.fixed_headers))
    by_path = (codec for codec in CODECS.values() if path.startswith(codec.path))
    return next(chain(by_headers, by_path), CHAT)
