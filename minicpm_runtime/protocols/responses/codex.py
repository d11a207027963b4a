"""Makes Codex compact after an overflow.

Codex ends its turn when a prompt is refused. It compacts and goes on only after a reply that reports a full window.
"""

import re
from collections.abc import Mapping
from contextlib import aclosing

from minicpm_runtime.core.conversation import Request, Text
from minicpm_runtime.core.events import Batches, Failed, Finished, TextDelta, Usage
from minicpm_runtime.protocols.failures import OVERFLOW
from minicpm_runtime.protocols.responses.writer import ResponsesWriter

ORDINARY_TURN = re.compile(r'"request_kind": ?"turn"')
OVERFLOW_NOTICE = "The conversation has outgrown the model's window, and must be compacted."
OVERFLOWING_TOKENS = 100_000_000  # reported as cached, which keeps it out of Codex's count of tokens used


def can_compact(request: Request, headers: Mapping[str, str]) -> bool:
    """Says whether this is a Codex turn that compaction could rescue.

    Three requests need the real refusal instead: the compaction itself, which shortens its input when refused, a turn
    with no reply to summarise, and a retry after the notice.
    """
    if not (request.stream and ORDINARY_TURN.search(headers.get("x-codex-turn-metadata", ""))):
        return False
    replies = [message for message in request.messages if message.role == "assistant"]
    return bool(replies) and Text(OVERFLOW_NOTICE) not in replies[-1].parts


async def overflow_as_full_window(batches: Batches, writer: ResponsesWriter) -> Batches:
    """Replaces an overflow error by a short reply whose usage exceeds any window."""
    async with aclosing(batches):
        first = await anext(batches)
        if isinstance(first[0], Failed) and first[0].code == OVERFLOW:
            writer.extra_fields["end_turn"] = False
            first = [TextDelta(OVERFLOW_NOTICE), Finished("stop", Usage(OVERFLOWING_TOKENS, OVERFLOWING_TOKENS))]
        yield first
        async for batch in batches:
            yield batch
