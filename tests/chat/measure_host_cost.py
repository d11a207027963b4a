"""Prints the processor time that the chat layer takes. Its one optional argument is a chat template's file."""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

from minicpm_runtime.core.conversation import Message, Reasoning, ToolCall
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from minicpm_runtime.worker.chat.generation import Generation
from support.replies import request, result, say, tool
from support.scripted_engine import standin_metadata

SOURCE = Path(argparse.__file__).read_text("utf-8")
TOOLS = [tool(f"tool{n}", path={"type": "string"}, text={"type": "string"}) for n in range(20)]


def timed(function, *arguments):
    start = time.process_time()
    value = function(*arguments)
    return value, (time.process_time() - start) * 1000


def start(chat, messages):
    return Generation(chat, request(messages, tools=TOOLS), 131_072, lambda event: None).job


def follow(job, tokens):
    position = 0
    while position < len(tokens):
        steer = job.listener.on_token(tokens[position], None)
        assert not (steer and steer.stop)
        position += 1 + len(steer.forced if steer else ())


def main():
    template = Path(sys.argv[1]).read_text("utf-8") if sys.argv[1:] else None
    chat, cost = timed(ChatFormat, standin_metadata(template, 130_560))
    print(f"tokenizer and template, at load: {cost:.0f} ms")
    print(f"grammar vocabulary, at load: {timed(chat.grammars.tokenizer)[1]:.0f} ms")

    history = [say("system", "Be careful."), say("user", "Read the module.")]
    for n in range(50):
        call = ToolCall(str(n), "tool1", json.dumps({"path": f"part{n}", "text": ""}))
        history += [Message("assistant", [Reasoning("Next."), call]), result(str(n), SOURCE[n * 1600 :][:1600])]
    cold, cost = timed(start, chat, history)
    print(f"cold prompt of {len(cold.prompt)} tokens in {len(history)} messages: {cost:.0f} ms")
    warm = [timed(start, chat, [*history, say("user", f"More words, {n}. " * 10)])[1] for n in range(50)]
    print(f"one more turn: {statistics.median(warm):.1f} ms")

    text = SOURCE[:20_000]
    call = (
        f'<function name="tool3"><param name="path">a</param><param name="text"><![CDATA[{text}]]></param></function>'
    )
    for name, reply in (("text", text), ("a call's long string", call)):
        tokens = chat.template.encode(chat.template.mark(reply))
        costs = [timed(follow, start(chat, "Write"), tokens)[1] * 1000 / len(tokens) for _ in range(9)]
        print(f"a token of {name}: {statistics.median(costs):.1f} us")


if __name__ == "__main__":
    main()
