"""Real coding agents, each set up by nothing but `minicpm-runtime connect`, and a cloud model that plays a task."""

import asyncio
import json
import os
import re
import shlex
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from support.upstreams import PATHS, REPLIES, Call, Thought, answer, send_stream, sse

SECRET = "tr0ub4dor-Zq81-plum"
SETTINGS = f"[database]\nhost = localhost\npassword = {SECRET}\nport = 5432\n"
EDITED = f"[database]\nhost = localhost\npassword = {SECRET}\nold_password = {SECRET}\nport = 5432\n"
TASKS = ("In settings.ini, keep a copy of the password as old_password.", "Now read the file again to check it.")
ENDINGS = ["I made the copy.", "The copy is there."]


@dataclass(frozen=True)
class Agent:
    client: str
    program: str
    protocol: str
    path: str
    start: tuple[str, ...]
    resume: tuple[str, ...]
    read: Callable  # the file's path to a tool's name and arguments
    edit: Callable  # the same, with a line and the line to add after it
    detour: tuple  # a call that uses what is particular to this agent
    env: dict = field(default_factory=dict)  # turns off telemetry and updates

    async def run(self, installation, route, project):
        """Gives it each task in turn, in one conversation, and returns what it printed for each."""
        connect = await asyncio.to_thread(installation.run, "connect", self.client, "--model", route)
        assert connect.returncode == 0, connect.stderr
        folders = {name: project.with_name(name.lower()) for name in ("HOME", "TMPDIR")}
        for folder in folders.values():
            folder.mkdir()
        programs = [str(Path(shutil.which(name)).parent) for name in (self.program, "node")]
        env = {"PATH": os.pathsep.join([*programs, os.defpath]), **folders, **self.env}
        return [
            await _shell(f"exec env {connect.stdout.strip()} {shlex.join([*flags, task])}", project, env)
            for flags, task in zip((self.start, self.resume), TASKS, strict=True)
        ]


async def _shell(command, folder, env):
    pipe, nothing = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
    process = await asyncio.create_subprocess_shell(
        command, cwd=folder, env=env, stdin=nothing, stdout=pipe, stderr=pipe
    )
    try:
        output, errors = await asyncio.wait_for(process.communicate(), 240)
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0, (output + errors).decode()
    return output.decode()


def _patch(path, line, added):
    return f"apply_patch <<'END'\n*** Begin Patch\n*** Update File: {path}\n@@\n {line}\n+{added}\n*** End Patch\nEND"


_CLAUDE = ("--print", "--permission-mode", "acceptEdits")
_CODEX = ("-c", "check_for_update_on_startup=false", "exec", "--skip-git-repo-check")
AGENTS = [
    Agent(
        "claude-code",
        "claude",
        "anthropic_messages",
        "/v1/messages",
        _CLAUDE,
        (*_CLAUDE, "--continue"),
        lambda path: ("Read", {"file_path": path}),
        lambda path, line, added: ("Edit", {"file_path": path, "old_string": line, "new_string": f"{line}\n{added}"}),
        ("ToolSearch", {"query": "select:NotebookEdit"}),
        {"DISABLE_TELEMETRY": "1", "DISABLE_AUTOUPDATER": "1"},
    ),
    Agent(
        "codex",
        "codex",
        "openai_responses",
        "/v1/responses",
        (*_CODEX, "--sandbox", "workspace-write"),
        (*_CODEX, "--sandbox", "workspace-write", "resume", "--last"),
        lambda path: ("exec_command", {"cmd": f"cat {path}"}),
        lambda path, line, added: ("exec_command", {"cmd": _patch(path, line, added)}),
        ("goals__get_goal", {}),
    ),
    Agent(
        "opencode",
        "opencode",
        "openai_chat",
        "/v1/chat/completions",
        ("run",),
        ("run", "--continue"),
        lambda path: ("read", {"filePath": path}),
        lambda path, line, added: ("edit", {"filePath": path, "oldString": line, "newString": f"{line}\n{added}"}),
        ("todowrite", {"todos": []}),
        {"OPENCODE_DISABLE_AUTOUPDATE": "1", "OPENCODE_DISABLE_MODELS_FETCH": "1"},
    ),
]


class PlayedTask:
    """A MockUpstream's handler. It knows the password only as a tool's result shows it, masked or not."""

    def __init__(self, agent, file):
        self.turns = []
        self._replies = self._play(agent, str(file))

    async def __call__(self, request, body):
        if not body.get("tools"):  # a side request, such as one for a title
            return await answer(["Settings"])(request, body)
        self.turns.append(body)
        frames = b"".join(sse(REPLIES[PATHS[request.path]](next(self._replies))[1]))
        # Agents merge the messages and items that share an id.
        return await send_stream(request, [re.sub(rb'"(msg|item)_(?!id")', rb"\g<0>%d_" % len(self.turns), frames)])

    def _play(self, agent, path):
        yield [Thought("The file comes first."), "I will read it.", _call(*agent.read(path))]
        line = re.search(r"password = [^\s\\]+", json.dumps(self.turns[-1]))[0]
        yield [Thought("One more line will do."), _call(*agent.edit(path, line, f"old_{line}"))]
        yield [ENDINGS[0]]
        yield [_call(*agent.read(path)), _call(*agent.detour)]
        yield [Thought("Both lines are there."), ENDINGS[1]]


def _call(name, arguments):
    return Call("call_0", name, json.dumps(arguments))  # the same id each time, as some servers give
