"""Times what a user calls, through HTTP and through the library, in one table.

    python benchmarks/interfaces.py MODEL [--vision MODEL] [--tokens 128] [--runs 3]

Both are stored or approved models; stand-ins will do. A speed is the reply's tokens over the whole time of a streamed
request with a short prompt. Start-up is in startup.py, and a full window is `bench -s prefill:131000`.
"""

import argparse
import asyncio
import base64
import io
import json
import os
import re
import secrets
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import aiohttp
from PIL import Image, ImageDraw

from minicpm_runtime import MiniCPM5ForCausalLM
from minicpm_runtime.runtime.bench.servers import own_daemon
from minicpm_runtime.runtime.plan import Overrides, make_plan

SOURCE = Path(argparse.__file__).read_text("utf-8")
WRITTEN = re.compile(rb'"(?:completion|output)_tokens": ?(\d+)')
SAMPLING = {"temperature": 1.0, "top_k": 40, "top_p": 0.95, "seed": 1}


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def many(item):
    return object_of(items={"type": "array", "items": item, "minItems": 200})


def json_output(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "description": "Does one thing.", "parameters": parameters}}


RECORD = object_of(count={"type": "integer", "minimum": 0, "maximum": 999}, state={"enum": ["open", "closed", "held"]})
TEXT = {"type": "string"}
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.1, "repetition_penalty": 1.1}
REPEATING = {"logit_bias": {1000: 100}}  # random weights copy nothing; this makes every draft token right
SETTINGS = {
    "plain": {},
    "penalties": PENALTIES,
    "repeating a token": REPEATING,
    "repeating a token, with penalties": REPEATING | PENALTIES,
    "20 logprobs": {"top_logprobs": 20},
    "JSON of strings": json_output(many(TEXT)),
    "JSON of numbers and enums": json_output(many(RECORD)),
    "a required call": {"tools": [tool("write", many(TEXT))], "tool_choice": "required"},
}
COMMANDS = {
    "an empty Python program": ["-c", "pass"],
    "import minicpm_runtime": ["-c", "import minicpm_runtime"],
    "importing the model class": ["-c", "from minicpm_runtime import MiniCPM5ForCausalLM"],
    "--help": ["-m", "minicpm_runtime.runtime.cli", "--help"],
}


def question():
    return [{"role": "user", "content": f"{secrets.token_hex(4)}: tell me a story."}]


def long_history(label):
    """100 KB in 51 turns. No cache has seen those with a new label."""
    turns = [f"{label} {SOURCE[start : start + 1950]}" for start in range(0, 51 * 1950, 1950)]
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


def attachment(kind, pages):
    """Fresh pages of text, as Chat takes them."""
    images = [Image.new("RGB", (1240, 1754) if kind == "pdf" else (1920, 1080), "white") for _ in range(pages)]
    for image in images:
        ImageDraw.Draw(image).text((40, 40), secrets.token_hex() + SOURCE[:3000], "black")
    images[0].save(stream := io.BytesIO(), kind, save_all=pages > 1, append_images=images[1:])
    data = base64.b64encode(stream.getvalue()).decode()
    if kind == "pdf":
        return {"type": "file", "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{data}"}}
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


class Http:
    name = "HTTP"

    def __init__(self, session, model, tokens):
        self._session, self._model, self._tokens = session, model, tokens

    async def reply(self, messages=None, **settings):
        fields = {"max_tokens": self._tokens, "enable_thinking": False, "logprobs": "top_logprobs" in settings}
        fields |= {"stream_options": {"include_usage": True}} | settings
        return await self._written("chat/completions", messages=messages or question(), **fields)

    async def responses(self):
        fields = {"max_output_tokens": self._tokens, "reasoning": {"effort": "none"}}
        return await self._written("responses", input=question(), **fields)

    async def messages(self):
        return await self._written("messages", messages=question(), max_tokens=self._tokens)

    async def count(self, messages):
        await self._post("messages/count_tokens", messages=messages)

    async def _written(self, path, **body):
        stream = await self._post(path, stream=True, **SAMPLING | body)
        if not (counts := WRITTEN.findall(stream)):
            raise RuntimeError(stream[-200:].decode(errors="replace"))
        return int(counts[-1])

    async def _post(self, path, **body):
        data = io.BytesIO(json.dumps({"model": self._model} | body).encode())
        async with self._session.post(f"/v1/{path}", data=data, headers={"Content-Type": "application/json"}) as reply:
            if not reply.ok:
                raise RuntimeError(await reply.text())
            return await reply.read()


class Library:
    name = "library"

    def __init__(self, model, tokens):
        self._model, self._tokens = model, tokens

    async def reply(self, **settings):
        options = SAMPLING | settings | {"max_new_tokens": self._tokens, "enable_thinking": False}
        turn = self._model.create_session().generate(question(), **options)
        async for _ in turn:
            pass
        return (await turn).usage.completion_tokens

    async def count(self, messages):
        self._model.create_session().count_tokens(messages)


class Table:
    def __init__(self, runs):
        self._runs = runs
        self._rows = defaultdict(dict)

    async def time(self, row, column, call, make_input=None, runs=None):
        """The median after a warm-up: of tokens a second if the call counts tokens, and otherwise of its time."""
        figures = []
        try:
            for _ in range(1 + (runs or self._runs)):
                arguments = [make_input()] if make_input else []
                started = time.perf_counter()
                tokens = await call(*arguments)
                seconds = time.perf_counter() - started
                figures.append(tokens / seconds if tokens else 1000 * seconds)
            self._rows[row][column] = f"{statistics.median(figures[1:]):,.1f} {'tok/s' if tokens else 'ms   '}"
        except Exception as error:
            self._rows[row][column] = "failed      "
            print(f"{row}, {column}: {error!s:.300}", file=sys.stderr)

    def __str__(self):
        rows = {"": {name: name + " " * 6 for name in (Http.name, Library.name)}} | self._rows
        return "\n".join(
            f"{row:38}{cells.get(Http.name, ''):>16}{cells.get(Library.name, ''):>16}" for row, cells in rows.items()
        )


async def time_text(table, interface):
    async def streams():
        return sum(await asyncio.gather(*(interface.reply() for _ in range(64))))

    for row, settings in SETTINGS.items():
        await table.time(row, interface.name, partial(interface.reply, **settings))
    await table.time("64 streams in all", interface.name, streams, runs=1)
    await table.time("counting 100 KB", interface.name, interface.count, lambda: long_history(secrets.token_hex(4)))
    await table.time("  and again with one more turn", interface.name, interface.count, one_more_turn)


def one_more_turn():
    return [*long_history("same"), {"role": "assistant", "content": "Yes."}, *question()]


async def time_http(table, options):
    plan = make_plan(Overrides(model=options.model, vision_model=options.vision))
    async with own_daemon(plan) as server, aiohttp.ClientSession(server.url, headers={"x-api-key": server.key}) as http:
        print(f"{options.model} on {server.adapter}; replies of {options.tokens} tokens, through Chat unless named")
        client = Http(http, options.model, options.tokens)
        await time_text(table, client)
        await table.time("plain, through Responses", client.name, client.responses)
        await table.time("plain, through Messages", client.name, client.messages)

        async def first_token(part):
            await client.reply([{"role": "user", "content": [part]}], model=options.vision, max_tokens=1)

        for row in ("plain", "repeating a token") if options.vision else ():
            reply = partial(client.reply, model=options.vision, **SETTINGS[row])
            await table.time(f"the vision model: {row}", client.name, reply)
        media = {"a 1920 x 1080 image": ("png", 1), "a PDF of 3 pages": ("pdf", 3)} if options.vision else {}
        for row, kind in media.items():
            await table.time(f"{row}, to first token", client.name, first_token, partial(attachment, *kind))


async def run_python(arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    subprocess.run([sys.executable, *arguments], env=environment, check=True, stdout=subprocess.DEVNULL)


async def main(options):
    table = Table(options.runs)
    await time_http(table, options)
    with MiniCPM5ForCausalLM.from_pretrained(options.model) as model:
        await time_text(table, Library(model, options.tokens))
    for row, arguments in COMMANDS.items():
        await table.time(row, Library.name, partial(run_python, arguments))
    print(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--vision", metavar="MODEL")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--runs", type=int, default=3)
    os.environ.setdefault("MINICPM_RUNTIME_BACKEND", "webgpu")
    asyncio.run(main(parser.parse_args()))
