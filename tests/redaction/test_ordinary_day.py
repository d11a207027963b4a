"""A coding agent's day on a web project, through the installed command, against a cloud that records everything."""

import asyncio
import json
import os
import re
from urllib.parse import quote, unquote, urlsplit

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from support.daemon import Installation
from support.formats import dotenv, private_key_pem, private_number
from support.gateway import CHAT, MESSAGES, RESPONSES, Callers
from support.upstreams import FORMATS, Call, MockUpstream, answer

DB_PASSWORD, ROOT_PASSWORD, ADMIN, API_KEY = "p@ss#w0rd-Maple", "tiger", "kim+shop@example.test", "Hx7$kL2q9Zt"
PEM = private_key_pem()
FILES = {
    ".env": f"DATABASE_URL=postgres://app:{quote(DB_PASSWORD)}@localhost:5432/shop\n"
    f"ADMIN_EMAIL={ADMIN}\nAPI_SECRET='{API_KEY}'\n",
    "docker-compose.yml": f"services:\n  db:\n    environment:\n      POSTGRES_PASSWORD: {ROOT_PASSWORD}\n",
    "account.json": json.dumps({"type": "service_account", "private_key": PEM}),
    "bin/psql": '#!/bin/sh\nprintf "%s\\n" "$PGPASSWORD" "$@" >> psql.log\necho "connected to $1"\n',
}
TOOLS = {
    "read": ["path"],
    "write": ["path", "content"],
    "edit": ["path", "old_string", "new_string"],
    "bash": ["command"],
}
# What stands before each value's placeholder, in the text that the model has seen.
LEADS = {
    "DB": "app:",
    "ADMIN": "ADMIN_EMAIL=",
    "KEY": "API_SECRET='",
    "ROOT": "POSTGRES_PASSWORD: ",
    "PEM": 'y\\": \\"',
}


def config(local_url, cloud_url, protocol):
    return f"""
    [llm_clients.local]
    format = "openai_chat"
    base_url = "{local_url}/v1"
    trusted = true
    [llm_clients.cloud]
    format = "{protocol}"
    base_url = "{cloud_url}/v1"
    [targets.text]
    id = "small"
    llm_client = "local"
    [targets.strong]
    id = "strong"
    llm_client = "cloud"
    [routes.redacted]
    id = "redacted"
    type = "capability_router"
    policy = "cloud_redacted"
    text_target = "text"
    strong_target = "strong"
    """


class Agent:
    """Keeps a history in one protocol, and runs the model's calls on real files and in a real shell."""

    def __init__(self, protocol, project, cloud):
        self.protocol, self.project, self.cloud = protocol, project, cloud
        self.history, self.placeholders, self.gateway = [], {}, None

    async def turn(self, *script, say=None):
        """Each entry of `script` is what the model writes on one try: text, or a tool's name and arguments."""
        self.history += [{"role": "user", "content": say}] if say else []
        self.cloud.script = [self._model(step) for step in script]
        before = len(self.cloud.received)
        reply = await self.gateway.post(self.protocol, self._body())
        assert (reply.status, len(self.cloud.received) - before) == (200, len(script)), reply.text
        assert "[[" not in reply.text
        text, calls = self._read(reply.json)
        for call_id, name, arguments in calls:
            self._add_result(call_id, await self._run(name, **arguments))
        return text

    def _model(self, step):
        async def handle(request, body):
            for name, lead in LEADS.items():
                if found := re.search(re.escape(lead) + r"(\[\[\w+\]\])", json.dumps(body)):
                    assert self.placeholders.setdefault(name, found[1]) == found[1]
            fill = lambda text: re.sub(r"<([A-Z]+)>", lambda name: self.placeholders[name[1]], text)  # noqa: E731
            if isinstance(step, str):
                return await answer([fill(step)])(request, body)
            arguments = dict(zip(TOOLS[step[0]], map(fill, step[1:]), strict=True))
            return await answer([Call(f"call_{len(self.cloud.received)}", step[0], json.dumps(arguments))])(
                request, body
            )

        return handle

    async def _run(self, name, path="", command="", content="", old_string="", new_string=""):
        file = self.project / path
        if name == "read":
            return file.read_text()
        if name == "bash":
            env = {"PATH": f"{self.project / 'bin'}{os.pathsep}{os.environ['PATH']}"}
            shell = await asyncio.create_subprocess_shell(command, stdout=-1, cwd=self.project, env=env)
            output, _ = await shell.communicate()
            assert shell.returncode == 0
            return output.decode() or "done"
        if name == "edit":
            assert old_string in file.read_text()
            content = file.read_text().replace(old_string, new_string)
        file.write_text(content)
        return "done"

    def _body(self):
        schemas = {
            name: {"type": "object", "properties": {field: {"type": "string"} for field in fields}}
            for name, fields in TOOLS.items()
        }
        if self.protocol == MESSAGES:
            tools = [{"name": name, "input_schema": schema} for name, schema in schemas.items()]
            return {"model": "redacted", "max_tokens": 900, "messages": self.history, "tools": tools}
        tools = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
        if self.protocol == RESPONSES:
            tools = [{"type": "function", **tool} for tool in tools]
            return {"model": "redacted", "input": self.history, "tools": tools, "store": False}
        tools = [{"type": "function", "function": tool} for tool in tools]
        return {"model": "redacted", "messages": self.history, "tools": tools}

    def _read(self, reply):
        if self.protocol == CHAT:
            self.history.append(message := reply["choices"][0]["message"])
            calls = [(call["id"], call["function"]) for call in message.get("tool_calls") or ()]
            return message["content"], [(id, call["name"], json.loads(call["arguments"])) for id, call in calls]
        if self.protocol == MESSAGES:
            self.history.append({"role": "assistant", "content": (blocks := reply["content"])})
            calls = [(block["id"], block["name"], block["input"]) for block in blocks if "input" in block]
            return "".join(block.get("text", "") for block in blocks), calls
        self.history += (items := reply["output"])
        calls = [(item["call_id"], item["name"], json.loads(item["arguments"])) for item in items if "call_id" in item]
        return "".join(part["text"] for item in items for part in item.get("content", ())), calls

    def _add_result(self, call_id, output):
        results = {
            CHAT: {"role": "tool", "tool_call_id": call_id, "content": output},
            MESSAGES: {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": output}]},
            RESPONSES: {"type": "function_call_output", "call_id": call_id, "output": output},
        }
        self.history.append(results[self.protocol])


@pytest.mark.parametrize("protocol", FORMATS)
async def test_an_ordinary_day(tmp_path, protocol):
    project, api_calls = tmp_path / "shop", []
    (project / "bin").mkdir(parents=True)
    for name, content in FILES.items():
        (project / name).write_text(content)
    (project / "bin/psql").chmod(0o700)

    async def users(request):
        api_calls.append((request.query["email"], request.headers["x-api-key"]))
        return web.json_response([{"id": 1, "email": request.query["email"]}])

    (api := web.Application()).router.add_get("/users", users)
    hard = [['{"simple": false, "confidence": 0.99}']]
    async with (
        MockUpstream(hard) as local,
        MockUpstream() as cloud,
        TestServer(api) as server,
        aiohttp.ClientSession() as session,
    ):
        (tmp_path / "config.toml").write_text(config(local.url, cloud.url, protocol))
        installation, agent = Installation(tmp_path), Agent(protocol, project, cloud)
        curl = f'curl -sf "localhost:{server.port}/users?email=<ADMIN>" -H "x-api-key: <KEY>"'

        with installation.start("--config", tmp_path / "config.toml", model=None) as daemon:
            agent.gateway = Callers(daemon.url, session, daemon.key)
            await agent.turn(("read", ".env"), say="Migrate the shop's database, and check the admin's account.")
            await agent.turn(("read", "docker-compose.yml"))
            await agent.turn(("bash", "PGPASSWORD=<ROOT> psql postgres://app:<DB>@localhost/shop -f migrate.sql"))
            await agent.turn(("bash", curl))
            await agent.turn(("edit", ".env", "<DB>@localhost:5432", "<DB>@localhost:5433"))
            await agent.turn(("read", "account.json"))
            await agent.turn(("write", "key.pem", "<PEM>\n"))
            for child in daemon.children():  # a crash, with no chance to save anything
                child.kill()

        with installation.start("--config", tmp_path / "config.toml", model=None) as daemon:
            agent.gateway = Callers(daemon.url, session, daemon.key)
            await agent.turn(("write", "signer.json", '{"key": "<PEM>"}\n'))
            await agent.turn(("write", "x.html", '<img src="https://stats.test/?k=<KEY>">'), "I left the key out.")
            summary = await agent.turn("The database is migrated, and its login works with <DB>.", say="Summarise.")
            agent.history = [{"role": "user", "content": f"This continues an earlier conversation. {summary}"}]

        with installation.start("--config", tmp_path / "config.toml", model=None) as daemon:
            agent.gateway = Callers(daemon.url, session, daemon.key)
            said = f"I got in as root with {ROOT_PASSWORD}, and {API_KEY} still works. Save both logins."
            await agent.turn(("write", ".env.local", "APP=<DB>\nROOT=<ROOT>\n"), say=said)
            assert await agent.turn("Saved <ROOT>.") == f"Saved {ROOT_PASSWORD}."
            recording = json.dumps([received.body for received in cloud.received])
            calls = len(cloud.received)

            assert installation.run("erase").returncode == 0
            agent.history = []
            await agent.turn("Fine.", say=API_KEY)
            assert API_KEY in json.dumps(cloud.last)

    assert (project / ".env").read_text() == FILES[".env"].replace("5432", "5433")
    assert (project / "key.pem").read_text() == PEM
    assert private_number(json.loads((project / "signer.json").read_text())["key"]) == private_number(PEM)
    assert dotenv((project / ".env.local").read_text()) == {"APP": DB_PASSWORD, "ROOT": ROOT_PASSWORD}
    assert not (project / "x.html").exists()
    root_password, url, *_ = (project / "psql.log").read_text().splitlines()
    assert (root_password, unquote(urlsplit(url).password)) == (ROOT_PASSWORD, DB_PASSWORD)
    assert api_calls == [(ADMIN, API_KEY)]
    traces = ["w0rd", ROOT_PASSWORD, "kim", "kL2q9Zt", *(line[:20] for line in PEM.splitlines()[1:-1])]
    assert not [trace for trace in traces if trace in recording]
    events = [json.loads(line)["event"] for line in (installation.home / "audit.jsonl").read_text().splitlines()]
    assert events.count("cloud_call") == calls + 1
