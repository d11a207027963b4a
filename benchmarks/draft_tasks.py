"""The work that benchmarks/drafts.py measures: prompts made from Python's own library, and a model's greedy replies."""

import asyncio
import colorsys
import fnmatch
import heapq
import http
import inspect
import json
import shutil
import statistics
import sys
import textwrap

from minicpm_runtime.runtime.bench.run import new_session
from minicpm_runtime.runtime.bench.servers import llama_server

REPLY_TOKENS = 320
SLOT_TOKENS = 1280


def edit(function, change):
    return f"```python\n{inspect.getsource(function)}```\n\n{change} Reply with the whole changed code."


def quote(result, question):
    return f"The tool returned:\n\n{result}\n\n{question}"


STATUSES = [{"code": each.value, "name": each.phrase, "meaning": each.description} for each in http.HTTPStatus]
TASKS = {
    "editing a file": [
        edit(colorsys.hsv_to_rgb, "Rename the variable f to fraction."),
        edit(statistics.median, "Rename the argument data to values."),
        edit(textwrap.indent, "Add type annotations."),
        edit(fnmatch.filter, "Make it return a sorted list."),
    ],
    "quoting a tool result": [
        quote(json.dumps(STATUSES[22:32]), "Give the entries whose code is under 406, as JSON."),
        quote(inspect.getdoc(heapq.merge), "Quote this documentation word for word."),
        quote("\n".join("{code} {name}: {meaning}".format(**each) for each in STATUSES[-11:]), "Put this in a table."),
    ],
    "ordinary work": [
        "Explain how a refrigerator works.",
        "Write a short story about a lighthouse keeper who loses a key.",
        "Write a Python class for a bank account, with deposits, withdrawals and a history.",
        "A train leaves at 9:40 and travels 210 km at 84 km/h. When does it arrive? Think step by step.",
        quote(statistics.__doc__[:1500], "Say in your own words what this module is for, and who would use it."),
    ],
}


async def record(model):
    """For each kind of work, the tokens of its prompts and replies. llama-server is quick enough without a GPU."""
    program = shutil.which("llama-server") or sys.exit("Recording needs llama-server on PATH.")
    slots = sum(map(len, TASKS.values()))
    async with new_session() as session, llama_server(session, program, model, slots, SLOT_TOKENS) as server:

        async def post(path, **body):
            headers = {"Authorization": f"Bearer {server.key}"}
            async with session.post(server.url + path, json=body, headers=headers, raise_for_status=True) as reply:
                return await reply.json()

        async def answer(task):
            text = (await post("/apply-template", messages=[{"role": "user", "content": task}]))["prompt"]
            prompt = (await post("/tokenize", content=text))["tokens"]
            greedy = {"temperature": 0, "n_predict": REPLY_TOKENS, "return_tokens": True}
            reply = await post("/completion", prompt=prompt, **greedy)
            return {"prompt": prompt, "reply": reply["tokens"], "text": reply["content"]}

        kinds = {kind: asyncio.gather(*map(answer, tasks)) for kind, tasks in TASKS.items()}
        return {kind: await replies for kind, replies in kinds.items()}
