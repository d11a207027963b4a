"""Redaction of single texts, and secrets that are made when the tests run."""

import random
import string

from minicpm_runtime.core.conversation import Message, Request, Text, ToolCall
from minicpm_runtime.core.events import Finished, TextDelta, ToolCallDelta, ToolCallStart, Usage
from minicpm_runtime.gateway.redaction.memory import ValueMemory
from minicpm_runtime.gateway.redaction.placeholders import PLACEHOLDER
from minicpm_runtime.gateway.redaction.redactor import Redactor
from minicpm_runtime.gateway.redaction.settings import RedactionSettings
from minicpm_runtime.protocols.reply import collect

KIM = "kim@example.test"


def noise(length, alphabet=string.ascii_letters + string.digits, seed=0):
    return "".join(random.Random(seed).choices(alphabet, k=length))


def new_redactor(memory=None, key=b"a key for tests", own_keys=(), **settings):
    return Redactor(RedactionSettings(**settings), memory or ValueMemory(), key, own_keys)


def saying(*texts, **fields):
    return Request("model", [Message("user", [Text(text)]) for text in texts], **fields)


def texts_of(redacted):
    return [message.parts[0].text for message in redacted.request.messages]


def masked(text, redactor=None):
    """Each placeholder is shown as its label, once it is seen to restore."""
    redacted = (redactor or new_redactor()).redact(saying(text))
    assert redacted.restore_text(texts_of(redacted)[0]) == text
    return PLACEHOLDER.sub(lambda mask: f"<{mask[0][2:].partition('_')[0]}>", texts_of(redacted)[0])


async def delivered(redacted, *parts):
    """What the caller gets when the cloud replies with these texts and calls, a few characters at a time."""

    async def upstream():
        for part in parts:
            if isinstance(part, ToolCall):
                yield [ToolCallStart(part.id, part.name, freeform=part.freeform), ToolCallDelta(part.arguments)]
            else:
                for start in range(0, len(part), 7):
                    yield [TextDelta(part[start : start + 7])]
        yield [Finished("stop", Usage())]

    return collect([event async for batch in redacted.restore(upstream()) for event in batch])


def placeholders_in(redacted):
    return list(dict.fromkeys(PLACEHOLDER.findall(repr(redacted.request))))
