import subprocess
import sys
from pathlib import Path

import pytest

from support.daemon import Installation

ROOT = Path(__file__).parents[2]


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
    assert not any((site / name).exists() for name in ("gateway", "manifests", "runtime", "wgsl", "worker"))

    with Installation(tmp_path, tmp_path / "venv/bin/minicpm-runtime").start(model="smollm2-135m") as daemon:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = daemon.ask(10, "smollm2-135m", question, temperature=0, stream=True)
        assert "Paris" in "".join(choice.delta.content or "" for chunk in stream for choice in chunk.choices)
