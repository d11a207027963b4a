"""Reports the progress of downloading, verifying, converting and loading a model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

# Called with a stage (a key of _LABELS), the bytes done and the total. Raise to cancel.
Progress = Callable[[str, int, int], None]

_LABELS = {
    "wait": "Waiting for another command",
    "download": "Downloading",
    "verify": "Verifying",
    "convert": "Converting",
    "upload": "Loading onto the GPU",
}


def no_progress(stage: str, done: int, total: int) -> None:
    pass


@contextmanager
def terminal_progress() -> Iterator[Progress]:
    """Shows progress on stderr: a bar on a terminal, and otherwise one line for each stage."""
    with ExitStack() as stack:
        display = cache(lambda: stack.enter_context(_display()))
        yield lambda stage, done, total: display()(stage, done, total)


@contextmanager
def _display() -> Iterator[Progress]:
    from rich import console  # slow to import, and most starts report no progress
    from rich import progress as rich

    stderr = console.Console(stderr=True)
    columns = rich.BarColumn(), rich.DownloadColumn(), rich.TransferSpeedColumn(), rich.TimeRemainingColumn()
    bar = rich.Progress("{task.description}", *columns, console=stderr, transient=True, redirect_stdout=False)
    task = bar.add_task("")
    seen: list[str] = []

    def show(stage: str, done: int, total: int) -> None:
        if stage not in seen[-1:]:
            bar.reset(task, description=_LABELS[stage], completed=done)
            if stderr.is_terminal:
                bar.start()
            elif stage not in seen:
                stderr.print(f"{_LABELS[stage]}...")
            seen.append(stage)
        bar.update(task, completed=done, total=total or None)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
