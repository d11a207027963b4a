"""Turns a file in wgsl/ into the WGSL for one set of parameters.

Lines that start with `#` are Jinja statements. A parameter in capitals also becomes a WGSL constant, and storage
variables are numbered in order, so that the host binds buffers by name.
"""

import re
from dataclasses import dataclass
from importlib.resources import files
from itertools import count
from threading import Lock

import jinja2

STORAGE = re.compile(r"^var<storage, (read|read_write)> (\w+):", re.MULTILINE)

_templates = jinja2.Environment(
    loader=jinja2.FunctionLoader(lambda name: files("minicpm_runtime.wgsl").joinpath(name).read_text("utf-8")),
    line_statement_prefix="#",
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)
_rendering = Lock()  # or threads that want one template would each compile it


@dataclass(frozen=True)
class KernelSource:
    code: str
    bindings: dict[str, bool]  # whether each is written


def render(name: str, parameters: dict[str, object]) -> KernelSource:
    constants = "".join(
        f"const {key} = {value!r}{'f' if isinstance(value, float) else 'u'};\n"
        for key, value in parameters.items()
        if key.isupper()
    )
    with _rendering:
        code = _templates.get_template(f"{name}.wgsl").render(parameters) + constants
    numbers = count()
    return KernelSource(
        STORAGE.sub(lambda found: f"@group(0) @binding({next(numbers)}) {found[0]}", code),
        {variable: access == "read_write" for access, variable in STORAGE.findall(code)},
    )
