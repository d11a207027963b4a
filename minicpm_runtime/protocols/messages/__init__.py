"""The Anthropic Messages protocol."""

import re

from minicpm_runtime.protocols.codec import Codec, TokenCounting
from minicpm_runtime.protocols.family import ApiFamily
from minicpm_runtime.protocols.messages.decode import decode_request
from minicpm_runtime.protocols.messages.encode import DEFAULT_MAX_TOKENS, encode_request, replay_request
from minicpm_runtime.protocols.messages.reader import MessagesReader
from minicpm_runtime.protocols.messages.workarounds import WORKAROUNDS
from minicpm_runtime.protocols.messages.writer import MessagesWriter, anthropic_error

DATED = re.compile(r"20\d\d-?\d\d-?\d\d")


def _keep_oauth_betas(headers: dict[str, str]) -> dict[str, str]:
    """Reduces `anthropic-beta` to the values that a subscription's token needs."""
    betas = [beta.strip() for beta in headers.get("anthropic-beta", "").split(",")]
    oauth = ",".join(beta for beta in betas if beta.startswith("oauth-"))
    return {name: value for name, value in (headers | {"anthropic-beta": oauth}).items() if value}


ANTHROPIC = ApiFamily(
    base_prefix="",
    base_suffix=re.compile(r"(/v1(/messages)?)?/*$"),
    key_header="x-api-key",
    fixed_headers={"anthropic-version": "2023-06-01"},
    returned_header_prefix="anthropic-ratelimit-",
    credential_headers=("authorization", "x-api-key", "anthropic-beta"),
    client_headers=("x-app", "user-agent"),
    feature_headers={
        "anthropic-version": DATED,
        "anthropic-beta": re.compile(rf"(?!oauth-)[a-z0-9-]{{1,48}}-{DATED.pattern}"),
    },
    reserved_headers=("authorization", "anthropic-beta"),
    filter_forwarded=_keep_oauth_betas,
)

COUNT_TOKENS = TokenCounting(
    path="/v1/messages/count_tokens",
    request_fields=("model", "messages", "system", "tools", "tool_choice", "thinking", "output_config"),
)

MESSAGES = Codec(
    format="anthropic_messages",
    public_name="anthropic-messages",
    family=ANTHROPIC,
    path="/v1/messages",
    counting=COUNT_TOKENS,
    decode_request=decode_request,
    encode_request=encode_request,
    replay_request=replay_request,
    workarounds=WORKAROUNDS,
    encode_error=anthropic_error,
    writer=MessagesWriter,
    reader=MessagesReader,
    required_fields={"max_tokens": DEFAULT_MAX_TOKENS},
)
