"""Real files, a real device, and a hub on loopback."""

import gc
import hashlib
import threading
from itertools import groupby

import huggingface_hub.constants
import pytest

from minicpm_runtime import DeviceError, InvalidRequestError, LoadCancelledError, MiniCPM5ForCausalLM, ModelFileError
from minicpm_runtime.library.device_thread import DeviceThread
from minicpm_runtime.manifests import LIBRARY_DEFAULT, MODELS
from minicpm_runtime.store.store import Store
from minicpm_runtime.worker import loader
from support.hub import running_hub
from support.standins import tiny_model

load, check = MiniCPM5ForCausalLM.from_pretrained, MiniCPM5ForCausalLM.check_availability
FILE = "Tiny-Q4_K_M.gguf"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model") / FILE)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINICPM_RUNTIME_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def hub(path, monkeypatch):
    with running_hub(files={FILE: path.read_bytes()}) as hub:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.url)
        yield hub


@pytest.fixture
def default_on_hub(hub, monkeypatch):
    monkeypatch.setitem(MODELS, LIBRARY_DEFAULT, hub.entry(FILE))


@pytest.fixture
def engine_options(monkeypatch):
    """The options of each engine that gets loaded."""
    seen, real = [], loader.load_local_model
    monkeypatch.setattr(loader, "load_local_model", lambda *arguments: seen.append(arguments[2]) or real(*arguments))
    return seen


def loaded_models():
    thread = DeviceThread.get()
    return thread.call(lambda: len(thread.models)).result()


def stored_bytes(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


def test_a_loaded_model_describes_itself(path):
    with load(path, max_length=512) as model:
        assert (model.context_length, model.generation_config) == (512, {"do_sample": False})
        assert model.device_info().name and not model.lost.done()
        memory = model.memory_stats()
        assert memory.peak_bytes >= memory.held_bytes >= path.stat().st_size / 2
    assert (model.memory_stats().held_bytes, model.memory_stats().peak_bytes) == (0, memory.peak_bytes)
    model.dispose()


def test_the_window_is_clamped_to_what_the_model_has(path):
    with load(str(path), max_length=10**9) as model:
        assert model.context_length == 4096


def test_progress_runs_through_the_statuses_in_the_callers_thread(hub):
    steps = []
    load("any/repo", on_progress=lambda step: steps.append((step, threading.get_ident()))).dispose()
    steps, threads = zip(*steps, strict=True)
    assert set(threads) == {threading.get_ident()}
    statuses = [status for status, _ in groupby(step.status for step in steps)]
    assert statuses == ["init", "config", "support", "tokenizer", "weights", "ready"]
    weights = [step for step in steps if step.status == "weights"]
    assert [step.fraction for step in weights] == sorted(step.fraction for step in weights)
    assert weights[-1].fraction == pytest.approx(1) and weights[-1].loaded == weights[-1].total
    assert {"download", "upload"} <= {step.message for step in weights}


@pytest.mark.parametrize("at", ["init", "support", "download", "upload"])
def test_a_cancelled_load_holds_nothing(hub, at):
    signal, before = threading.Event(), loaded_models()
    with pytest.raises(LoadCancelledError):
        load("any/repo", signal=signal, on_progress=lambda step: at in (step.status, step.message) and signal.set())
    assert loaded_models() <= before
    load("any/repo").dispose()


def test_ctrl_c_during_the_upload_holds_nothing(path):
    def interrupt(step):
        if step.message == "upload":
            raise KeyboardInterrupt

    before = loaded_models()
    with pytest.raises(KeyboardInterrupt):
        load(path, on_progress=interrupt)
    assert loaded_models() <= before


def test_a_model_is_freed_with_its_last_session(path):
    gc.collect()
    before = loaded_models()
    session = load(path).create_session()
    assert loaded_models() == before + 1
    del session
    assert loaded_models() == before


def test_the_default_is_pinned_and_then_loads_offline(hub, default_on_hub, engine_options):
    load().dispose()
    hub.status = 503
    load("test/model", file=FILE).dispose()
    assert [options.checked_shaders for options in engine_options] == [False, False]


@pytest.mark.parametrize("name", [None, "test/model", "URL"])
def test_a_manifest_file_is_held_to_its_pin_however_it_is_named(hub, default_on_hub, name):
    hub.flip_one_byte = True
    with pytest.raises(ModelFileError, match="SHA-256"):
        load(f"{hub.url}/test/model/resolve/main/{FILE}" if name == "URL" else name)


def test_other_files_get_shader_checks_and_no_approval(hub, path, engine_options):
    approved = Store().names()
    for name in ("any/repo", f"{hub.url}/{FILE}", path):
        load(name).dispose()
    assert [options.checked_shaders for options in engine_options] == [True] * 3
    assert Store().names() == approved


def test_sha256_is_enforced(hub, path):
    for name in (path, f"{hub.url}/{FILE}"):
        with pytest.raises(ModelFileError, match="SHA-256"):
            load(name, sha256="0" * 64)
        load(name, sha256=hashlib.sha256(path.read_bytes()).hexdigest()).dispose()


def test_the_revision_and_token_go_to_the_hub_and_the_token_nowhere_else(hub, path, home):
    load("any/repo", file=FILE, revision="v2", access_token="hf_CANARY").dispose()
    assert "v2" in hub.requests[0][0]
    assert {headers["authorization"] for _, headers in hub.requests} == {"Bearer hf_CANARY"}
    with running_hub(files={FILE: path.read_bytes()}) as elsewhere:
        load(f"{elsewhere.url}/{FILE}", access_token="hf_CANARY").dispose()
    assert {headers["authorization"] for _, headers in elsewhere.requests} == {None}
    assert b"CANARY" not in stored_bytes(home)


def test_the_cache_spares_a_second_download_unless_it_is_off(hub, path, home):
    size = path.stat().st_size
    with load("any/repo", cache=False) as model:
        reply = model.create_session().generate([{"role": "user", "content": "Hi"}], max_new_tokens=1).result()
    assert reply.usage.completion_tokens == 1
    assert len(stored_bytes(home)) < size / 2
    load("any/repo").dispose()
    hub.sent = 0
    load("any/repo").dispose()
    assert hub.sent < size / 2


def test_availability_reads_the_header_alone(hub, tmp_path):
    hub.files[FILE] = tiny_model(tmp_path / "large.gguf", types="F32", layers=6).read_bytes()
    hub.drop_at_percent = 50
    assert (check("any/repo").ok, check("any/repo").reason) == (True, None)
    too_small = check("any/repo", gpu_memory_mb=1)
    assert not too_small.ok and "memory" in too_small.reason
    with pytest.raises(DeviceError, match="memory"):
        load("any/repo", gpu_memory_mb=1)


def test_an_unsupported_file_is_refused_before_its_weights_download(hub, tmp_path):
    metadata = {"general.architecture": "mamba"}
    hub.files[FILE] = tiny_model(tmp_path / "other.gguf", types="F32", layers=6, metadata=metadata).read_bytes()
    hub.drop_at_percent = 50
    assert "mamba" in check("any/repo").reason
    with pytest.raises(ModelFileError, match="mamba"):
        load("any/repo")


def test_availability_never_raises(hub, path):
    hub.status = 503
    assert check("any/repo").ok
    assert "No adapter matches" in check("any/repo", adapter="no such GPU").reason
    assert not check(path.with_name("missing.gguf")).ok


def test_wrong_options_are_named(path):
    with pytest.raises(TypeError, match="did you mean 'max_length'"):
        load(path, maxLength=5)
    with pytest.raises(InvalidRequestError, match="max_length"):
        load(path, max_length=0)
