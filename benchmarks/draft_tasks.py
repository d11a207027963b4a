"""The work that benchmarks/drafts.py measures: prompts made from Python's own library, and a model's greedy replies."""

import colorsys
import fnmatch
import heapq
import http
import inspect
import json
import statistics
import textwrap
from itertools import islice, takewhile

import torch

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from support.replies import request
from support.standins import reference_model

REPLY_TOKENS = 320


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


def record(path):
    """For each kind of work, the tokens of its prompts and replies. transformers is the quickest way without a GPU."""
    chat = ChatFormat(GgufFile.open(path).metadata, None)
    prompts = [list(chat.prompt(request(task)).tokens) for tasks in TASKS.values() for task in tasks]
    longest, stops = max(map(len, prompts)), sorted(chat.stop_ids)
    padded = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts])
    written = reference_model(path, dtype=torch.bfloat16).generate(
        padded.clamp(min=0), attention_mask=padded >= 0, max_new_tokens=REPLY_TOKENS, eos_token_id=stops
    )
    replies = (list(takewhile(lambda token: token not in stops, row)) for row in written[:, longest:].tolist())
    pairs = ({"prompt": prompt, "reply": reply} for prompt, reply in zip(prompts, replies, strict=True))
    return {kind: list(islice(pairs, len(tasks))) for kind, tasks in TASKS.items()}
