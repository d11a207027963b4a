"""A field that changes what a reply means is honoured or refused by name. Only a hint may be dropped."""

import json

import pytest

from minicpm_runtime.core.conversation import OutputFormat
from support.gateway import CHAT, MESSAGES, RESPONSES, greeting
from support.upstreams import FORMATS, Call

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
QUESTION = {"role": "user", "content": "hi"}
OLD_CALL = {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": "{}"}}
PLUMS = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Plums"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def blocks(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


UNSUPPORTED = [
    (CHAT, "best_of", {"best_of": 3}),
    (CHAT, "functions", {"functions": [{"name": "f"}]}),
    (CHAT, "function_call", {"function_call": {"name": "f"}}),
    (
        CHAT,
        "messages.function_call",
        {"messages": [QUESTION, OLD_CALL, {"role": "function", "name": "f", "content": "4"}]},
    ),
    (CHAT, "messages.audio", {"messages": [QUESTION, {"role": "assistant", "audio": {"id": "a"}}, QUESTION]}),
    (CHAT, "modalities", {"modalities": ["text", "audio"]}),
    (CHAT, "web_search_options", {"web_search_options": {}}),
    (CHAT, "moderation", {"moderation": {"model": "m"}}),
    (CHAT, "grammar", {"grammar": 'root ::= "yes"'}),
    (CHAT, "guided_json", {"guided_json": SCHEMA}),
    (CHAT, "system", {"system": "Answer in French."}),
    (CHAT, "tool_choice", {"tool_choice": "required"}),
    (RESPONSES, "n", {"n": 2}),
    (RESPONSES, "response_format", {"response_format": {"type": "json_object"}}),
    (RESPONSES, "max_tokens", {"max_tokens": 5}),
    (RESPONSES, "tool_choice", {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search_preview"}}),
    (RESPONSES, "tool_choice", {"tools": [{"type": "web_search"}], "tool_choice": "required"}),
    (
        RESPONSES,
        "input.local_shell_call_output",
        {"input": [QUESTION, {"type": "local_shell_call_output", "id": "c", "output": "4"}]},
    ),
    (
        RESPONSES,
        "input.configuration_update",
        {"input": [QUESTION, {"type": "configuration_update", "text": {"format": {"type": "text"}}}]},
    ),
    (MESSAGES, "json_schema", {"json_schema": SCHEMA}),
    (MESSAGES, "stop", {"stop": ["END"]}),
    (MESSAGES, "compaction", {"compaction": {"type": "summarize"}}),
    (MESSAGES, "inference_geo", {"inference_geo": "us"}),
    (MESSAGES, "mcp_servers", {"mcp_servers": [{"type": "url", "name": "n", "url": "https://mcp.example.com"}]}),
    (MESSAGES, "resumption", {"resumption": {"type": "enabled", "token": "t"}}),
    (MESSAGES, "tool_choice", {"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}),
    (MESSAGES, "citations", blocks(PLUMS | {"citations": {"enabled": True}})),
    (MESSAGES, "content.container_upload", blocks({"type": "container_upload", "file_id": "f"})),
]


@pytest.mark.parametrize(("caller", "name", "fields"), UNSUPPORTED, ids=[f"{row[0]}-{row[1]}" for row in UNSUPPORTED])
async def test_it_is_refused_by_name_unless_it_passes_through(gateway, local, upstream, caller, name, fields):
    for served in ("local", *(other for other in FORMATS if other != caller)):
        for stream in (False, True):
            reply = await gateway.post(caller, greeting(caller, served, stream=stream) | fields)
            assert reply.status == 400 and reply.json["error"]["message"].startswith(f"{name}: ")
    assert not local.requests and not upstream.received

    await gateway.post(caller, greeting(caller, caller) | fields)
    sent = upstream.last
    assert all(sent[key] == value for key, value in fields.items() if (caller, key) != (MESSAGES, "messages"))


async def test_values_that_ask_for_nothing_are_accepted(gateway):
    fields = {"n": 1, "functions": [], "function_call": "none", "modalities": ["text"], "echo": False, "grammar": ""}
    reply = await gateway.post(CHAT, greeting(CHAT, audio=None, **fields))
    assert reply.status == 200 and "x-minicpm-dropped" not in reply.headers


@pytest.mark.parametrize("schema", [SCHEMA, {}])
async def test_a_top_level_json_schema_constrains_the_reply(gateway, local, schema):
    await gateway.post(CHAT, greeting(CHAT, json_schema=schema))
    assert local.requests[0].output_format == OutputFormat(schema)


async def test_two_output_schemas_are_refused(gateway):
    other = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "array"}}}
    reply = await gateway.post(CHAT, greeting(CHAT, json_schema=SCHEMA, response_format=other))
    assert (reply.status, reply.json["error"]["param"]) == (400, "json_schema")


async def test_top_logprobs_alone_asks_for_logprobs(gateway, local):
    await gateway.post(CHAT, greeting(CHAT, top_logprobs=2))
    assert local.requests[0].top_logprobs == 2


async def test_logprobs_are_refused_where_the_upstream_has_none(gateway, upstream):
    reply = await gateway.post(CHAT, greeting(CHAT, MESSAGES, logprobs=True))
    assert (reply.status, reply.json["error"]["param"], upstream.received) == (400, "logprobs", [])


async def test_a_removed_tool_is_not_offered_until_it_is_added_again(gateway, local):
    def change(kind):
        return {"role": "system", "content": [{"type": kind, "tool": {"type": "tool_reference", "name": "wipe"}}]}

    tools = [{"name": name, "input_schema": {"type": "object"}} for name in ("read", "wipe")]
    for changes in (["tool_removal"], ["tool_removal", "tool_addition"]):
        await gateway.post(MESSAGES, greeting(MESSAGES, tools=tools) | {"messages": [QUESTION, *map(change, changes)]})
    assert [[tool.name for tool in request.tools] for request in local.requests] == [["read"], ["read", "wipe"]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("written", "text", "reason"),
    [
        (["one, two, THE END, three", Call("c", "f", "{}")], "one, two, ", "stop_string"),
        (["one, two, THE EN"], "one, two, THE EN", "stop"),
        (["one THE", Call("c", "f", "{}")], "one THE", "tool_calls"),
    ],
)
async def test_stop_strings_work_though_responses_has_none(gateway, upstream, stream, written, text, reason):
    upstream.script = [written]
    reply = await gateway.post(CHAT, greeting(CHAT, RESPONSES, stop=["three", "THE END"], stream=stream))
    choices = [frame["choices"][0] for frame in reply.frames[:-1]] if stream else reply.json["choices"]
    assert "".join(choice["delta" if stream else "message"].get("content") or "" for choice in choices) == text
    assert choices[-1]["native_finish_reason"] == reason
    assert ('"tool_calls":[' in reply.text) == (reason == "tool_calls")
    assert "THE END" not in json.dumps(upstream.last) and "x-minicpm-dropped" not in reply.headers
