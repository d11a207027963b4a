import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from minicpm_runtime.core.conversation import NamedTool, OutputFormat, Tool
from minicpm_runtime.core.events import ToolCallDelta
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from minicpm_runtime.worker.model import LocalModel
from support.replies import PLAIN_TEMPLATE, ask, result, say, shared_text, tool
from support.scripted_engine import ScriptedEngine, standin_metadata

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
READ, CLOCK = tool("read", path=STRING), tool("clock")
EDIT = tool("edit", old=STRING, new=STRING, tag=STRING, count=INTEGER)
NUMBER_SCHEMA = {"type": "object", "properties": {"n": INTEGER}, "required": ["n"]}
MARKUP_CHAT = ChatFormat(standin_metadata())
# With no token for its tags, as in SmolLM2.
TEXT_METADATA = standin_metadata(PLAIN_TEMPLATE)
TEXT_METADATA["tokenizer.ggml.tokens"] = [
    t.replace("tool_call>", "spare>") for t in TEXT_METADATA["tokenizer.ggml.tokens"]
]
JSON_CHATS = {"text tags": ChatFormat(TEXT_METADATA), "token tags": ChatFormat(standin_metadata(PLAIN_TEMPLATE))}


def markup(name, /, **values):
    params = "".join(f'<param name="{key}">{value}</param>' for key, value in values.items())
    return f'<function name="{name}">{params}</function>'


def tagged(name, /, **arguments):
    return f"<tool_call>[{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}]</tool_call>"


def playing(*replies, chat=MARKUP_CHAT):
    return LocalModel(chat, ScriptedEngine(chat, replies, 100_000))


def test_a_call_leaves_no_markup_in_the_text_and_renders_again():
    model = playing("Let me look.\n" + markup("read", path="a.txt"), "Done")
    answer = ask(model, tools=[READ])
    assert (answer.text, answer.calls, answer.end.reason) == (
        "Let me look.",
        [("read", {"path": "a.txt"})],
        "tool_calls",
    )
    ask(model, [say("user", "Other"), answer.message, result(answer.tool_calls[0].id, "ok")], tools=[READ])
    assert "Let me look.\n" + markup("read", path="a.txt") in model.chat.tokenizer.decode(model.engine.jobs[1].prompt)


def test_arguments_are_exact_and_typed_by_the_schema():
    script = markup("edit", count=3, old="<![CDATA[\tif a < b:\n]]>", new="<![CDATA[</param> & co]]>", tag="007")
    expected = {"old": "\tif a < b:\n", "new": "</param> & co", "tag": "007", "count": 3}
    assert ask(playing(script), tools=[EDIT]).calls == [("edit", expected)]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (STRING, "  a < b  ", "  a < b  "),
        (STRING, "", ""),
        (STRING, "true", "true"),
        (STRING, "<![CDATA[a]]>b</function>]]]>", "a]]>b</function>]"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": "number", "multipleOf": 0.01}, "19.99", 19.99),
        (INTEGER, "<![CDATA[-4]]>", -4),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [STRING, INTEGER]}, "12", 12),
        ({"anyOf": [STRING, INTEGER]}, "012", "012"),
        ({"anyOf": [STRING, {"type": "array"}]}, "['a', True]", ["a", True]),
        ({"type": "array"}, '["</param></function>", {"k": 1}]', ["</param></function>", {"k": 1}]),
        ({"enum": ["1", 2, None]}, "1", "1"),
        ({"enum": ["1", 2, None]}, "2", 2),
        ({"enum": ["a<param", "b"]}, "<![CDATA[a<param]]>", "a<param"),
        ({"$ref": "#/$defs/point"}, '{"x": 1}', {"x": 1}),
        ({"type": "string", "pattern": r"^\d+$|^none/\w$", "maxLength": 6}, "none/a", "none/a"),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({}, "NaN", "NaN"),
        ({}, r"['\ud800']", r"['\ud800']"),
    ],
)
def test_values(schema, written, value):
    parameters = {"properties": {"v": schema}, "$defs": {"point": {"type": "object", "properties": {"x": INTEGER}}}}
    [(_, arguments)] = ask(playing(markup("f", v=written)), tools=[Tool("f", "", parameters)]).calls
    assert json.dumps(arguments) == json.dumps({"v": value})


def test_published_calls_parse():
    weather = Tool("get_weather", "", {"properties": {"city": STRING, "location": STRING}})
    texts = [each["text"] for each in json.loads(shared_text("vectors.json"))["raw_tool_calls"][:3]]
    found = [ask(playing(text), tools=[weather]).calls[0][1] for text in texts]
    assert found == [{"city": "Dalian"}, {"location": "Rome"}, {"city": "Warsaw"}]


def test_markup_inside_a_wrapper_is_a_call():
    answer = ask(playing(f"<tool_call>{markup('clock')}</tool_call>"), tools=[CLOCK])
    assert (answer.text, answer.calls) == ("", [("clock", {})])


def test_markup_in_reasoning_or_spelled_as_text_is_no_call():
    quoted = MARKUP_CHAT.template.mark(f"{markup('clock')}</think>") + markup("clock")
    answer = ask(playing(MARKUP_CHAT.template.encode(quoted)), tools=[CLOCK], thinking=True)
    assert (answer.reasoning, answer.text, answer.calls) == (markup("clock"), markup("clock"), [])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.data(), st.sampled_from(["markup", *JSON_CHATS]))
def test_one_result_however_the_stream_is_split(data, kind):
    fragments = [
        "a",
        " the",
        "\n",
        "\t",
        "<",
        "&",
        "]]>",
        "]",
        '"',
        "\\",
        "é🙂",
        "</param>",
        "</function>",
        "</tool_call>",
    ]
    texts = st.lists(st.sampled_from(fragments), max_size=6).map("".join).filter(lambda t: "]]></param>" not in t)
    paths = data.draw(st.lists(texts, min_size=1, max_size=3))
    chat = JSON_CHATS.get(kind, MARKUP_CHAT)
    calls = [markup("read", path=f"<![CDATA[{p}]]>") if kind == "markup" else tagged("read", path=p) for p in paths]
    tokens = chat.template.encode(chat.template.mark("<think>\nWhy é\n</think>\n\nA <tool é\n" + "\n".join(calls)))

    single_bytes = {chat.tokenizer.piece(token): token for token in range(22, 278)}
    fixed = {chat.think.open, chat.think.close, *chat.opener_ids}
    split = []
    for token in tokens:
        spelled = [single_bytes[bytes([byte])] for byte in chat.tokenizer.piece(token)]
        split += spelled if token not in fixed and data.draw(st.booleans()) else [token]
    answer = ask(playing(split, chat=chat), tools=[READ])
    assert (answer.reasoning, answer.text) == ("Why é", "A <tool é")
    assert answer.calls == [("read", {"path": path}) for path in paths]
    assert len({call.id for call in answer.tool_calls}) == len(paths)


@pytest.mark.parametrize("kind", ["markup", "text tags"])
def test_a_call_cut_short_at_any_token_is_never_delivered(kind):
    chat = JSON_CHATS.get(kind, MARKUP_CHAT)
    script = (markup if kind == "markup" else tagged)("read", path="a.txt")
    fields = {"tools": [READ], "tool_choice": NamedTool("read"), "thinking": False}
    whole = ask(playing(script, chat=chat), **fields)
    assert whole.calls == [("read", {"path": "a.txt"})]
    for limit in range(1, whole.end.usage.completion_tokens):
        cut = ask(playing(script, chat=chat), max_tokens=limit, **fields)
        assert (cut.end.reason, cut.end.usage.completion_tokens, cut.calls, cut.text) == ("max_tokens", limit, [], "")


@pytest.mark.parametrize("chat", [MARKUP_CHAT, *JSON_CHATS.values()], ids=["markup", *JSON_CHATS])
def test_tool_choice_is_enforced(chat):
    write = markup if chat is MARKUP_CHAT else tagged
    both = write("clock") + "\n" + write("read", path="a")

    def names(script, **fields):
        return [name for name, _ in ask(playing(script, chat=chat), tools=[READ, CLOCK], **fields).calls]

    assert names(both) == ["clock", "read"]
    assert names(both, parallel_tool_calls=False) == ["clock"]
    assert names(both, tool_choice="none") == []
    assert names("Hello") == []
    assert names("Hello", tool_choice=NamedTool("clock")) == ["clock"]
    assert names("<think>\nHm\n</think>\n\n" + both, tool_choice="required") == ["clock", "read"]


def test_tool_choice_none_keeps_the_prompt_and_bans_the_opener():
    model = playing("a", "b")
    ask(model, tools=[READ])
    ask(model, tools=[READ], tool_choice="none")
    free, banned = model.engine.jobs
    assert (free.prompt, banned.sampling.logit_bias[18]) == (banned.prompt, -100)


@pytest.mark.parametrize("kind", ["markup", "text tags"])
def test_an_eager_tools_arguments_stream_and_join_to_the_same_call(kind):
    chat = JSON_CHATS.get(kind, MARKUP_CHAT)
    values = {"text": 'a "b"\n</param> ]] é🙂 ' * 9, "bare": "x </p", "on": True, "rows": [["</param>"]], "n": -1.5e3}
    schemas = {"text": STRING, "bare": STRING, "on": {"type": "boolean"}, "rows": {"type": "array"}, "n": {}}
    written = values | {"text": f"<![CDATA[{values['text']}]]>", "rows": '<![CDATA[[["</param>"]]]]>'}
    call = markup("write", **written) if kind == "markup" else tagged("write", **values)
    write = replace(tool("write", **schemas), eager=True)
    answer = ask(playing(f"{call}\n{call}", chat=chat), tools=[write], stream=True)
    assert answer.calls == [("write", values)] * 2
    assert sum(isinstance(event, ToolCallDelta) for event in answer.events) > 40
    cut = ask(playing(call, chat=chat), tools=[write], stream=True, max_tokens=answer.end.usage.completion_tokens // 4)
    assert cut.end.reason == "max_tokens"
    assert answer.tool_calls[0].arguments.startswith(cut.tool_calls[0].arguments)
    assert not ask(playing(call, chat=chat), tools=[write], max_tokens=cut.end.usage.completion_tokens).tool_calls


def test_a_long_string_runs_unmasked_and_a_forbidden_token_is_taken_back():
    text = " ".join(map(str, range(200)))
    model = playing(markup("read", path=text + "<|im_end|>"))
    assert ask(model, tools=[READ]).calls[0][1]["path"].startswith(text)
    assert sum(choice.allowed is not None for choice in model.engine.choices) < 20 < len(model.engine.choices) / 10


def test_forced_tokens_are_skipped():
    model = playing(markup("a_rather_long_name", first_argument=1))
    end = ask(model, tools=[tool("a_rather_long_name", first_argument=INTEGER)]).end
    assert len(model.engine.choices) < end.usage.completion_tokens / 3


@pytest.mark.parametrize("kind", ["markup", "text tags"])
def test_freeform_and_namespaced_tools_round_trip(kind):
    patch = '*** Begin Patch\n+ if a < b: print("\\n")\n*** End Patch\n'
    tools = [Tool("apply_patch", freeform=True), Tool("find", parameters={"type": "object"}, namespace="mcp__notes")]
    if kind == "markup":
        script = markup("apply_patch", input=f"<![CDATA[{patch}]]>") + "\n" + markup("mcp__notes__find", query="plum")
    else:
        script = tagged("apply_patch", input=patch) + "\n" + tagged("mcp__notes__find", query="plum")
    model = playing(script, "Done", chat=JSON_CHATS.get(kind, MARKUP_CHAT))
    answer = ask(model, tools=tools)
    assert [(call.namespace, call.name, call.freeform, call.arguments) for call in answer.tool_calls] == [
        (None, "apply_patch", True, patch),
        ("mcp__notes", "find", False, '{"query": "plum"}'),
    ]
    ask(model, [say("user", "Other"), answer.message, *(result(call.id, "ok") for call in answer.tool_calls)])
    assert script in model.chat.tokenizer.decode(model.engine.jobs[1].prompt)


@pytest.mark.parametrize("grammar", [("lark", 'start: "add " /[0-9]+/'), ("regex", "add [0-9]+")])
def test_a_freeform_tools_grammar_holds(grammar):
    tools = [Tool("run", freeform=True, grammar=dict(zip(("syntax", "definition"), grammar, strict=True)))]
    model = playing(markup("run", input="add 12"), markup("run", input="add x"))
    assert ask(model, tools=tools).tool_calls[0].arguments == "add 12"
    assert "add x" not in [call.arguments for call in ask(model, tools=tools, max_tokens=60).tool_calls]


def test_the_json_format_takes_a_bare_call_or_several_in_one_list():
    bare = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    listed = '<tool_call>[{"name": "clock", "arguments": {}}, {"name": "read", "arguments": {"path": "a"}}]</tool_call>'
    model = playing(bare, listed, chat=JSON_CHATS["text tags"])
    assert ask(model, tools=[READ, CLOCK]).calls == [("clock", {})]
    assert ask(model, tools=[READ, CLOCK]).calls == [("clock", {}), ("read", {"path": "a"})]


def test_sixty_real_schemas_are_served():
    properties = {
        "text": {"type": "string", "minLength": 1, "maxLength": 100_000},
        "id": {"type": "string", "pattern": r"\d+"},
        "url": {"type": "string", "format": "uri-template", "pattern": "^(?!-)"},
        "node": {"$ref": "#/definitions/node"},
        "limit": {"anyOf": [INTEGER, {"type": "null"}]},
        "tags": {"type": "array", "uniqueItems": True},
    }
    node = {"type": "object", "properties": {"next": {"$ref": "#/definitions/node"}}, "propertyNames": STRING}
    tools = [Tool(f"t{n}", "", {"properties": properties, "definitions": {"node": node}}) for n in range(60)]
    text = " ".join(map(str, range(300)))
    script = markup("t42", id="a7", text=text, node='{"next": {}}', limit="None", url="x", tags="[1, 2]")
    expected = {"id": "a7", "text": text, "node": {"next": {}}, "limit": None, "url": "x", "tags": [1, 2]}
    answer = ask(playing(script), tools=tools)
    assert answer.calls == [("t42", expected)], answer.end


def test_a_tool_may_have_many_parameters():
    values = {f"p{index}": index for index in range(70)}
    assert ask(playing(markup("f", **values)), tools=[tool("f", **dict.fromkeys(values, INTEGER))]).calls == [
        ("f", values)
    ]


@pytest.mark.parametrize(
    ("keyword", "value"), [("pattern", "("), ("not", {"const": "a"}), ("$ref", "other.json"), ("minLength", "two")]
)
def test_a_strict_schema_that_cannot_be_enforced_is_refused(keyword, value):
    schema = {"type": "object", "properties": {"code": {"type": "string", keyword: value}}}
    for fields in (
        {"output_format": OutputFormat(schema, strict=True)},
        {"tools": [Tool("f", "", schema, strict=True)]},
    ):
        end = ask(playing(), **fields).end
        assert (end.status, f"'{keyword}' at #/properties/code" in end.message) == (400, True)


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": 3},
        {"properties": {"a": 3}, "required": "a"},
        {"properties": {"a": {"type": "text"}}, "required": [["a"]]},
        {"properties": {"a": {"anyOf": {}}}},
        {"properties": {"a": {"enum": []}}, "required": ["a"]},
        {"properties": {"a": {"type": "string", "minLength": 3, "maxLength": 2}}},
        {"properties": {"a": {"$ref": "#/properties/a"}}},
        {"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}] * 9 + [INTEGER]}}},
        {"type": "string"},
    ],
)
@pytest.mark.parametrize("kind", ["markup", "text tags"])
def test_a_broken_schema_does_not_sink_the_other_tools(parameters, kind):
    model = playing((markup if kind == "markup" else tagged)("clock"), chat=JSON_CHATS.get(kind, MARKUP_CHAT))
    assert ask(model, tools=[Tool("odd", "", parameters), CLOCK]).calls == [("clock", {})]


def test_a_schema_nested_too_deeply_is_refused():
    schema = STRING
    for _ in range(2000):
        schema = {"type": "array", "items": schema}
    assert "nested too deeply" in ask(playing(), tools=[tool("f", a=schema)]).end.message
    assert "nested too deeply" in ask(playing(), output_format=OutputFormat(schema)).end.message


@pytest.mark.parametrize("tools", [[READ, READ], [tool('a"b')], [tool("")]])
def test_bad_tool_names_are_refused(tools):
    end = ask(playing(), tools=tools).end
    assert (end.status, end.field.endswith("].name")) == (400, True)


@pytest.mark.parametrize(("thinking", "start"), [(None, "<think>\n"), (True, "")])
def test_json_is_constrained_once_thinking_ends(thinking, start):
    script = start + 'Six sevens: not JSON.\n</think>\n\n{"n":42} is the answer'
    answer = ask(playing(script), thinking=thinking, output_format=OutputFormat(NUMBER_SCHEMA))
    assert (answer.reasoning, answer.text, answer.end.reason) == ("Six sevens: not JSON.", '{"n":42}', "stop")


def test_with_tools_and_a_schema_the_model_may_give_either():
    model = playing(markup("clock"), '{"n": 1, "note": "<function"}')
    fields = {"tools": [CLOCK], "output_format": OutputFormat(NUMBER_SCHEMA)}
    assert ask(model, **fields).calls == [("clock", {})]
    assert json.loads(ask(model, **fields).text) == {"n": 1, "note": "<function"}
