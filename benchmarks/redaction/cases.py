"""Reads the files of model-written cases beside this one.

`## kind` begins a kind and `--` the next case. Each secret stands between « and », `^[` is the escape character, and
`{a32}` is 32 random characters of alphabet `a`; `{p}` is a password, `{g}` a UUID and `{j}` a JWT.
"""

import base64
import random
import re
import string
import uuid
from pathlib import Path

from minicpm_runtime.gateway.redaction.placeholders import PLACEHOLDER

ALNUM = string.ascii_letters + string.digits
ALPHABETS = {
    "a": ALNUM,
    "A": string.ascii_uppercase + string.digits,
    "b": ALNUM + "+/",
    "B": string.ascii_uppercase + "234567",
    "d": string.digits,
    "l": string.ascii_lowercase + string.digits,
    "u": ALNUM + "-_",
    "w": string.ascii_letters,
    "x": "0123456789abcdef",
    "X": "0123456789ABCDEF",
}
WORDS = ("maple", "Otter", "Winter", "copper", "Harbor", "violet", "Tiger", "quartz")
OPERATORS = {"literals": ["bluefin-prod", "天池计划", "Project Nightjar"], "patterns": [r"\bCUST-\d{6}\b"]}


def generated(kind, length, rng):
    if kind == "g":
        return str(uuid.UUID(int=rng.getrandbits(128), version=4))
    if kind == "j":
        parts = (b'{"alg":"HS256"}', b'{"sub":"%d"}' % rng.getrandbits(40), rng.randbytes(32))
        return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)
    if kind == "p":
        first, second, number = *rng.sample(WORDS, 2), rng.randrange(10, 2030)
        chosen = (f"{first}{number}!", f"{first}-{second}-{number}", f"{first}{second}{number}", f"{first}_{number}")
        return rng.choice((*chosen, generated("a", 13, rng) + str(number % 10)))
    return "".join(rng.choices(ALPHABETS[kind], k=int(length)))


def cases(name, seed=0):
    """Yields each case's kind, and its text in pieces of which every second one is a secret."""
    rng = random.Random(seed)
    written = Path(__file__).with_name(f"{name}.txt").read_text("utf-8").replace("^[", "\x1b")
    filled = re.sub(r"\{([a-zA-Z](?=\d)|[gjp])(\d*)\}", lambda slot: generated(*slot.groups(), rng), written)
    for section in f"\n{filled}".split("\n## ")[1:]:
        kind, _, body = section.partition("\n")
        for case in body.split("\n--\n"):
            yield kind, re.split("[«»]", case.rstrip("\n") + "\n")


def left_of(pieces, masked):
    """Returns the secrets of which six characters in a row, or all of a shorter one, can still be read."""
    masked, rest = PLACEHOLDER.sub("\0", masked), "".join(pieces[::2])
    runs = {secret: [secret[start : start + 6] for start in range(max(len(secret) - 5, 1))] for secret in pieces[1::2]}
    return [secret for secret in runs if any(run in masked and run not in rest for run in runs[secret])]
