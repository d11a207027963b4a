"""Incremental validation of the keywords that llguidance's grammars leave out, against a model that breaks them."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minicpm_runtime.core.conversation import OutputFormat
from minicpm_runtime.core.validation import violation
from minicpm_runtime.worker.chat.partial_json import prefix_violation
from support.replies import PLAIN_TEMPLATE, ask, tool
from support.scripted_engine import scripted_model

UNIQUE = {"type": "array", "uniqueItems": True}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
LONG = " ".join(map(str, range(200)))
# A schema, a value that fits, and one that does not.
CASES = {
    "unique choices": (UNIQUE | {"items": {"enum": ["red", "green"]}}, ["red", "green"], ["red", "red"]),
    "unique digits": (UNIQUE | {"items": DIGIT, "maxItems": 3}, [1, 2], [1, 1, 2]),
    "Zod's optional": ({"anyOf": [{"not": {}}, {"type": "boolean"}]}, True, "yes"),
    "draft 4": ({"type": "integer", "minimum": 0, "maximum": 5, "exclusiveMaximum": True}, 4, 5),
    "optional unique": ({"anyOf": [UNIQUE, {"type": "null"}]}, ["a", "ab"], ["a", "a", "b"]),
    "not": ({"type": "string", "not": {"const": "rm"}}, "rmdir", "rm"),
    "not a number": ({"type": "integer", "not": {"const": 1}}, 12, 1),
    "look-ahead": ({"type": "string", "pattern": r"^(?!\p{Lu}+$)"}, "ABc", "AB"),
    "long maximum": ({"type": "string", "pattern": ".", "maxLength": 200}, LONG[:200], LONG),
    "long minimum": ({"type": "string", "minLength": 140}, LONG[:140], LONG[:135]),
}
FORMATS = {
    "date": ("2024-02-29", "2023-02-29"),
    "time": ("23:59:01.5+02:00", "noon"),
    "date-time": ("2026-01-31T08:00:00Z", "2026-01-31 8am"),
    "duration": ("P1DT12H", "1 day"),
    "hostname": ("a-b.example.test", "-a"),
    "email": ("kim+x@example.test", "kim"),
    "ipv4": ("192.0.2.255", "192.0.2.256"),
    "ipv6": ("2001:db8::1", "2001:db8::1::2"),
    "uri": ("https://example.test/a%20b?c=d&e#f", "example.test/a b"),
    "uuid": ("123e4567-e89b-12d3-a456-426614174000", "123"),
}


def attempt(kind, schema, value, **fields):
    """What comes of a model that wants to write this value, or None if it does not finish."""
    called = tool("f", v=schema)
    if kind == "output":
        answer = ask(
            scripted_model([json.dumps({"v": value})]), output_format=OutputFormat(called.parameters), **fields
        )
        return json.loads(answer.text)["v"] if answer.end.reason == "stop" else None
    if kind == "markup":
        text = value if isinstance(value, str) else json.dumps(value)
        model = scripted_model([f'<function name="f"><param name="v">{text}</param></function>'])
    else:
        call = json.dumps({"name": "f", "arguments": {"v": value}})
        model = scripted_model([f"<tool_call>[{call}]</tool_call>"], template=PLAIN_TEMPLATE)
    answer = ask(model, tools=[called], **fields)
    assert answer.end.reason in ("tool_calls", "max_tokens")
    return answer.calls[0][1]["v"] if answer.calls else None


@pytest.mark.parametrize("kind", ["markup", "json", "output"])
@pytest.mark.parametrize("case", CASES)
def test_a_good_value_passes_and_a_bad_one_cannot_be_written(kind, case):
    schema, good, bad = CASES[case]
    assert attempt(kind, schema, good) == good
    written = attempt(kind, schema, bad, max_tokens=400)
    assert written is None or not violation(schema, written)
    if (case, kind) == ("long maximum", "markup"):  # the string is closed for the model, at the limit
        assert LONG.startswith(written[:190])


@pytest.mark.parametrize(
    "limits",
    [
        {"maxLength": 256},
        {"maxLength": 4096},
        {"maxLength": 128, "pattern": r"\S"},
        {"pattern": r"^[\s\S]{0,300}$"},
        {"pattern": "^.{1,5000}$"},
        {"pattern": r"^(\S+ ?){1,50}$"},
    ],
    ids=str,
)
def test_a_counted_string_does_not_exhaust_the_lexer(limits):
    model = scripted_model(['<function name="f"><param name="v"><![CDATA[a < b]]></param></function>'])
    assert ask(model, tools=[tool("f", v={"type": "string", **limits})]).calls == [("f", {"v": "a < b"})]


@pytest.mark.parametrize("name", FORMATS)
def test_formats_hold_in_markup(name):
    schema, (good, bad) = {"type": "string", "format": name}, FORMATS[name]
    assert attempt("markup", schema, good) == good
    written = attempt("markup", schema, bad, max_tokens=80)
    assert written != bad
    assert written is None or jsonschema.Draft202012Validator.FORMAT_CHECKER.conforms(written, name)


def test_a_rule_that_nothing_can_meet_fails_clearly():
    never = tool("f", v={"enum": [1], "not": {"const": 1}})
    call = '<function name="f"><param name="v">1</param></function>'
    model = scripted_model(['{"v": 1}', call, call])
    for fields in ({"output_format": OutputFormat(never.parameters)}, {"tools": [never], "tool_choice": "required"}):
        answer = ask(model, **fields)
        assert (answer.calls, answer.end.code) == ([], "invalid_output")
        assert "'not' at #/properties/v" in answer.end.message
    model.deliver_invalid_calls = True
    assert ask(model, **fields).calls == [("f", {"v": 1})]


def test_a_pattern_that_backtracks_without_end_is_a_violation():
    assert violation({"pattern": "^(?=a)(a|aa)+$"}, "a" * 200 + "b") == "'pattern' at #"


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.floats(0, 1) | st.text('a"\\,]}\x01é', max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=3),
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(VALUES)
def test_no_prefix_of_a_valid_value_is_a_violation(value):
    def exactly(part):
        if isinstance(part, dict):
            return {"properties": {key: exactly(each) for key, each in part.items()}, "required": list(part)}
        if isinstance(part, list):
            return {"prefixItems": list(map(exactly, part)), "minItems": len(part)} if part else {}
        return {"anyOf": [{"const": part, "maxLength": len(str(part))}, False]}

    text = json.dumps([value])
    assert not any(prefix_violation(exactly([value]), text[:end]) for end in range(len(text) + 1))
    assert prefix_violation({"items": {"not": exactly(value)}}, text[:-1] + ",")
