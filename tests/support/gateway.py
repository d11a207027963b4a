"""A gateway in the test's own event loop, and its callers: raw HTTP, and the official SDKs."""

import json
from collections.abc import Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cache

import aiohttp
import anthropic
import openai
from aiohttp import web
from anthropic.types.message_create_params import MessageCreateParamsBase
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from pydantic import TypeAdapter

from minicpm_runtime.gateway.app import Gateway
from minicpm_runtime.gateway.config.file import parse_config
from support.upstreams import FORMATS, PATHS

KEY = "the-gateways-own-key"
ENDPOINTS = {protocol: path for path, protocol in PATHS.items()}
CHAT, RESPONSES, MESSAGES = FORMATS
REQUEST_TYPES = {
    CHAT: CompletionCreateParamsBase,
    RESPONSES: ResponseCreateParamsBase,
    MESSAGES: MessageCreateParamsBase,
}
WHOLE_TYPES = {CHAT: ChatCompletion, RESPONSES: Response, MESSAGES: anthropic.types.Message}
FRAME_TYPES = {
    CHAT: ChatCompletionChunk,
    RESPONSES: ResponseStreamEvent,
    MESSAGES: anthropic.types.RawMessageStreamEvent,
}
adapter = cache(TypeAdapter)


def check_request(protocol, body):
    def exhaust(value):  # pydantic checks an Iterable only as it is read
        for member in (
            value.values() if isinstance(value, dict) else value if isinstance(value, list | Iterator) else ()
        ):
            exhaust(member)

    exhaust(adapter(REQUEST_TYPES[protocol]).validate_python(body))


def greeting(protocol, model="local", words="hi", **fields):
    said = {"input": words} if protocol == RESPONSES else {"messages": [{"role": "user", "content": words}]}
    return {"model": model, **said, **({"max_tokens": 100} if protocol == MESSAGES else {}), **fields}


def upstream_config(url, client_keys="", target_keys=""):
    """A route, a target and a client for each protocol, all named after it."""
    return "".join(
        f"""
        [llm_clients.{name}]
        format = "{name}"
        base_url = "{url}/v1"
        {client_keys}
        [targets.{name}]
        id = "{name}-model"
        llm_client = "{name}"
        {target_keys}
        [routes.{name}]
        id = "{name}"
        type = "passthrough"
        target = "{name}"
        """
        for name in FORMATS
    )


@dataclass
class ScriptedTarget:
    """Stands in for a worker. Each entry of `script` is a batch of events, or something to await."""

    script: list = field(default_factory=list)
    requests: list = field(default_factory=list)
    context_window = 8192
    healthy = True

    async def generate(self, request):
        self.requests.append(request)
        for entry in self.script:
            if callable(entry):
                await entry()
            else:
                yield list(entry)

    async def count_tokens(self, request):
        self.requests.append(request)
        return 42


@dataclass
class ScriptedWorkers:
    targets: dict
    ready: bool = True
    detector: object = None
    embedders: dict = field(default_factory=dict)

    def status(self):
        return [{"role": "text", "state": "ready"}]


@dataclass
class HttpReply:
    status: int
    headers: object
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def frames(self):
        lines = [line[6:] for line in self.text.split("\n") if line.startswith("data: ")]
        if lines and '"sequence_number"' in lines[0]:  # a Responses stream, which always ends so
            assert lines.pop() == "[DONE]" and "[DONE]" not in lines
        return [line if line == "[DONE]" else json.loads(line) for line in lines]


class Callers:
    def __init__(self, url, session, key=KEY):
        self.url, self.session, self.key = url, session, key

    def openai(self):
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, http_client=_http(openai))

    def anthropic(self):
        return anthropic.AsyncAnthropic(
            base_url=self.url, api_key=self.key, max_retries=0, http_client=_http(anthropic)
        )

    async def send(self, method, path, headers=None, **body):
        headers = {"x-minicpm-key": self.key, **(headers or {})}
        headers = {name: value for name, value in headers.items() if value is not None}
        async with self.session.request(method, self.url + path, headers=headers, **body) as response:
            return HttpReply(response.status, response.headers, await response.text())

    def stream(self, protocol, body):
        return self.session.post(self.url + ENDPOINTS[protocol], json=body, headers={"x-api-key": self.key})

    async def post(self, protocol, body, headers=None):
        """A successful reply is held to the SDK's own types."""
        reply = await self.send("POST", ENDPOINTS[protocol], headers, json=body)
        if reply.status == 200 and not body.get("stream"):
            adapter(WHOLE_TYPES[protocol]).validate_json(reply.text, strict=True)
        elif reply.status == 200:
            for frame in reply.frames:
                if frame != "[DONE]" and frame.get("type") != "ping" and "error" not in frame:
                    adapter(FRAME_TYPES[protocol]).validate_json(json.dumps(frame), strict=True)
        return reply


def _http(sdk):
    return sdk.DefaultAsyncHttpxClient(verify=False, trust_env=False)  # loading the CA bundle is slow, and needless


@asynccontextmanager
async def running_gateway(config="", local=None, others=None, detector=None, embedders=None, **options):
    workers = ScriptedWorkers(({"local": local} if local else {}) | (others or {}), True, detector, embedders or {})
    gateway = Gateway(parse_config(config).serving("local" if local else None), workers, KEY, **options)
    runner = gateway.runner(shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            callers = Callers(f"http://127.0.0.1:{runner.addresses[0][1]}", session)
            callers.gateway, callers.workers = gateway, workers
            yield callers
    finally:
        await runner.cleanup()
        await gateway.close()
