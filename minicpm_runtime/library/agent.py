"""An agent: a model, its tools and a conversation that it keeps for the caller."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, Unpack, runtime_checkable

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.errors import UnavailableError
from minicpm_runtime.library.agent_loop import Run, RunOptions, SessionLike, check_run_options
from minicpm_runtime.library.disposable import Disposable
from minicpm_runtime.library.errors import BusyError
from minicpm_runtime.library.session import Turn
from minicpm_runtime.library.signals import Signal
from minicpm_runtime.library.tools import tools_by_name


@runtime_checkable
class ModelLike(Protocol):
    def create_session(self) -> Any: ...


class Agent(Disposable):
    """Runs a model until it answers, calling the tools that it asks for. Any turn option applies to every run."""

    def __init__(
        self,
        model: ModelLike | SessionLike,
        instructions: str | None = None,
        *,
        messages: Iterable[JsonObject] = (),
        **options: Unpack[RunOptions],
    ) -> None:
        check_run_options(options)
        if not isinstance(model, ModelLike) and not hasattr(model, "generate"):
            raise TypeError(f"model must be a loaded model or a session, not {type(model).__name__}")
        self._tools = tools_by_name(options.pop("tools", ()) or ())
        self._options = options
        self._messages = list(messages)
        system = {"role": "system", "content": instructions}
        if instructions and self._messages[:1] != [system]:
            self._messages.insert(0, system)
        self._own_session = model.create_session() if isinstance(model, ModelLike) else None
        self.session: Any = model if self._own_session is None else self._own_session
        self._run: Run | None = None
        self._priming: tuple[Turn, Signal] | None = None
        self._disposed = False

    @property
    def running(self) -> bool:
        return self._run is not None and self._run.running

    @property
    def messages(self) -> list[JsonObject]:
        """The conversation, system prompt first. Edit it between runs."""
        if self._run:
            self._run._is_finished()  # a cancelled run adds its last messages here
        return self._messages

    @messages.setter
    def messages(self, messages: Sequence[JsonObject]) -> None:
        self._require_idle()
        self._messages = list(messages)

    def prime(self) -> Turn:
        """Starts the prefill of the instructions, tools and conversation. The next run waits for it; you may too."""
        self._require_idle()
        self._stop_priming()
        signal = Signal()
        turn: Turn = self.session.generate(
            [*self._messages, {"role": "user", "content": ""}],  # templates need a user's turn to render
            tools=[tool.definition for tool in self._tools.values()],
            enable_thinking=self._options.get("enable_thinking"),
            max_new_tokens=1,
            signal=signal,
        )
        self._priming = turn, signal
        return turn

    def run(self, input: str | JsonObject, **options: Unpack[RunOptions]) -> Run:
        """Sends text or a whole message. The options, tools and signal add to the agent's own."""
        self._require_idle()
        message = {"role": "user", "content": input} if isinstance(input, str) else input
        if not isinstance(message, dict):
            raise TypeError(f"a run takes text or one message as a dict, not {type(input).__name__}")
        merged = self._options | options
        merged["tools"] = (self._tools | tools_by_name(options.get("tools") or ())).values()
        merged["signal"] = Signal(self._options.get("signal"), options.get("signal"))
        self._run = Run(self.session, self._messages, [message], merged, self._priming)
        self._priming = None
        return self._run

    def reset(self) -> None:
        """Clears the conversation, except for the system prompt."""
        self._require_idle()
        self._messages[:] = [message for message in self._messages[:1] if message.get("role") == "system"]

    def dispose(self) -> None:
        """Cancels any run, and frees the session if the agent created it."""
        self._disposed = True
        self._stop_priming()
        if self._run:
            self._run.cancel()
        session, self._own_session = self._own_session, None
        if dispose := getattr(session, "dispose", None):
            dispose()

    def _require_idle(self) -> None:
        if self._disposed:
            raise UnavailableError("this agent has been disposed")
        if self.running:
            raise BusyError("this agent is in a run; wait for its result or cancel it first")

    def _stop_priming(self) -> None:
        if self._priming:
            self._priming[1].set()
