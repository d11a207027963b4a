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

from support.upstreams import Call, Thought, chat_reply, refusal, send_stream, sse

SECRET = "tr0ub4dor-Zq81-plum"
SETTINGS = f"[database]\nhost = localhost\npassword = {SECRET}\nport = 5432\n"
EDITED = f"[database]\nhost = localhost\npassword = {SECRET}\nold_password = {SECRET}\nport = 5432\n"
TASKS = ("In settings.ini, keep a copy of the password as old_password.", "Now read the file again to check it.")
ENDINGS = ["I made the copy.", "The copy is there."]
WINDOW = 32_768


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

    async def run(self, installation, route, project, status=0):
        """Gives it each task in turn, in one conversation, and returns what it printed for each."""
        connect = await asyncio.to_thread(installation.run, "connect", self.client, "--model", route)
        assert connect.returncode == 0, connect.stderr
        folders = {name: project.with_name(name.lower()) for name in ("HOME", "TMPDIR")}
        for folder in folders.values():
            folder.mkdir()
        programs = [str(Path(shutil.which(name)).parent) for name in (self.program, "node")]
        env = {"PATH": os.pathsep.join([*programs, os.defpath]), **folders, **self.env}
        return [
            await run_shell(f"exec env {connect.stdout.strip()} {shlex.join([*flags, task])}", project, env, status)
            for flags, task in zip((self.start, self.resume), TASKS, strict=True)
        ]


async def run_shell(command, folder, env, status=0, seconds=240):
    pipe, nothing = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
    process = await asyncio.create_subprocess_shell(
        command, cwd=folder, env=env, stdin=nothing, stdout=pipe, stderr=pipe
    )
    try:
        output, errors = await asyncio.wait_for(process.communicate(), seconds)
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode in (0, status), (output + errors).decode()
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
    """The model of a StrictProvider. It knows the password only as a tool's result shows it, masked or not."""

    def __init__(self, agent, file):
        self.turns = []
        self._replies = self._play(agent, str(file))

    def __call__(self, body):
        if not body.get("tools"):  # a side request, such as one for a title
            return ["Settings"]
        self.turns.append(body)
        return next(self._replies)

    def _play(self, agent, path):
        yield [Thought("The file comes first."), "I will read it.", _call(*agent.read(path))]
        line = re.search(r"password = [^\s\\]+", json.dumps(self.turns[-1]))[0]
        yield [Thought("One more line will do."), _call(*agent.edit(path, line, f"old_{line}"))]
        yield [ENDINGS[0]]
        yield [_call(*agent.read(path)), _call(*agent.detour)]
        yield [Thought("Both lines are there."), ENDINGS[1]]


class LongTask:
    """A MockUpstream's handler with a real window, in which a digit is a token. It has the agent read past that."""

    def __init__(self, agent, folder):
        self.summaries = 0
        self._replies = self._play(agent, folder)

    async def __call__(self, request, body):
        text = json.dumps(body)
        digits = sum(map(str.isdigit, text))
        tokens = (len(text) - digits) // 5 + digits
        if tokens > WINDOW:
            error = {"message": f"prompt is too long: {tokens} tokens > {WINDOW} maximum"}
            return await refusal(400, {"error": error})(request, body)
        wants_summary = re.search(r"(create|provide|write)[^\"]{0,60}summary", json.dumps(body["messages"][-2:]), re.I)
        self.summaries += bool(wants_summary)
        parts = next(self._replies) if body.get("tools") and not wants_summary else ["<summary>Logs read.</summary>"]
        *frames, usage, done = chat_reply(parts)[1]
        usage["usage"] |= {"prompt_tokens": tokens, "total_tokens": tokens}
        return await send_stream(request, sse([*frames, usage, done]))

    def _play(self, agent, folder):
        for number in range(24):
            log = folder / f"{number}.log"
            log.write_text(f"{number:040}\n" * 30)
            yield [_call(*agent.read(str(log)))]
        yield from ([ending] for ending in ENDINGS)


def _call(name, arguments):
    return Call("call_0", name, json.dumps(arguments))  # the same id each time, as some servers give
