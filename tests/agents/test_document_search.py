"""LangChain and LlamaIndex, unmodified, search a folder with real models, and nothing leaves the machine."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from minicpm_runtime.manifests import EMBEDDING_DEFAULT
from minicpm_runtime.store.store import Store
from support.daemon import Installation

pytestmark = pytest.mark.slow

PACKAGES = [
    "langchain-openai>=1.8,<2",
    "llama-index-core>=0.14,<0.15",
    "llama-index-embeddings-openai>=0.8,<0.9",
    "llama-index-llms-openai-like>=0.8,<0.9",
]
NOTES = {
    "boiler.txt": "The boiler was last serviced in March.",
    "garden.txt": "The tomatoes need water every second evening.",
    "travel.txt": "Our train to Lyon leaves from platform nine.",
}


@pytest.fixture(scope="module")
def python(model_cache):
    """An environment of their own, since the frameworks pin other versions of the SDKs."""
    folder = model_cache / "document-search"
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    python = folder / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES], check=True)
    return python


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, smollm2_135m):
    installation = Installation(tmp_path_factory.mktemp("search"), HF_HUB_OFFLINE="1").with_model("smol", smollm2_135m)
    Store(installation.home).pull(EMBEDDING_DEFAULT)
    with installation.start(model="smol") as running:
        yield running


@pytest.mark.parametrize("framework", ["langchain", "llamaindex"])
def test_a_folder_is_indexed_and_a_question_answered(python, daemon, tmp_path, framework):
    for name, text in NOTES.items():
        (tmp_path / name).write_text(text)
    script, question = Path(__file__).with_name("document_search.py"), "In which month was the heating last serviced?"
    command = [python, script, framework, f"{daemon.url}/v1", daemon.key, tmp_path, question]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    source, answer = json.loads(done.stdout)
    assert source == "boiler.txt" and "March" in answer
    rows = daemon.get("/v1/activity")[1]["requests"]
    assert {row["operation"] for row in rows} == {"embed", "answer"} and not any(row["sent_to"] for row in rows)
