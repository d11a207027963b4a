"""Replaces cffi's parsing of wgpu's type names with a look-up, which takes most of a second off each start.

For every type name that wgpu first uses, cffi parses all of the header's typedefs again. Nearly all those names are a
typedef, or a pointer to or an array of one, which can simply be looked up.
"""

import re
from typing import Any

from cffi import model
from wgpu.backends.wgpu_native._ffi import ffi

SIMPLE_TYPE = re.compile(r"(WGPU\w+) *(\*|\[\]|) *")

parse_slowly = ffi._parser.parse_type


def parse_quickly(declaration: str) -> Any:
    found = SIMPLE_TYPE.fullmatch(declaration)
    if not found:
        return parse_slowly(declaration)
    named, _ = ffi._parser._declarations[f"typedef {found[1]}"]
    return {"": named, "*": model.PointerType(named), "[]": model.ArrayType(named, None)}[found[2]]


def install() -> None:
    ffi._parser.parse_type = parse_quickly
