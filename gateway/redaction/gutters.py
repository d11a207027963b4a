"""What an editor, grep or a diff puts before each line, and so between a name and a value on the next one."""

import re

from minicpm_runtime.gateway.patterns import compile_pattern

_NUMBER = r"(?: {0,8}\d{1,6}(?:\t|→|: |\| )|[\w./-]{0,200}[./][A-Za-z]\w{0,40}[:-]\d{1,6}[:-])"
LINE_NUMBER = re.compile(rf'(?<![^\n\x01"]){_NUMBER}'.encode())  # a first line may open a JSON string
# What shows that a text has gutters, and then each gutter.
_FORMS = (
    (compile_pattern(rf"\n{_NUMBER}"), LINE_NUMBER),
    (compile_pattern(r"(?:@@|\*\*\* Add File:)[^\n]*\n[ +-]"), re.compile(rb"(?<=\n)[+-]")),
)


def without_gutters(text: bytes) -> bytes | None:
    """Spaces take their place, so that no offset changes. None if there are no gutters."""
    bare = text
    for sign, gutter in _FORMS:
        if sign.search(bare):
            bare = gutter.sub(lambda found: b" " * len(found[0]), bare)
    return None if bare is text else bare
