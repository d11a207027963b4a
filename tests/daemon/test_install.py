"""What a user installs: the sdist, the wheel and their dependencies."""

import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support.daemon import Installation

ROOT = Path(__file__).parents[2]
LINKED_FOLDERS = ("deploy", "gateway", "manifests", "runtime", "wgsl", "worker")


def source_files():
    """Every file of the product that git does not ignore, committed or not."""
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "minicpm_runtime", *LINKED_FOLDERS]
    names = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return sorted(name for name in names if (ROOT / name).is_file())


def build(kind, project, output):
    code = f"import sys; from setuptools import build_meta; build_meta.build_{kind}(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, output], cwd=project, check=True, capture_output=True)
    [built] = output.iterdir()
    return built


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_every_source_and_data_file_reaches_the_sdist_and_the_wheel_once(tmp_path):
    checkout, sources = tmp_path / "checkout", source_files()
    for name in (*sources, "pyproject.toml", "setup.py", "README.md"):
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, checkout / name)
    if os.name != "nt":  # as scripts/setup leaves it
        for folder in LINKED_FOLDERS:
            (checkout / "minicpm_runtime" / folder).symlink_to(f"../{folder}")

    with tarfile.open(build("sdist", checkout, tmp_path / "sdist")) as sdist:
        names = [member.name.partition("/")[2] for member in sdist if not member.isdir()]
    assert sorted(name for name in names if "/" in name and ".egg-info/" not in name) == sources

    with zipfile.ZipFile(build("wheel", checkout, tmp_path / "wheel")) as wheel:
        installed = sorted(name for name in wheel.namelist() if ".dist-info/" not in name)
    assert installed == sorted(f"minicpm_runtime/{name.removeprefix('minicpm_runtime/')}" for name in sources)


def test_every_dependency_has_an_upper_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for line in chain(project["dependencies"], *project["optional-dependencies"].values()):
        assert {"<", "<=", "=="} & {specifier.operator for specifier in Requirement(line).specifier}, line


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_main_job(tmp_path, source):
    """What is committed is what is installed."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pip = [tmp_path / "venv/bin/python", "-m", "pip", "--quiet"]
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, package], check=True)
        [package] = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-compile", package], check=True)
    [site] = tmp_path.glob("venv/lib/python*/site-packages")
    assert not any((site / name).exists() for name in LINKED_FOLDERS)

    with Installation(tmp_path, tmp_path / "venv/bin/minicpm-runtime").start(model="smollm2-135m") as daemon:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = daemon.ask(10, "smollm2-135m", question, temperature=0, stream=True)
        assert "Paris" in "".join(choice.delta.content or "" for chunk in stream for choice in chunk.choices)
