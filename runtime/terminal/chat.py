"""The terminal chat with its slash commands, and the single answer that `chat` gives in a pipe."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings
from rich.console import Console
from rich.table import Table

import minicpm_runtime
from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.errors import ContextOverflowError, InvalidRequestError, MiniCPMError
from minicpm_runtime.core.instance import RouteSummary, find_route, running_daemon
from minicpm_runtime.gateway.policy.verdict import LOOSEST, Policy, strictest
from minicpm_runtime.library.events import Routing, TurnResult
from minicpm_runtime.library.options import TurnOptions, build_request
from minicpm_runtime.library.session import Session
from minicpm_runtime.manifests import DAEMON_DEFAULT, LIBRARY_DEFAULT
from minicpm_runtime.runtime.terminal.reply_view import printable, show_reply
from minicpm_runtime.store.progress import terminal_progress
from minicpm_runtime.store.store import Store

HELP = {
    "/think on|off|auto": "Think before answering, or not, or let the model decide",
    "/system TEXT": "Set the system prompt",
    "/retry": "Answer the last message again",
    "/undo": "Take back the last message and its answer",
    "/clear": "Start again, with the same system prompt",
    "/save FILE": "Write the conversation to a new JSON file",
    "/load FILE": "Go on from a saved conversation",
    "/help": "Show this",
    "/exit": "Leave, as Ctrl-D does",
    "Alt-Enter": "Start a new line",
    "Ctrl-C": "Stop the reply",
}
FINISH_NOTES = {
    "cancelled": "stopped",
    "max_new_tokens": "cut off at --max-tokens",
    "context": "the window is full",
    "repetition": "cut off, as it kept repeating itself",
}


class SavedChat(msgspec.Struct):
    """The file that /save writes. Version 1 was the bare list of messages, with no policy."""

    version: Literal[2]
    policy: Policy
    messages: list[JsonObject]


def open_model(
    name: str | None,
) -> "tuple[minicpm_runtime.DaemonModel | minicpm_runtime.MiniCPM5ForCausalLM, str, RouteSummary | None]":
    """Returns the model, a line that describes it, and its route if it is the daemon's."""
    if (daemon := running_daemon()) and (route := find_route(daemon.routes, name)):
        return minicpm_runtime.DaemonModel(route.id), f"{route}. Through the daemon at {daemon.url}", route
    name = name or next(filter(Store().is_stored, (LIBRARY_DEFAULT, DAEMON_DEFAULT)), LIBRARY_DEFAULT)
    with terminal_progress() as draw:
        local = minicpm_runtime.MiniCPM5ForCausalLM.from_pretrained(
            name, on_progress=lambda step: step.total and draw(step.message or "", step.loaded or 0, step.total)
        )
    adapter = local.device_info()
    warning = " (software rendering, so it is slow)" if adapter.software else ""
    return local, f"{Path(name).name} on {adapter.name}{warning}. Nothing leaves this machine.", None


def answer_once(model: str | None, history: list[JsonObject], prompt: str, options: TurnOptions) -> None:
    """Answers one prompt. Only the answer goes to standard output, so that it can be piped."""
    if not prompt:
        raise InvalidRequestError("there is nothing to answer; give a prompt, or run this in a terminal")
    opened, description, route = open_model(model)
    explain = route is not None and (route.policy != "local_only" or sys.stderr.isatty())
    if explain:
        print(description, file=sys.stderr)
    turn = opened.create_session().generate([*history, {"role": "user", "content": prompt}], **options)
    for event in turn:
        if event.type == "text":
            print(printable(event.text) if sys.stdout.isatty() else event.text, end="", flush=True)
    print(flush=True)
    if explain and (routing := turn.result().routing):
        print(describe_routing(routing), file=sys.stderr)
    if limit := turn.result().limit:
        print(f"The reply is not whole: {FINISH_NOTES[limit]}.", file=sys.stderr)


def describe_routing(routing: Routing) -> str:
    masked = ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in routing.redactions.items())
    return printable(f"Answered by {routing.model} ({routing.rationale})." + (f" Masked: {masked}." if masked else ""))


class Chat:
    """An interactive conversation. Like a stored response, it never moves to a route with a looser policy."""

    def __init__(
        self,
        session: Session,
        history: list[JsonObject],
        options: TurnOptions,
        window: int | None,
        route: RouteSummary | None = None,
    ) -> None:
        self._route = route
        self._model = route.id if route else None  # what the session's requests name, whatever that comes to mean
        self._history_policy = LOOSEST  # the strictest that the conversation has been under
        self._session = session
        self._history = history
        self._options = options
        self._window = window
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._commands: dict[str, Callable[[str], object]] = {
            "/think": self._think,
            "/system": self._system,
            "/retry": lambda _: self._ask(self._last_question()),
            "/undo": self._undo,
            "/clear": self._clear,
            "/save": self._save,
            "/load": self._load,
            "/help": self._help,
            "/exit": lambda _: sys.exit(),
        }

    def run(self, description: str) -> None:
        self._console.print(description, style="bold")
        self._note("/help lists the commands. Ctrl-D leaves.")
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
        completer = WordCompleter(list(self._commands), sentence=True)
        editor: PromptSession[str] = PromptSession(
            [("bold ansicyan", "> ")], completer=completer, key_bindings=keys, reserve_space_for_menu=0
        )
        while True:
            try:
                self._handle_line(editor.prompt().strip())
            except EOFError:
                return
            except KeyboardInterrupt:
                continue
            except ContextOverflowError as error:
                self._note(f"{error}. Send less, or make room with /undo or /clear.", "red")
            except (MiniCPMError, OSError) as error:
                self._note(str(error), "red")

    def _handle_line(self, line: str) -> None:
        word, _, rest = line.partition(" ")
        if word in self._commands:
            self._commands[word](rest.strip())
        elif line.startswith("/") and line[1:].isalpha():  # a path, or more words, make it a message
            raise InvalidRequestError(f"There is no command {line}; /help lists them.")
        elif line:
            self._ask([*self._history, {"role": "user", "content": line}])

    def _ask(self, history: list[JsonObject]) -> None:
        policy = self._check_route(self._history_policy)
        result = show_reply(self._console, self._session.generate(history, **self._options))
        self._history_policy = policy
        self._history = [*history, result.message]
        if self._route and result.routing:
            self._console.print(describe_routing(result.routing), style="dim")
        self._note(self._summary(result))

    def _check_route(self, history_policy: Policy) -> Policy:
        """Returns the route's policy as it is now, since a reload can change it. Raises if that is too loose."""
        if self._route is None:
            return "local_only"
        daemon = running_daemon()
        route = (daemon and find_route(daemon.routes, self._model)) or self._route
        if route != self._route:
            self._route = route
            raise InvalidRequestError(f"Nothing was sent, since the route has changed. It is now {route}.")
        if strictest(history_policy, route.policy) != route.policy:
            raise InvalidRequestError(
                f"This conversation was held under the policy {history_policy}, so it cannot go on with {route}. "
                "Use a stricter route, or start again with /clear."
            )
        return route.policy

    def _summary(self, result: TurnResult) -> str:
        usage, facts = result.usage, [FINISH_NOTES.get(result.limit or result.finish_reason)]
        if usage.completion_tokens:
            facts.append(f"{usage.completion_tokens:,} tokens at {result.timings.tokens_per_second:,.1f} a second")
            used = usage.prompt_tokens + usage.completion_tokens
            facts.append(f"{used:,} of {self._window:,} in the window" if self._window else None)
        return " · ".join(filter(None, facts))

    def _note(self, text: str, style: str = "dim") -> None:
        self._console.print(printable(text) + "\n", style=style)

    def _last_question(self) -> list[JsonObject]:
        """Returns the history up to the user's last message."""
        for index in reversed(range(len(self._history))):
            if self._history[index]["role"] == "user":
                return self._history[: index + 1]
        raise InvalidRequestError("Nothing has been said yet.")

    def _think(self, choice: str) -> None:
        choices = {"on": True, "off": False, "auto": None}
        if choice not in choices:
            raise InvalidRequestError("Say /think on, /think off or /think auto.")
        self._options["enable_thinking"] = choices[choice]
        self._note(f"Thinking is {choice}.")

    def _system(self, text: str) -> None:
        rest = self._history[len(self._system_prompt()) :]
        self._history = [{"role": "system", "content": text}, *rest] if text else rest
        self._note("The system prompt is set." if text else "There is no system prompt now.")

    def _system_prompt(self) -> list[JsonObject]:
        return [message for message in self._history[:1] if message["role"] == "system"]

    def _undo(self, _: str) -> None:
        self._history = self._last_question()[:-1]
        self._note("The last message is taken back.")

    def _clear(self, _: str) -> None:
        self._history, self._history_policy = self._system_prompt(), LOOSEST
        self._note("The conversation is cleared.")

    def _save(self, name: str) -> None:
        path = _named_file(name)
        try:
            path.touch(mode=0o600, exist_ok=False)
        except FileExistsError:
            raise InvalidRequestError(f"{path} exists; choose another name.") from None
        path.write_bytes(msgspec.json.format(msgspec.json.encode(SavedChat(2, self._history_policy, self._history))))
        self._note(f"Saved {len(self._history)} messages to {path}.")

    def _load(self, name: str) -> None:
        path = _named_file(name)
        try:
            loaded = msgspec.convert(json.loads(path.read_bytes()), SavedChat | list[JsonObject])
            saved = loaded if isinstance(loaded, SavedChat) else SavedChat(2, LOOSEST, loaded)
            build_request(saved.messages, [], {})
        except (ValueError, RecursionError, InvalidRequestError) as error:
            raise InvalidRequestError(
                f"{path} is not a saved conversation or a JSON list of messages: {error}"
            ) from None
        self._check_route(saved.policy)
        self._history, self._history_policy = saved.messages, saved.policy
        self._note(f"Loaded {len(saved.messages)} messages.")

    def _help(self, _: str) -> None:
        table = Table.grid(padding=(0, 3))
        for row in HELP.items():
            table.add_row(*row)
        self._console.print(table, "")


def _named_file(name: str) -> Path:
    if not name:
        raise InvalidRequestError("Name a file after the command.")
    return Path(name.strip("'\"")).expanduser()
