"""Redaction of single texts, and secrets that are made when the tests run."""

import random
import string

from minicpm_runtime.core.conversation import Message, Request, Text
from minicpm_runtime.gateway.redaction.memory import ValueMemory
from minicpm_runtime.gateway.redaction.placeholders import PLACEHOLDER
from minicpm_runtime.gateway.redaction.redactor import Redactor
from minicpm_runtime.gateway.redaction.settings import RedactionSettings

KIM = "kim@example.test"


def noise(length, alphabet=string.ascii_letters + string.digits, seed=0):
    return "".join(random.Random(seed).choices(alphabet, k=length))


def new_redactor(memory=None, key=b"a key for tests", known=(), **settings):
    return Redactor(RedactionSettings(**settings), memory or ValueMemory(), key, known)


def saying(*texts, **fields):
    return Request("model", [Message("user", [Text(text)]) for text in texts], **fields)


def texts_of(redacted):
    return [message.parts[0].text for message in redacted.request.messages]


def masked(text, redactor=None):
    """Each placeholder is shown as its label, once it is seen to restore."""
    redacted = (redactor or new_redactor()).redact(saying(text))
    assert redacted.restore_text(texts_of(redacted)[0]) == text
    return PLACEHOLDER.sub(lambda mask: f"<{mask[0][2:].partition('_')[0]}>", texts_of(redacted)[0])
