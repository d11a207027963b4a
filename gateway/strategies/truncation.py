"""Leaves out a conversation's oldest turns, for Responses' `truncation: "auto"`."""

import re

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.errors import ContextOverflowError
from minicpm_runtime.core.events import Failed
from minicpm_runtime.gateway.strategies.history import cut_points, with_messages
from minicpm_runtime.gateway.strategies.token_estimate import estimate_parts, estimate_tokens

SIZES = re.compile(r"([1-9]\d{0,11}) tokens > (\d{1,12}) maximum")
SHARE_OF_WINDOW = 3 / 4  # to fill, which leaves room for the reply


def truncated(request: Request, failure: Failed) -> Request | None:
    """Returns a shorter request after an overflow, or None. It keeps the instructions and the user's last message."""
    messages, cuts = request.messages, cut_points(request.messages)
    if failure.code != ContextOverflowError.code or not cuts:
        return None
    sizes = SIZES.search(failure.message)
    share = SHARE_OF_WINDOW * (min(int(sizes[2]) / int(sizes[1]), 1) if sizes else 1)
    excess = estimate_tokens(request) * (1 - share)
    task = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    # A conversation begins with a user's turn, so a cut before the last one must be at such a turn.
    allowed = {cut for cut in cuts if cut > task or messages[cut].role == "user"}
    kept = []
    for index, message in enumerate(messages):
        if index in allowed and (excess <= 0 or index == cuts[-1]):
            kept += messages[index:]
            break
        if message.role == "system" or index == task:
            kept.append(message)
        else:
            excess -= estimate_parts(message.parts)
    return with_messages(request, kept) if len(kept) < len(messages) else None
