"""Every caller's protocol against every upstream's, through the official SDKs."""

import json

import agents
import pytest

from support.gateway import CHAT, MESSAGES, RESPONSES, check_request, greeting
from support.upstreams import CACHED_TOKENS, FORMATS, OUTPUT_TOKENS, PROMPT_TOKENS, Call, Thought, answer

pairs = pytest.mark.parametrize(("caller", "served"), [(caller, served) for caller in FORMATS for served in FORMATS])
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
SCHEMA["additionalProperties"] = False
READ = {"name": "read", "description": "Reads a file", "parameters": SCHEMA, "strict": True}
PICTURE = "iVBORw0KGgoPICTURE"
DOCUMENT = "JVBERi0DOCUMENT"
TURN = [
    Thought("Both files matter."),
    'Reading "héllo" 你好 🙂\n',
    Call("call_a", "read", '{"path":"a.txt"}'),
    Call("call_b", "read", '{"path":"b.txt"}'),
]


class ChatAgent:
    def __init__(self, gateway, model):
        picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PICTURE}"}}
        document = {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{DOCUMENT}", "filename": "a"}}
        question = {"role": "user", "content": [{"type": "text", "text": "Compare them"}, picture, document]}
        self.api = gateway.openai().chat.completions
        self.history = [{"role": "system", "content": "Be brief."}, question]
        self.settings = {"model": model, "messages": self.history, "tools": [{"type": "function", "function": READ}]}

    async def turn(self, stream):
        if stream:
            async with self.api.stream(**self.settings, stream_options={"include_usage": True}) as events:
                reply = await events.get_final_completion()
        else:
            reply = await self.api.create(**self.settings)
        message, usage = reply.choices[0].message, reply.usage
        calls = [
            (call.id, call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()
        ]
        self.history.append(message.to_dict(exclude_none=True))
        self.history += [{"role": "tool", "tool_call_id": call[0], "content": f"text of {call[0]}"} for call in calls]
        assert reply.choices[0].finish_reason == ("tool_calls" if calls else "stop")
        counts = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens
        return reply.model, getattr(message, "reasoning_content", ""), message.content, calls, counts


class ResponsesAgent:
    def __init__(self, gateway, model):
        picture = {"type": "input_image", "image_url": f"data:image/png;base64,{PICTURE}", "detail": "auto"}
        document = {"type": "input_file", "file_data": f"data:application/pdf;base64,{DOCUMENT}", "filename": "a"}
        self.api = gateway.openai().responses
        self.history = [
            {"role": "user", "content": [{"type": "input_text", "text": "Compare them"}, picture, document]}
        ]
        tools = [{"type": "function", **READ}]
        self.settings = {"model": model, "instructions": "Be brief.", "input": self.history, "tools": tools}

    async def turn(self, stream):
        if stream:
            async with self.api.stream(**self.settings) as events:
                deltas = [event.delta async for event in events if event.type == "response.output_text.delta"]
                reply = await events.get_final_response()
            assert "".join(deltas) == reply.output_text
        else:
            reply = await self.api.create(**self.settings)
        items, usage = reply.output, reply.usage
        calls = [(i.call_id, i.name, json.loads(i.arguments)) for i in items if i.type == "function_call"]
        self.history += [item.to_dict(exclude_none=True, warnings=False) for item in items]
        self.history += [{"type": "function_call_output", "call_id": c[0], "output": f"text of {c[0]}"} for c in calls]
        assert reply.status == "completed"
        reasoning = "".join(part.text for item in items if item.type == "reasoning" for part in item.summary)
        counts = usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens
        return reply.model, reasoning, reply.output_text, calls, counts


class MessagesAgent:
    def __init__(self, gateway, model):
        picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PICTURE}}
        document = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": DOCUMENT}}
        self.api = gateway.anthropic().messages
        self.history = [{"role": "user", "content": [{"type": "text", "text": "Compare them"}, picture, document]}]
        tools = [{"name": "read", "description": "Reads a file", "input_schema": SCHEMA}]
        self.settings = {"model": model, "system": "Be brief.", "messages": self.history, "tools": tools}

    async def turn(self, stream):
        if stream:
            async with self.api.stream(**self.settings, max_tokens=500) as events:
                reply = await events.get_final_message()
        else:
            reply = await self.api.create(**self.settings, max_tokens=500)
        blocks, usage = reply.content, reply.usage
        calls = [(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": c[0], "content": f"text of {c[0]}"} for c in calls]
        self.history += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
        assert reply.stop_reason == ("tool_use" if calls else "end_turn")
        reasoning = "".join(block.thinking for block in blocks if block.type == "thinking")
        text = "".join(block.text for block in blocks if block.type == "text")
        cached = usage.cache_read_input_tokens
        return reply.model, reasoning, text, calls, (usage.input_tokens + cached, cached, usage.output_tokens)


AGENTS = {CHAT: ChatAgent, RESPONSES: ResponsesAgent, MESSAGES: MessagesAgent}


@pairs
@both_ways
async def test_a_tool_turn_and_its_sequel(gateway, upstream, caller, served, stream):
    upstream.script = [TURN, ["They differ."]]
    agent = AGENTS[caller](gateway, served)
    counts = PROMPT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS
    calls = [("call_a", "read", {"path": "a.txt"}), ("call_b", "read", {"path": "b.txt"})]
    assert await agent.turn(stream) == (f"{served}-model", "Both files matter.", TURN[1], calls, counts)
    assert await agent.turn(stream) == (f"{served}-model", "", "They differ.", [], counts)

    check_request(served, upstream.last)
    assert (upstream.last["model"], bool(upstream.last.get("stream"))) == (f"{served}-model", stream)
    sent = json.dumps({name: upstream.last.get(name) for name in ("system", "instructions", "messages", "input")})
    story = [
        "Be brief.",
        "Compare them",
        PICTURE,
        DOCUMENT,
        "Reading",
        "a.txt",
        "b.txt",
        "text of call_a",
        "text of call_b",
    ]
    assert sorted(story, key=sent.index) == story
    assert "Reads a file" in json.dumps(upstream.last["tools"])
    if CHAT not in (caller, served):  # Chat has no place for a seal
        assert '"sealed-by-the-cloud"' in sent
    assert upstream.received[0].connection == upstream.received[1].connection


@pairs
@both_ways
@pytest.mark.parametrize("cut", [False, True], ids=["finished", "cut"])
async def test_replies_fit_the_sdks_types(gateway, upstream, caller, served, stream, cut):
    upstream.script = [answer(TURN, cut)]
    reply = await gateway.post(caller, greeting(caller, served, stream=stream))
    assert reply.status == 200
    assert reply.headers["x-model-router-selected-model"] == f"{served}-model"
    assert reply.headers["x-request-id"] == "upstream-id"
    assert "x-private" not in reply.headers and "set-cookie" not in reply.headers
    assert ({CHAT: '"length"', RESPONSES: '"incomplete"', MESSAGES: '"max_tokens"'}[caller] in reply.text) == cut
    assert "dated-name" not in reply.text


@pairs
@both_ways
async def test_unknown_fields_pass_only_within_a_protocol(gateway, upstream, caller, served, stream):
    reply = await gateway.post(caller, greeting(caller, served, stream=stream, future_hint={"deep": [1]}))
    same = caller == served
    assert upstream.last.get("future_hint") == ({"deep": [1]} if same else None)
    assert reply.headers.get("x-minicpm-dropped") == (None if same else "future_hint")
    assert ("future_field" in reply.text) == same


@pairs
async def test_output_schemas_and_forced_calls_carry_over(gateway, upstream, caller, served):
    named = {"name": "out", "schema": SCHEMA}
    fields = {
        CHAT: {
            "response_format": {"type": "json_schema", "json_schema": named},
            "tools": [{"type": "function", "function": {"name": "clock"}}],
            "tool_choice": {"type": "function", "function": {"name": "clock"}},
        },
        RESPONSES: {
            "text": {"format": {"type": "json_schema", **named}},
            "tools": [{"type": "function", "name": "clock", "parameters": None, "strict": False}],
            "tool_choice": {"type": "function", "name": "clock"},
        },
        MESSAGES: {
            "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
            "tools": [{"name": "clock", "input_schema": {"type": "object"}}],
            "tool_choice": {"type": "tool", "name": "clock"},
        },
    }
    await gateway.post(caller, greeting(caller, served, **fields[caller]))
    sent = upstream.last
    check_request(served, sent)
    assert sent["tool_choice"] == fields[served]["tool_choice"]
    holder = sent.get("text") or sent.get("output_config") or {"format": sent["response_format"]["json_schema"]}
    assert holder["format"]["schema"] == SCHEMA


@pytest.mark.parametrize("served", FORMATS)
@pytest.mark.parametrize("model_class", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
@both_ways
async def test_an_openai_agents_tool_loop(gateway, upstream, served, model_class, stream):
    agents.set_tracing_disabled(True)
    sums = []

    @agents.function_tool
    def add(a: int, b: int) -> int:
        sums.append((a, b))
        return a + b

    upstream.script = [
        [Thought("Add."), Call("call_0", "add", '{"a":1200,"b":34}')],
        [Call("call_0", "add", '{"a":1234,"b":4000}')],
        ["The sum is known."],
    ]
    agent = agents.Agent("adder", instructions="Add.", tools=[add], model=model_class(served, gateway.openai()))
    if stream:
        result = agents.Runner.run_streamed(agent, "Add three numbers")
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, "Add three numbers")
    assert (result.final_output, sums) == ("The sum is known.", [(1200, 34), (1234, 4000)])
    assert "5234" in json.dumps(upstream.last)


@pairs
async def test_calls_that_share_an_id_reach_the_sdk_apart(gateway, upstream, caller, served):
    upstream.script = [[Call("call_0", "read", f'{{"path":"{path}"}}') for path in "ab"]]
    _, _, _, [first, second], _ = await AGENTS[caller](gateway, served).turn(stream=True)
    assert first[0] != second[0] and (first[2], second[2]) == ({"path": "a"}, {"path": "b"})
