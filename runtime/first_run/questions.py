"""Asks for whatever the flags of `init` left out."""

from collections.abc import Iterable, Mapping

import click
from prompt_toolkit import prompt
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.validation import Validator

from minicpm_runtime.gateway.config.reader import is_name
from minicpm_runtime.runtime.terminal.columns import columns


def choose(question: str, options: Mapping[str, str], default: str | None = None) -> str:
    """Shows the options with their descriptions, and takes a number or a name."""
    by_answer = {str(number): name for number, name in enumerate(options, 1)}
    rows = [(number, name, options[name]) for number, name in by_answer.items()]
    click.echo("\n".join(["", question, *(f"  {line}" for line in columns(rows))]))
    by_answer |= {name: name for name in options}

    def read(answer: str) -> str:
        if (name := by_answer.get(answer.strip().lower())) is None:
            raise click.BadParameter(f"type a number from 1 to {len(options)}, or a name")
        return name

    chosen: str = click.prompt("Choice", default, value_proc=read)
    return chosen


def ask(question: str, completions: Iterable[str] = ()) -> str:
    """Asks for a line of text, which Tab completes."""
    not_blank = Validator.from_callable(lambda text: is_name(text.strip()), "Type an answer, or Ctrl-C to leave")
    completer = WordCompleter(sorted(completions), sentence=True, match_middle=True)
    try:
        typed = prompt(
            f"{question}: ",
            completer=completer,
            validator=not_blank,
            complete_while_typing=False,
            validate_while_typing=False,
        )
    except EOFError:
        raise click.Abort from None
    return typed.strip()
