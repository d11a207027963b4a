"""The `minicpm-runtime` command."""

import io
import sys

import click

from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.runtime.bench.command import bench
from minicpm_runtime.runtime.calibration.command import calibrate
from minicpm_runtime.runtime.commands import daemon, models, privacy, setup
from minicpm_runtime.runtime.commands.chat import chat
from minicpm_runtime.runtime.commands.flags import refuse_repeats
from minicpm_runtime.runtime.evaluation.command import evaluate
from minicpm_runtime.runtime.first_run.command import init


class StrictGroup(click.Group):
    """A group whose commands refuse repeated flags."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            refuse_repeats(command, arguments, ctx)
        return name, command, arguments


@click.group(
    cls=StrictGroup,
    commands=[
        *daemon.COMMANDS,
        *models.COMMANDS,
        *privacy.COMMANDS,
        *setup.COMMANDS,
        init,
        chat,
        bench,
        evaluate,
        calibrate,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 120},
)
@click.version_option(None, "--version", "-V", package_name="minicpm-runtime", message="%(prog)s %(version)s")
def commands() -> None:
    """A private local model for agents: MiniCPM on any GPU through WebGPU."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows a pipe would get a code page, in which most paths fail
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    for word in sys.argv[1:]:
        if word.encode(errors="replace").decode() != word:
            sys.exit(f"error: {word!a} is not UTF-8; rename or retype it")
    try:
        commands(prog_name="minicpm-runtime", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)  # as a shell reports Ctrl-C
    except (MiniCPMError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
