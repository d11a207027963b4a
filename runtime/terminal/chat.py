"""The prompt and its commands, and the single answer for pipes."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings
from rich.console import Console
from rich.table import Table

import minicpm_runtime
from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.errors import ContextOverflowError, InvalidRequestError, MiniCPMError
from minicpm_runtime.core.instance import running_daemon
from minicpm_runtime.library.errors import UnknownRouteError
from minicpm_runtime.library.events import TurnResult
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
ENDINGS = {
    "cancelled": "stopped",
    "max_new_tokens": "cut off at --max-tokens",
    "context": "the window is full",
    "repetition": "cut off, as it kept repeating itself",
}


def open_model(name: str | None) -> "tuple[minicpm_runtime.DaemonModel | minicpm_runtime.MiniCPM5ForCausalLM, str]":
    """The model, and words for it. Only a model loaded here imports the GPU driver."""
    if running_daemon():
        with suppress(UnknownRouteError):
            remote = minicpm_runtime.DaemonModel(name)
            return remote, f"{remote.route}, through the daemon at {remote.url}"
    name = name or next(filter(Store().is_stored, (LIBRARY_DEFAULT, DAEMON_DEFAULT)), LIBRARY_DEFAULT)
    with terminal_progress() as draw:
        local = minicpm_runtime.MiniCPM5ForCausalLM.from_pretrained(
            name, on_progress=lambda step: step.total and draw(step.message or "", step.loaded or 0, step.total)
        )
    adapter = local.device_info()
    warning = " (software rendering, so it is slow)" if adapter.software else ""
    return local, f"{Path(name).name} on {adapter.name}{warning}"


def answer_once(model: str | None, history: list[JsonObject], prompt: str, options: TurnOptions) -> None:
    """Only the answer goes to standard output, for pipes."""
    if not prompt:
        raise InvalidRequestError("there is nothing to answer; give a prompt, or run this in a terminal")
    turn = open_model(model)[0].create_session().generate([*history, {"role": "user", "content": prompt}], **options)
    for event in turn:
        if event.type == "text":
            print(printable(event.text) if sys.stdout.isatty() else event.text, end="", flush=True)
    print(flush=True)
    if limit := turn.result().limit:
        print(f"The reply is not whole: {ENDINGS[limit]}.", file=sys.stderr)


class Chat:
    def __init__(self, session: Session, history: list[JsonObject], options: TurnOptions, window: int | None) -> None:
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
                self._obey(editor.prompt().strip())
            except EOFError:
                return
            except KeyboardInterrupt:
                continue
            except ContextOverflowError as error:
                self._note(f"{error}. Send less, or make room with /undo or /clear.", "red")
            except (MiniCPMError, OSError) as error:
                self._note(str(error), "red")

    def _obey(self, line: str) -> None:
        word, _, rest = line.partition(" ")
        if word in self._commands:
            self._commands[word](rest.strip())
        elif line.startswith("/") and line[1:].isalpha():  # a path, or more words, make it a message
            raise InvalidRequestError(f"There is no command {line}; /help lists them.")
        elif line:
            self._ask([*self._history, {"role": "user", "content": line}])

    def _ask(self, history: list[JsonObject]) -> None:
        result = show_reply(self._console, self._session.generate(history, **self._options))
        self._history = [*history, result.message]
        self._note(self._summary(result))

    def _summary(self, result: TurnResult) -> str:
        usage, facts = result.usage, [ENDINGS.get(result.limit or result.finish_reason)]
        if usage.completion_tokens:
            facts.append(f"{usage.completion_tokens:,} tokens at {result.timings.tokens_per_second:,.1f} a second")
            used = usage.prompt_tokens + usage.completion_tokens
            facts.append(f"{used:,} of {self._window:,} in the window" if self._window else None)
        return " · ".join(filter(None, facts))

    def _note(self, text: str, style: str = "dim") -> None:
        self._console.print(printable(text) + "\n", style=style)

    def _last_question(self) -> list[JsonObject]:
        """The history up to the last thing that the user said."""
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
        self._history = self._system_prompt()
        self._note("The conversation is cleared.")

    def _save(self, name: str) -> None:
        path = _named_file(name)
        try:
            path.touch(mode=0o600, exist_ok=False)
        except FileExistsError:
            raise InvalidRequestError(f"{path} exists; choose another name.") from None
        path.write_text(json.dumps(self._history, ensure_ascii=False, indent=2) + "\n", encoding="utf-8")
        self._note(f"Saved {len(self._history)} messages to {path}.")

    def _load(self, name: str) -> None:
        path = _named_file(name)
        try:
            history = msgspec.convert(json.loads(path.read_bytes()), list[JsonObject])
            build_request(history, [], {})
        except (ValueError, RecursionError, InvalidRequestError) as error:
            raise InvalidRequestError(f"{path} is not a JSON list of messages: {error}") from None
        self._history = history
        self._note(f"Loaded {len(history)} messages.")

    def _help(self, _: str) -> None:
        table = Table.grid(padding=(0, 3))
        for row in HELP.items():
            table.add_row(*row)
        self._console.print(table, "")


def _named_file(name: str) -> Path:
    if not name:
        raise InvalidRequestError("Name a file after the command.")
    return Path(name.strip("'\"")).expanduser()
