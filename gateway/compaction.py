"""Builds our reply to /v1/responses/compact, and reads its summary item when the caller sends that back."""

import base64
import time
from typing import Literal

import msgspec
from msgspec import Struct

from minicpm_runtime.core.conversation import JsonObject, Message, Text
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.core.events import Usage
from minicpm_runtime.gateway.policy.verdict import Policy
from minicpm_runtime.gateway.strategies.history import with_messages
from minicpm_runtime.gateway.strategies.local_first.compression import Compressed
from minicpm_runtime.gateway.strategies.local_first.prompts import SUMMARY_HEADING
from minicpm_runtime.protocols.codec import DecodedRequest
from minicpm_runtime.protocols.ids import random_id
from minicpm_runtime.protocols.parsing import NULL
from minicpm_runtime.protocols.providers import HOSTED
from minicpm_runtime.protocols.responses import RESPONSES
from minicpm_runtime.protocols.responses.items import OUR_ID_MARK
from minicpm_runtime.protocols.responses.writer import wire_usage

SUMMARY_PREFIX = b"minicpm-summary:"
ID_PREFIXES = {"message": "msg", "reasoning": "rs"}


class Summary(Struct):
    """The content of a compaction item, with the policy that it was made under. Clients save it to disk."""

    version: Literal[1]
    policy: Policy
    text: str


def response(decoded: DecodedRequest, compressed: Compressed | None, policy: Policy) -> JsonObject:
    """Returns the instructions, the summary and the recent messages as items; or all, if nothing was compressed."""
    request = decoded.request
    messages = compressed.instructions if compressed else request.messages
    if decoded.fields.get("instructions", NULL) not in (NULL, msgspec.Raw(b'""')) and messages[0].role == "system":
        messages = [Message("system", messages[0].parts[1:]), *messages[1:]]  # the caller sends those on every turn

    def items(messages: list[Message]) -> list[JsonObject]:
        no_instructions = Message("system", [Text("")])
        kept = with_messages(request, [no_instructions, *(message for message in messages if message.parts)])
        return [_as_output(item) for item in RESPONSES.encode_request(kept, HOSTED, [])["input"]]

    output = items(messages)
    if compressed:
        content = SUMMARY_PREFIX + base64.b64encode(msgspec.json.encode(Summary(1, policy, compressed.summary)))
        output.append({"type": "compaction", "id": f"cmp_{random_id()}", "encrypted_content": content.decode()})
        output += items(compressed.recent)
    usage = wire_usage((compressed and compressed.usage) or Usage())
    head = {"id": f"resp_{random_id()}", "object": "response.compaction", "created_at": int(time.time())}
    return head | {"output": output, "usage": usage}


def expand(item: bytes) -> tuple[bytes, Policy] | None:
    """Returns one of our compaction items as a user message, with its policy. Returns None for an upstream's."""
    content = str(msgspec.json.decode(item).get("encrypted_content")).encode()
    if not content.startswith(SUMMARY_PREFIX):
        return None
    try:
        summary = msgspec.json.decode(base64.b64decode(content.removeprefix(SUMMARY_PREFIX)), type=Summary)
    except ValueError:
        raise InvalidRequestError("input: a compaction item is damaged, or from a later release", "input") from None
    return msgspec.json.encode({"role": "user", "content": SUMMARY_HEADING + summary.text}), summary.policy


def _as_output(item: JsonObject) -> JsonObject:
    """Adds the fields that an output item must have, and an input item need not."""
    kind = item.get("type", "message")
    item_id = f"{ID_PREFIXES.get(kind, 'fc')}{OUR_ID_MARK}{random_id()}"
    item = {"type": kind, "id": item_id, "status": "completed"} | item
    if isinstance(item.get("content"), str):
        return item | {"content": [{"type": "output_text", "text": item["content"], "annotations": []}]}
    return item
