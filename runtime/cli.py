"""The `minicpm-runtime` command."""

import sys
from typing import Annotated

import typer

from minicpm_runtime.errors import MiniCPMError
from minicpm_runtime.runtime import daemon_commands, model_commands
from minicpm_runtime.runtime.bench.command import bench
from minicpm_runtime.runtime.chat import chat
from minicpm_runtime.runtime.evaluation.command import evaluate
from minicpm_runtime.runtime.setup_commands import connect, doctor, service

# Typer's own tracebacks can print local variables, and so keys.
app = typer.Typer(
    no_args_is_help=True, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)
for command in (*daemon_commands.COMMANDS, *model_commands.COMMANDS, chat, connect, doctor, bench):
    app.command()(command)
app.command("eval")(evaluate)
app.command(context_settings={"ignore_unknown_options": True})(service)


def show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"minicpm-runtime {version('minicpm-runtime')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", "-V", callback=show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A private local model for agents: MiniCPM on any GPU through WebGPU."""


def main() -> None:
    try:
        app(prog_name="minicpm-runtime")
    except (MiniCPMError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
