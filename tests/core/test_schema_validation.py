import jsonschema
import pytest

from minicpm_runtime.core.validation import violation

NESTED = r"^(\w+\s?)+$"  # a backtracking engine never finishes this on a long word that ends wrongly
LONG = "a" * 100_000 + "!"
NAMED = {"properties": {"id": {}}, "patternProperties": {"^x-": {"type": "integer"}}, "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (NAMED, [{"id": "a", "x-a": 1}, {"x-a": "one"}, {"y": 1}, [1]]),
        (
            {"uniqueItems": True},
            [[1, 1.0], [1, True], [[0], [False]], [{"a": 1, "b": []}, {"b": [], "a": 1}], [[], {}]],
        ),
        ({"pattern": r"^(?!\.)[\u0041-\u005a.]+$"}, ["A.B", ".A", "a"]),
    ],
)
def test_our_keywords_agree_with_jsonschema(schema, values):
    for value in values:
        assert (violation(schema, value) is None) == jsonschema.Draft202012Validator(schema).is_valid(value)


def test_no_pattern_backtracks_on_a_value_or_a_name():
    assert violation({"pattern": f"{NESTED}|!$"}, LONG) is None
    assert violation({"patternProperties": {NESTED: {}}, "additionalProperties": False}, {LONG: 1})
    recursive = {"$schema": "http://json-schema.org/draft-07/schema#", "items": {"$ref": "#"}, "pattern": NESTED}
    assert violation(recursive, [LONG])


def test_many_objects_are_checked_for_repeats_without_comparing_every_pair():
    objects = [{"id": number} for number in range(100_000)]
    assert violation({"uniqueItems": True}, objects) is None
