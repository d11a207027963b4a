"""Files and commands that hold a password, each with an independent writer and parser."""

import ast
import csv
import io
import json
import re
import shlex
import subprocess
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape, quoteattr

import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from dotenv import dotenv_values

from minicpm_runtime.core.conversation import Message, Text, ToolCall, ToolResult


def private_key_pem():
    key = ec.derive_private_key(0xC0FFEE << 200, ec.SECP256R1())
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(*form).decode()


def private_number(pem):
    return serialization.load_pem_private_key(pem.encode(), None).private_numbers().private_value


def sh(script):
    return subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout


def dotenv(text):
    return dotenv_values(stream=io.StringIO(text))


def _from_json(text):
    return json.loads(text)["password"]


def _from_yaml(text):
    return str(yaml.safe_load(text)["password"])


def _from_python(text):
    return ast.literal_eval(text.partition("=")[2].strip())


def _from_url(url):
    return unquote(urlsplit(url).password)


# How real programs write a password into each file.
SOURCES = {
    "config.json": lambda value: json.dumps({"password": value}, indent=2).replace("&", "\\u0026"),
    "config.yaml": lambda value: yaml.safe_dump({"password": value}),
    "config.xml": lambda value: f"<db><password>{escape(value)}</password></db>",
    "web.xml": lambda value: f"<db password={quoteattr(value, {chr(34): '&quot;'})}/>",
    "settings.py": lambda value: f"password = {value!r}\n",
    "env.sh": lambda value: "export PASSWORD='" + value.replace("'", "'\\''") + "'\n",
    ".env": lambda value: f"DATABASE_URL=postgres://app:{quote(value, safe='')}@db.test:5432/app\n",
    "docker-compose.yml": lambda value: yaml.safe_dump({"password": value.replace("$", "$$")}),
}


def reading(path, content, call_id="call_read"):
    """The two turns in which an agent reads a file."""
    call = ToolCall(call_id, "read", json.dumps({"path": path}))
    return [Message("assistant", [call]), Message("tool", [ToolResult(call_id, [Text(content)])])]


@dataclass
class Destination:
    """What a model writes, with MASK for the placeholder: a file, or with no path a shell command."""

    path: str | None
    template: str
    parse: Callable[[str], str]
    takes_any_value: bool = True

    def arguments(self, placeholder):
        text = self.template.replace("MASK", placeholder)
        return {"path": self.path, "content": text} if self.path else {"command": text}

    def value_in(self, arguments):
        return self.parse(arguments["content" if self.path else "command"])


DESTINATIONS = [
    Destination("out.json", '{"note": "it\'s", "password": "MASK"}', _from_json),
    Destination("out.json", '{"body": "{\\"password\\": \\"MASK\\"}"}', lambda t: _from_json(json.loads(t)["body"])),
    Destination("out.yaml", "# it's\npassword: MASK\nport: 1\n", _from_yaml),
    Destination("out.yaml", "password: 'MASK'\n", _from_yaml),
    Destination("out.yaml", 'password: "MASK"  # rotated\n', _from_yaml),
    Destination("out.yaml", "password: |-\n  MASK\n", _from_yaml),
    Destination("out.yaml", "{password: MASK}\n", _from_yaml, False),
    Destination("compose.yaml", "password: MASK\n", lambda text: _from_yaml(text).replace("$$", "$")),
    Destination("out.xml", "<db><password>MASK</password></db>", lambda text: ElementTree.fromstring(text)[0].text),
    Destination("out.xml", '<db\n  password="MASK"/>', lambda text: ElementTree.fromstring(text).get("password")),
    Destination("out.toml", 'password = "MASK"\n', lambda text: tomllib.loads(text)["password"]),
    Destination("out.toml", "password = 'MASK'\n", lambda text: tomllib.loads(text)["password"], False),
    Destination("out.csv", "kim,MASK,1\n", lambda text: next(csv.reader(io.StringIO(text)))[1]),
    Destination("out.py", 'password = "MASK"\n', _from_python),
    Destination("out.py", "# don't\npassword = 'MASK'\n", _from_python),
    Destination("out.py", 'password = """MASK"""\n', _from_python),
    Destination("out.py", 'password = r"MASK"\n', _from_python, False),
    Destination(".env.local", "A=1\nPASSWORD=MASK\n", lambda text: dotenv(text)["PASSWORD"], False),
    Destination(".env.local", "PASSWORD=MASK\n", lambda text: sh(f'{text}printf %s "$PASSWORD"'), False),
    Destination(".env.local", 'PASSWORD="MASK"\n', lambda text: dotenv(text)["PASSWORD"], False),
    Destination(".env.local", "URL=redis://:MASK@localhost:6379\n", lambda text: _from_url(dotenv(text)["URL"])),
    Destination("Dockerfile.dev", "RUN printf %s MASK\n", lambda text: sh(text.removeprefix("RUN "))),
    Destination("Makefile", "all:\n\tprintf %s MASK\n", lambda text: sh(text.partition("\t")[2].replace("$$", "$"))),
    Destination("ci.yml", "run: |\n  printf %s MASK\n", lambda text: sh(yaml.safe_load(text)["run"])),
    Destination("ci.yml", "run: printf %s MASK\n", lambda text: sh(yaml.safe_load(text)["run"]), False),
    Destination("package.json", '{"db": "printf %s MASK"}', lambda text: sh(json.loads(text)["db"])),
    Destination("app.properties", "pw=MASK", lambda text: re.sub(r"\\(.)", r"\1", text.removeprefix("pw="))),
    Destination(".pgpass", "*:*:*:app:MASK", lambda text: re.sub(r"\\(.)", r"\1", re.split(r"(?<!\\):", text)[4])),
    Destination(None, "printf %s MASK", sh),
    Destination(None, "printf %s 'MASK'", sh),
    Destination(None, "printf 'MASK'", sh),
    Destination(None, 'echo "MASK"', lambda command: sh(command)[:-1], False),
    Destination(None, 'printf %s "$(printf %s "MASK")"', sh, False),
    Destination(None, "echo X | sed 's/X/MASK/'", lambda command: sh(command)[:-1], False),
    Destination(None, "PW=MASK sh -c 'printf %s \"$PW\"'", sh),
    Destination(None, "sh -c 'printf %s \"MASK\"'", sh),
    Destination(None, 'printf %s \'{"password": "MASK"}\'', lambda command: _from_json(sh(command))),
    Destination(None, 'cat <<EOF\n{"password": "MASK"}\nEOF', lambda command: _from_json(sh(command))),
    Destination(None, 'cat <<\'EOF\'\n{"password": "MASK"}\nEOF', lambda command: _from_json(sh(command))),
    Destination(None, "psql postgres://app:MASK@localhost/app", lambda command: _from_url(shlex.split(command)[1])),
    Destination(
        None,
        "curl 'localhost:3000/users?q=MASK&page=2'",
        lambda command: parse_qs(shlex.split(command)[1].partition("?")[2])["q"][0],
    ),
    Destination(
        None, 'curl "${API}/users?q=MASK"', lambda command: parse_qs(shlex.split(command)[1].partition("?")[2])["q"][0]
    ),
    Destination(None, 'curl -d "q=MASK" localhost:3000', lambda command: parse_qs(shlex.split(command)[2])["q"][0]),
]
