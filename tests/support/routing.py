"""Routes over four mock models, and conversations to send them."""

import json
from dataclasses import dataclass, field
from itertools import count

from support.gateway import CHAT
from support.upstreams import MockUpstream, answer, refusal

MODELS = ("weak", "strong", "third", "judge")
CLASSIFIER = 'type = "llm_classifier"\nclassifier_target = "judge"\nstrong_target = "strong"\nweak_target = "weak"\n'
CAPABILITY = CLASSIFIER + "base_threshold = 0.5\n"
TIERS = 'capable_target = "strong"\nefficient_target = "weak"\n'
STAGE = 'type = "stage_router"\npicker = "efficient_first"\nconfidence_threshold = 0.5\n' + TIERS
ADVISOR = 'type = "advisor"\nexecutor_target = "weak"\nadvisor_target = "judge"\n'
CUSTOM = """type = "llm_classifier"
mode = "custom"
prompt = "Pick a group."
default_target = "fast"
response_schema = '{"type":"object","properties":{"group":{"type":"string"}},"required":["group"],"maxProperties":1}'
policy = { type = "target_selector", selector = "/group" }
models = { any = ["weak", "strong", "third"], judge = ["judge"], fast = ["weak"], deep = ["strong", "third"] }
"""
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
_ids = count()


def composite(classifier_keys='classify_trigger = "user_turn"'):
    return f"""type = "composite"
    classifier = {{ target = "judge", base_threshold = 0.5, {classifier_keys} }}
    stage = {{ capable_target = "strong", efficient_target = "weak", confidence_threshold = 0.5 }}
    """


def config_text(route, url="http://127.0.0.1:1", client="max_retries = 0", **target_keys):
    """The route's id is `r`, and each target's model id is its name."""
    targets = "".join(
        f'[targets.{name}]\nid = "{name}"\nllm_client = "mock"\n{target_keys.get(name, "")}\n' for name in MODELS
    )
    head = f'schema_version = 1\n[llm_clients.mock]\nformat = "openai_chat"\nbase_url = "{url}/v1"\n{client}\n'
    return f'{head}{targets}[routes.r]\nid = "r"\n{route}\n'


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def system(text):
    return {"role": "system", "content": text}


def tool_use(name, result="ok", **arguments):
    call = {"id": f"t{next(_ids)}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [{**assistant(None), "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"], "content": result}]


def session(name="s", **more):
    return {"x-session-id": name, **{header.replace("_", "-"): value for header, value in more.items()}}


def rating(p_solve, rule="SUP-1", boundary="supported", **changes):
    return json.dumps(
        {"crux": "x", "primary_rule": rule, "capability_boundary": boundary, "p_solve": p_solve} | changes
    )


def vote(escalate):
    return json.dumps({"escalate": escalate, "reason": "because"})


def text_of(message):
    content = message["content"] or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


@dataclass
class MockModels(MockUpstream):
    """Each model follows its own script: text, a status to refuse with, a list of parts, or a handler."""

    scripts: dict = field(default_factory=dict)

    def __post_init__(self):
        self.script = [self._play]

    def say(self, **scripts):
        """A tuple is played in order, and its last entry repeats."""
        self.scripts |= {name: list(plays) if isinstance(plays, tuple) else [plays] for name, plays in scripts.items()}

    @property
    def called(self):
        return [received.body["model"] for received in self.received]

    def sent_to(self, model):
        return next(received.body for received in reversed(self.received) if received.body["model"] == model)

    async def _play(self, request, body):
        plays = self.scripts.get(body["model"], [f"from {body['model']}"])
        play = plays.pop(0) if len(plays) > 1 else plays[0]
        if not callable(play):
            play = refusal(play) if isinstance(play, int) else answer([play] if isinstance(play, str) else play)
        return await play(request, body)


class Site:
    """A running gateway with the route `r`."""

    def __init__(self, callers):
        self.callers = callers

    async def ask(self, messages=None, headers=None, **fields):
        body = {"model": "r", "messages": messages or [user("hi")], **fields}
        self.last = await self.callers.post(CHAT, body, headers)
        return self.last

    async def who(self, messages=None, headers=None, **fields):
        reply = await self.ask(messages, headers, **fields)
        assert reply.status == 200, reply.text
        return reply.headers["x-model-router-selected-model"]

    async def several(self, times, messages=None, headers=None):
        return [await self.who(messages, headers) for _ in range(times)]

    @property
    def why(self):
        return self.last.headers["x-model-router-rationale"]

    @property
    def said(self):
        return self.last.json["choices"][0]["message"]["content"]

    async def get(self, path):
        return await self.callers.send("GET", path)
