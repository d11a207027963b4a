"""The flags that several commands share."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import click
from click import IntRange, option

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.core.home import default_config_path

PATH = click.Path(path_type=Path, readable=False)  # the code that opens it reports any error
POSITIVE = IntRange(min=1)


def name(text: str) -> str:
    """Refuses an empty value, as an unset shell variable gives, which would otherwise pick the default unnoticed."""
    if not text.strip() or not text.isprintable():
        raise click.BadParameter("it is empty, or holds a control character")
    return text


def config_of_init() -> Path | None:
    """Returns the home folder's config, if it has one."""
    with suppress(ConfigError):  # each command reports an unusable home folder in its own way
        if (path := default_config_path()).exists():
            return path
    return None


NAME = click.types.convert_type(name)

config_flag = option(
    "--config",
    type=PATH,
    default=config_of_init,
    show_default="the one that `init` wrote",
    help="A TOML file of clients, targets and routes.",
)
model_flag = option("--model", type=NAME, help="A text model to serve; `models` lists them.")
host_flag = option("--host", default="127.0.0.1", help="The address to listen on.")
port_flag = option("--port", "-p", type=IntRange(0, 65535), default=4000, help="0 picks a free one.")
adapter_flag = option("--adapter", type=NAME, help="The GPU to use: its index, or part of its name.")
memory_flag = option("--gpu-memory-mb", type=POSITIVE, help="The memory that the workers may use in all, on each GPU.")
json_flag = option("--json", "as_json", is_flag=True, help="Print JSON.")


def refuse_repeats(command: click.Command, arguments: list[str], parent: click.Context) -> None:
    """Refuses a flag that takes one value and is given twice. Left alone, click would use the last."""
    _, _, given = command.make_parser(click.Context(command, parent, **command.context_settings)).parse_args(
        [*arguments]
    )
    for flag, times in Counter(given).items():
        if times > 1 and not flag.multiple:
            raise click.UsageError(f"{'/'.join(flag.opts + flag.secondary_opts)} is given {times} times; give it once")
