"""The flags that several commands share."""

from pathlib import Path

import click
from click import IntRange, option

PATH = click.Path(path_type=Path, readable=False)  # whoever opens it says what is wrong with it
POSITIVE = IntRange(min=1)

config_flag = option("--config", type=PATH, help="A TOML file of clients, targets and routes.")
model_flag = option("--model", help="A text model to serve; `models` lists them.")
host_flag = option("--host", default="127.0.0.1", help="The address to listen on.")
port_flag = option("--port", "-p", type=IntRange(0, 65535), default=4000, help="0 picks a free one.")
adapter_flag = option("--adapter", help="The GPU to use: its index, or part of its name.")
memory_flag = option("--gpu-memory-mb", type=POSITIVE, help="The memory that the workers may use in all, on each GPU.")
json_flag = option("--json", "as_json", is_flag=True, help="Print JSON.")
