import pytest

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from support.replies import PLAIN_TEMPLATE, ask
from support.scripted_engine import scripted_model, standin_metadata

DOUBLE = "{{% set ns = namespace(a={}) %}}{{% for _ in range(80) %}}{}{{% endfor %}}{{{{ ns.a }}}}"
HOSTILE = {
    "class": ("{{ messages.__class__ }}", "__class__"),
    "class in a branch not taken": ("{% if false %}{{ messages.__class__ }}{% endif %}", "__class__"),
    "class by item": ("{{ messages['__cla' + 'ss__'] }}", "__class__"),
    "attr filter": ("{{ messages | attr('pop') }}", "attr"),
    "mutation": ("{{ messages.pop() }}", "pop"),
    "format": ("{{ '{0:>9999999999}'.format(1) }}", "format"),
    "percent": ("{{ '%9999999999d' % 1 }}", "formats"),
    "padding": ("{{ 'a'.ljust(9999999999) }}", "ljust"),
    "center": ("{{ 'a' | center(9999999999) }}", "center"),
    "indent": ("{{ 'a\nb' | indent(9999999999) }}", "too much"),
    "json indent": ("{{ [1] | tojson(indent=9999999999) }}", "too much"),
    "json indent as text": ("{{ [1] | tojson(indent='a' * 99999) }}", "refused"),
    "include": ("{% include 'other' %}", "other templates"),
    "long range": ("{% for _ in range(9999999999) %}{% endfor %}", "too big"),
    "nested loops": ("{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}", "too long"),
    "repeat": ("{{ 'a' * 9999999999 }}", "too much"),
    "repeated list": ("{{ ['a' * 99999] * 99999 }}", "too much"),
    "repeated view": ("{{ [{1: 'a' * 99999}.values()] * 9999 }}", "too much"),
    "slow strip": ("{{ ('a' * 200000).strip('b' * 200000 + 'a') }}", "too much"),
    "power": ("{{ 9 ** 99999999 }}", "powers"),
    "squaring": (DOUBLE.format(9, "{% set ns.a = ns.a * ns.a %}"), "huge numbers"),
    "adding": (DOUBLE.format("'a'", "{% set ns.a = ns.a + ns.a %}"), "too much"),
    "joining": (DOUBLE.format("'a'", "{% set ns.a = ns.a ~ ns.a %}"), "too much"),
    "nesting": (DOUBLE.format("'a'", "{% set ns.a = [ns.a, ns.a] %}"), "too much"),
    "capturing": (DOUBLE.format("'a'", "{% set b %}{{ ns.a }}{{ ns.a }}{% endset %}{% set ns.a = b %}"), "too much"),
    "replace method": ("{% set a = 'a' * 500000 %}{{ a.replace('a', a) }}", "too much"),
    "replace filter": ("{% set a = 'a' * 500000 %}{{ a | replace('', a) }}", "too much"),
    "join method": ("{% set a = 'a' * 99999 %}{{ a.join(a) }}", "too much"),
    "join filter": ("{{ range(99999) | join('a' * 99999) }}", "too much"),
    "defaults": ("{{ range(9999) | map(attribute='b', default='a' * 999999) | list }}", "too much"),
    "recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    "syntax": ("{% endfor %}", "endfor"),
    "assembled control token": ("{{ '<|im_' + 'sep|>' }}", "from parts"),
}


@pytest.mark.parametrize(("source", "reason"), HOSTILE.values(), ids=HOSTILE)
def test_hostile_templates_are_refused_with_a_reason(source, reason):
    with pytest.raises(ModelFileError, match=reason):
        ChatFormat(standin_metadata(source + PLAIN_TEMPLATE))


@pytest.mark.parametrize(("source", "reason"), [(" ", "no chat template"), ("Hello", "does not show")])
def test_useless_templates_are_refused(source, reason):
    with pytest.raises(ModelFileError, match=reason):
        ChatFormat(standin_metadata(source))


def test_a_template_that_turns_hostile_later_fails_that_request_alone():
    trap = "{% if messages[0].content == 'now' %}{{ 'a' * 9999999999 }}{% endif %}"
    model = scripted_model(["fine"], template=trap + PLAIN_TEMPLATE)
    assert "too much text" in ask(model, "now").end.message
    assert ask(model, "later").text == "fine"


def test_a_template_may_decline_a_conversation():
    picky = "{% if messages[0].content == 'no' %}{{ raise_exception('Not after <|im_end|>') }}{% endif %}"
    end = ask(scripted_model([], template=picky + PLAIN_TEMPLATE), "no").end
    assert (end.status, end.message) == (400, "The model's chat template says: Not after <|im_end|>")
