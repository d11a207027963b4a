"""Reads the bytes that are about to leave, apart from the walk that masked the request."""

from collections.abc import Set

import msgspec

from minicpm_runtime.core.conversation import Reasoning, Request
from minicpm_runtime.gateway.redaction.protocol_words import NUMERIC_SETTINGS, PROTOCOL_WORDS
from minicpm_runtime.gateway.redaction.strings import EXACT_JSON, SHORTEST_SECRET_NUMBER, Field, edit_json, spelt_as


def unread_fields(body: bytes, read: Set[str]) -> set[Field]:
    fields: set[Field] = set()

    def note(name: str, text: str) -> str:
        if text not in read:
            fields.add((name, text))
        return text

    decoded = msgspec.json.decode(body, type=dict)
    decoded.pop("model", None)  # the operator's own name for the target
    decoded.pop("logit_bias", None)  # token ids
    _read_calls(decoded)
    # Finding each string's name takes several times as long as seeing that none needs one.
    edit_json({key: member for key, member in decoded.items() if _texts_in({key: member}) - read}, note)
    return fields


def seals_in(request: Request) -> set[str]:
    """Only the cloud that issued a seal can read it, and it must get it back as it was."""
    thoughts = [part for message in request.messages for part in message.parts if type(part) is Reasoning]
    sealed = [thought.signature.partition(":")[2] for thought in thoughts if thought.signature]
    return {*sealed, *(seal.partition(":")[2] for seal in sealed)}


def _texts_in(value: object) -> set[str]:
    """Every key, string and long number that is not the protocol's own."""
    texts, numbers, values = set[str](), set[int](), [value]
    for each in values:
        if type(each) is str:
            texts.add(each)
        elif type(each) is dict:
            texts.update(each)
            values += each.values()
        elif type(each) is list:
            values += each
        elif type(each) is int and abs(each) >= SHORTEST_SECRET_NUMBER:
            numbers.add(each)
    if numbers:
        settings = (each[key] for each in values if type(each) is dict for key in NUMERIC_SETTINGS.intersection(each))
        texts.update(map(str, numbers.difference(each for each in settings if type(each) is int)))
    return texts - PROTOCOL_WORDS


def _read_calls(body: dict[str, object]) -> None:
    """The OpenAI protocols hold a call's JSON in a string, whose values are judged behind their keys."""
    for turns in (body.get("messages"), body.get("input")):
        for turn in turns if isinstance(turns, list) else ():
            _read_arguments(turn)
            for call in turn.get("tool_calls") or ():
                _read_arguments(call["function"])


def _read_arguments(call: dict[str, object]) -> None:
    if isinstance(text := call.get("arguments"), str):
        try:
            value = EXACT_JSON.decode(text)
        except ValueError:
            return
        call["arguments"] = value if spelt_as(text, value) is text else [value, text]
