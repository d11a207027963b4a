import os
import shutil
from pathlib import Path

import platformdirs
import pytest

from minicpm_runtime.manifests import MODELS
from minicpm_runtime.store.store import Store

OPTIONAL_PACKAGES = {"torch", "transformers", "av", "pi_heif", "pypdfium2"}
# The privacy model is a download of 2.8 GB, so only a test whose config names it gets it.
os.environ["MINICPM_RUNTIME_REDACTION_MODEL"] = "none"


def skip_without_optional_package():
    """Skips a test that needs a package of the `reference` or `media` extras, which not every platform can install."""
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL_PACKAGES:
            raise
        pytest.skip(f"{error.name} is not installed; see docs/install.md")


pytest_runtest_setup = pytest_runtest_call = pytest.hookimpl(wrapper=True)(skip_without_optional_package)


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """No test touches the state of whoever runs it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINICPM_RUNTIME_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("MINICPM_RUNTIME_BACKEND", "webgpu")  # an installed llama-server must not answer for our kernels
        patch.delenv("MINICPM_RUNTIME_API_KEY", raising=False)
        yield


@pytest.fixture(scope="session")
def model_cache():
    """A home that keeps downloaded models between runs."""
    return platformdirs.user_cache_path("minicpm-runtime-tests", ensure_exists=True)


@pytest.fixture(scope="session")
def smollm2_135m(model_cache):
    """The path of the converted GGUF file."""
    return Store(model_cache).pull("smollm2-135m").path


@pytest.fixture(scope="session")
def smollm2_1_7b(model_cache):
    """A download of 3.4 GB: for slow tests only."""
    return Store(model_cache).pull("smollm2-1.7b").path


@pytest.fixture(scope="session")
def smollm2_135m_checkpoint():
    """The folder of the published checkpoint, for transformers."""
    from huggingface_hub import hf_hub_download

    entry = MODELS["smollm2-135m"]
    paths = [hf_hub_download(entry.repo, pin.name, revision=entry.revision) for pin in entry.files]
    return Path(paths[0]).parent


@pytest.fixture(scope="session")
def matrix_adapter():
    """The adapter on Dawn. Without matrix cores the test is skipped, unless CI has set up a driver that has them."""
    from minicpm_runtime.core.engine_options import EngineOptions
    from minicpm_runtime.worker.gpu.hardware import Hardware

    adapter = Hardware.detect(EngineOptions()).adapter
    if not adapter.matrix_cores:
        (pytest.fail if os.environ.get("REQUIRE_MATRIX_CORES") else pytest.skip)(adapter.info.describe())
    return adapter


@pytest.fixture(scope="session")
def llama_cpp():
    """Finds one of llama.cpp's programs on PATH, and skips the test without it."""
    return lambda program: shutil.which(program) or pytest.skip(f"{program} is not on PATH")
