"""Draws a reply in the terminal as it streams."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines
from rich.spinner import Spinner
from rich.text import Text

from minicpm_runtime.library.events import TurnResult
from minicpm_runtime.library.session import Turn

_LOCAL_MODES = 3  # the index of lflag in termios's list of attributes
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# With HTML on, rich would drop anything that looks like a tag.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])


def printable(text: str) -> str:
    """Removes control characters, so that a reply cannot send escape sequences to the terminal."""
    return _CONTROL.sub("", text)


def show_reply(console: Console, turn: Turn) -> TurnResult:
    """Shows a reply until it ends. Ctrl-C stops it, and keeps the text so far."""
    view = _View()
    try:
        with _without_echo(), Live(view, console=console, transient=True, refresh_per_second=12):
            for event in turn:
                if event.type == "prefill":
                    view.waiting.update(text=Text(f"reading {event.done:,} of {event.total:,} tokens", "dim"))
                elif event.type == "reasoning":
                    view.reasoning += event.text
                elif event.type == "text":
                    view.answer += event.text
    except KeyboardInterrupt:
        turn.cancel()
    result = turn.result()
    for part in _parts(result.message["reasoning_content"], result.message["content"]):
        console.print(part)
    return result


@contextmanager
def _without_echo() -> Iterator[None]:
    """Turns off the terminal's echo, since an echoed key such as "^C" would move the cursor of the live view."""
    if sys.platform == "win32" or not sys.stdin.isatty():
        yield
        return
    import termios

    before, quiet = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    quiet[_LOCAL_MODES] &= ~termios.ECHO
    termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


class _View:
    """Renders the last screenful of a reply, since a terminal cannot redraw what has scrolled away."""

    def __init__(self) -> None:
        self.reasoning = self.answer = ""
        self.waiting = Spinner("dots", style="dim")

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        parts = list(_parts(self.reasoning, self.answer)) or [self.waiting]
        lines = [line for part in parts for line in console.render_lines(part, options, pad=False)]
        yield SegmentLines(lines[-max(console.height - 2, 1) :], new_lines=True)


def _parts(reasoning: str, answer: str) -> Iterator[RenderableType]:
    if reasoning.strip():
        yield Text(printable(reasoning).strip() + "\n", "dim italic")
    if answer.strip():
        markdown = Markdown("", hyperlinks=False)
        markdown.parsed = _PARSER.parse(printable(answer))
        for token in (child for block in markdown.parsed for child in block.children or ()):
            if token.type == "softbreak":  # in a poem or an address, the line breaks are meant
                token.type = "hardbreak"
        yield markdown
