"""What the callers send, and what the mock upstream answers."""

import json
import random
from dataclasses import dataclass

WORDS = ("the", "of", "file", "read", "test", "line", "error", "value", "return", "import", "class", "path", "check")
BURST_CHUNKS = 200
LAST_WORD = "finis"


@dataclass
class Workload:
    name: str
    path: str
    body: dict


def prose(rng, size):
    lines = []
    while sum(map(len, lines)) < size:
        lines.append(" ".join(rng.choices(WORDS, k=9)) + ' = "quoted"\n')
    return "".join(lines)


def agent_turn(kilobytes):
    """A coding agent's request in each protocol: system text, 20 tools, and rounds of calls and results."""
    rng = random.Random(kilobytes)
    system, tools, rounds = prose(rng, 8000), [], []
    for number in range(20):
        properties = {f"field_{n}": {"type": "string", "description": prose(rng, 50)} for n in range(5)}
        schema = {"type": "object", "properties": properties, "required": ["field_0"]}
        tools.append((f"tool_{number}", prose(rng, 400), schema))
    for number in range((kilobytes - 32) * 10 // 25):
        rounds.append((prose(rng, 150), f"call_{number}", {"field_0": prose(rng, 40)}, prose(rng, 2000)))
    task = {"role": "user", "content": "Fix the failing test."}
    chat, messages, items = [{"role": "system", "content": system}, task], [task], [task]
    for text, call_id, given, result in rounds:
        function = {"name": "tool_1", "arguments": json.dumps(given)}
        call = {"id": call_id, "type": "function", "function": function}
        chat.append({"role": "assistant", "content": text, "tool_calls": [call]})
        chat.append({"role": "tool", "tool_call_id": call_id, "content": result})
        use = {"type": "tool_use", "id": call_id, "name": "tool_1", "input": given}
        messages.append({"role": "assistant", "content": [{"type": "text", "text": text}, use]})
        messages.append(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]}
        )
        items += [{"role": "assistant", "content": text}, {"type": "function_call", "call_id": call_id, **function}]
        items.append({"type": "function_call_output", "call_id": call_id, "output": result})
    functions = [{"name": name, "description": about, "parameters": schema} for name, about, schema in tools]
    return (
        {"messages": chat, "tools": [{"type": "function", "function": function} for function in functions]},
        {
            "system": system,
            "messages": messages,
            "max_tokens": 1000,
            "tools": [{"name": name, "description": about, "input_schema": schema} for name, about, schema in tools],
        },
        {
            "instructions": system,
            "input": items,
            "store": False,
            "tools": [{"type": "function", **f} for f in functions],
        },
    )


def workloads():
    """The model names the upstream's way of answering: see `mock_upstream.py`."""
    hello = {"model": "joined", "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 1000}
    burst = {**hello, "stream": True}
    asked = {"model": "joined", "input": "Say hello.", "stream": True, "store": False}
    chat, messages, responses = ({"model": "joined", **body} for body in agent_turn(100))
    return [
        Workload("Small Chat request", "/v1/chat/completions", hello),
        Workload("Small Messages request", "/v1/messages", hello),
        Workload("Messages, burst of 200 chunks", "/v1/messages", burst),
        Workload("The same, an HTTP chunk each", "/v1/messages", {**burst, "model": "framed"}),
        Workload("The same, and each padded", "/v1/messages", {**burst, "model": "padded"}),
        Workload("Chat, burst of 200 chunks", "/v1/chat/completions", burst),
        Workload("Responses, burst of 200 chunks", "/v1/responses", asked),
        Workload("Messages, 50 chunks 2 ms apart", "/v1/messages", {**burst, "model": "paced"}),
        Workload("100 KB Messages request, 20 tools", "/v1/messages", messages),
        Workload("100 KB Chat request, 20 tools", "/v1/chat/completions", chat),
        Workload("100 KB Responses request, 20 tools", "/v1/responses", responses),
        Workload("1 MB Messages request, 20 tools", "/v1/messages", {"model": "joined", **agent_turn(1000)[1]}),
    ]
