"""What the README, the docs and the example configs name exists: commands, flags, files, links and headings."""

import re
import shlex
from pathlib import Path

import pytest

from minicpm_runtime.runtime.cli import commands

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*"))]
COMMAND = re.compile(r"(?:[`(|/]|^#?) *minicpm-runtime ([a-z][^`)#\n]*)", re.MULTILINE)
PROGRAM = re.compile(r"\b((?:scripts/[\w-]+|benchmarks/[\w/]+\.py))([^`#&\n]*)")
FOLDERS = "gateway|worker|runtime|minicpm_runtime|manifests|tests|deploy|wgsl|examples"
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
FLAGS_GO_TO = {"scripts/bench-gateway": "benchmarks/gateway/measure.py"}

pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def flags_of(words):
    command = commands
    while words and words[0] in getattr(command, "commands", ()):
        command, words = command.commands[words[0]], words[1:]
    assert command is not commands, f"no command {words[0]}"
    return {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pages
def test_commands_and_their_flags_exist(page):
    text = page.read_text("utf-8")
    for line in COMMAND.findall(text):
        assert {*FLAG.findall(line)} <= flags_of(shlex.split(line)), line
    for program, line in PROGRAM.findall(text):
        source = (ROOT / FLAGS_GO_TO.get(program, program)).read_text("utf-8")
        known = flags_of(["start"]) if program == "scripts/start" else {*FLAG.findall(source)}
        assert {*FLAG.findall(line)} <= known, program + line


@pages
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text("utf-8")
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    for path in re.findall(rf"[` ]((?:{FOLDERS})/[\w/.-]*[\w/])", text):
        assert (ROOT / path).exists(), path
