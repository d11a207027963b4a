import hashlib
import json
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.core.home import home
from minicpm_runtime.manifests import MODELS
from minicpm_runtime.store import download
from minicpm_runtime.store.download import NetworkError
from minicpm_runtime.store.locate import locate
from minicpm_runtime.store.store import Store
from support.hub import running_hub
from support.standins import tiny_model


def listed(store):
    return {row.name: (row.state, row.size) for row in store.listing() if row.state != "available"}


def break_off_at_60_percent(store, hub):
    hub.drop_at_percent = 60
    with pytest.raises(NetworkError, match="resumes"):
        store.pull("pinned")
    hub.drop_at_percent = None


def publish(hub, folder):
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_download_resumes_after_a_restart_and_then_works_offline(store, hub):
    data = hub.files["model.gguf"]
    break_off_at_60_percent(store, hub)
    assert listed(store) == {"pinned": ("partial", len(data) * 60 // 100)}
    with pytest.raises(ModelFileError, match="not stored yet"):
        store.verify("pinned")

    reports = []
    assert Store().ensure("pinned", lambda *report: reports.append(report)).path.read_bytes() == data
    assert hub.sent == len(data)
    assert reports[0][1] > len(data) * 0.6
    assert ("download", len(data), len(data)) in reports

    hub.requests.clear()
    assert Store().ensure("pinned") == Store().pull("pinned")
    assert hub.requests == []


def test_a_flaky_connection_is_retried_while_it_makes_progress(store, hub):
    hub.bytes_per_request = 200_000
    assert store.pull("pinned").path.read_bytes() == hub.files["model.gguf"]


def test_a_host_that_ignores_ranges_gets_a_clean_restart(store, hub):
    break_off_at_60_percent(store, hub)
    hub.ignore_range = True
    assert store.pull("pinned").path.read_bytes() == hub.files["model.gguf"]


@pytest.mark.parametrize("reason", ["SHA-256", "offered"])
def test_other_bytes_than_the_pinned_ones_are_refused_and_not_kept(store, hub, reason):
    hub.flip_one_byte = reason == "SHA-256"
    hub.files["model.gguf"] += b"" if hub.flip_one_byte else b"extra"
    with pytest.raises(ModelFileError, match=reason):
        store.ensure("pinned")
    assert listed(store) == {}


def test_a_login_page_in_the_hubs_place_costs_no_progress(store, hub):
    break_off_at_60_percent(store, hub)
    before = store.listing()
    hub.files["model.gguf"], hub.ignore_range = b"<html>Log in to use this network</html>", True
    with pytest.raises(ModelFileError, match="login page"):
        store.pull("pinned")
    assert store.listing() == before


@pytest.mark.parametrize(("scheme", "advice"), [("socks5", "Check the connection"), ("socks", "socks5://")])
def test_a_socks_proxy_is_used_or_explained(store, hub, monkeypatch, scheme, advice):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "no_proxy"):
            monkeypatch.setenv(name, "")
        monkeypatch.setenv("all_proxy", f"{scheme}://me:CANARY@127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setattr(download, "get_session", download.httpx.Client)
        with pytest.raises(NetworkError, match=advice) as refusal:
            store.pull("pinned")
    assert "CANARY" not in str(refusal.value) and not hub.requests


def test_a_partial_download_can_be_removed(store, hub):
    break_off_at_60_percent(store, hub)
    store.remove("pinned")
    assert not (home() / "models/pinned").exists()


def test_a_corrupt_stored_file_is_refused_until_pull_replaces_it(store, hub):
    path = store.pull("pinned").path
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(ModelFileError, match=r"corrupt.*minicpm-runtime pull pinned"):
        store.ensure("pinned")
    assert store.pull("pinned").path.read_bytes() == hub.files["model.gguf"]


def test_a_new_pin_replaces_the_stored_file(store, hub, tmp_path):
    old = store.pull("pinned").path
    hub.files["model.gguf"] = tiny_model(tmp_path / "new.gguf").read_bytes()
    MODELS["pinned"] = hub.entry("model.gguf")
    assert store.ensure("pinned").path.read_bytes() == hub.files["model.gguf"]
    assert not old.exists()


def test_concurrent_pulls_download_once(store, hub):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: Store().pull("pinned").path, range(4)))) == 1
    assert hub.sent == len(hub.files["model.gguf"])


def test_too_little_space_is_refused_before_the_download(store, hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(ModelFileError, match="too full"):
        store.pull("pinned")
    assert hub.sent == 0


@pytest.mark.parametrize("cancellation", [KeyboardInterrupt(), TimeoutError()])
def test_an_exception_from_the_callback_cancels(store, hub, cancellation):
    def cancel(*report):
        raise cancellation

    with pytest.raises(type(cancellation)):
        store.pull("pinned", cancel)
    assert listed(store)["pinned"][0] == "partial"
    assert store.pull("pinned").path.read_bytes() == hub.files["model.gguf"]


def test_a_pulled_checkpoint_leaves_only_its_conversion(store, hub, make_checkpoint):
    publish(hub, make_checkpoint(shard_size="1MB")[0])
    MODELS["pinned"] = hub.entry(*hub.files)
    path = store.pull("pinned").path
    assert {each.name for each in path.parent.iterdir()} == {path.name, "record.json"}


def test_the_token_goes_to_the_hub_alone_and_is_never_stored(store, hub):
    with running_hub(files=hub.files) as elsewhere:
        hub.redirect_to = elsewhere.url
        store.pull("pinned")
        locate("test/other", token="hf_CANARY2").fetch()
        locate(f"{elsewhere.url}/model.gguf?signature=CANARY3", token="hf_CANARY2").fetch()
    assert {headers["Authorization"] for _, headers in hub.requests} == {"Bearer hf_CANARY", "Bearer hf_CANARY2"}
    assert {headers["Authorization"] for _, headers in elsewhere.requests} == {None}
    for path in home().rglob("*"):
        assert "CANARY" not in path.name
        assert path.is_dir() or b"CANARY" not in path.read_bytes()


def test_a_manifest_file_is_held_to_its_pin_however_it_is_named(store, hub):
    sources = [
        locate("pinned"),
        locate("Test/Model", file="model.gguf", revision="main"),
        locate(f"{hub.url}/test/model/blob/main/model.gguf?download=true"),
    ]
    hub.flip_one_byte = True
    for source in sources:
        assert source.trusted
        with pytest.raises(ModelFileError, match="SHA-256"):
            source.fetch()
    hub.flip_one_byte = False
    path = sources[0].fetch()
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    with pytest.raises(ModelFileError, match="corrupt"):
        locate(path).fetch()
    assert locate("openbmb/MiniCPM5-2B-GGUF").name == "minicpm5-2b@q4_k_m"


@pytest.mark.parametrize("spelling", ["test/other", "{}/model.gguf"])
def test_what_the_library_fetches_is_cached_and_kept_current_but_never_approved(store, hub, tmp_path, spelling):
    source = locate(name := spelling.format(hub.url))
    assert source.header().tensors["output.weight"].type == "Q8_0"
    assert not source.trusted
    path = source.fetch()
    assert path.read_bytes() == hub.files["model.gguf"]
    ((cached, (state, _)),) = listed(store).items()
    assert state == "cached"
    with pytest.raises(ModelFileError, match="not approved"):
        store.ensure(cached)

    hub.status = 503
    assert locate(name).fetch() == path
    hub.status = None
    hub.files["model.gguf"] = tiny_model(tmp_path / "new.gguf").read_bytes()
    assert locate(name).header().tensors["output.weight"].type == "F32"
    assert locate(name).fetch().read_bytes() == hub.files["model.gguf"]
    store.remove(cached)
    assert listed(store) == {}


def test_sha256_is_enforced_for_every_kind_of_source(store, hub, own_file):
    for source in own_file, "pinned", "test/other", f"{hub.url}/model.gguf":
        assert locate(source, sha256=hashlib.sha256(own_file.read_bytes()).hexdigest().upper()).fetch()
        with pytest.raises(ModelFileError, match="SHA-256"):
            locate(source, sha256="0" * 64).fetch()


def test_a_throw_away_folder_leaves_the_store_empty(store, hub, tmp_path):
    for source in "pinned", "test/other":
        assert locate(source).fetch(folder=tmp_path / "scratch").is_relative_to(tmp_path / "scratch")
    assert list(home().iterdir()) == []


def test_an_unsupported_model_is_refused_before_its_weights_are_stored(store, hub, tmp_path, make_checkpoint):
    hub.files["model.gguf"] = tiny_model(tmp_path / "x.gguf", metadata={"general.architecture": "phi3"}).read_bytes()
    with pytest.raises(ModelFileError, match="phi3"):
        locate("test/other").fetch(lambda stage, *_: pytest.fail(stage))
    publish(hub, make_checkpoint()[0])
    assert locate("test/other").fetch().exists()
    hub.files["config.json"] = b'{"model_type": "phi3"}'
    hub.sent = 0
    with pytest.raises(ModelFileError, match="phi3"):
        locate("test/other").fetch()
    assert hub.sent == len(hub.files["config.json"])


def test_no_quantisation_is_picked_from_several_but_the_default(store, hub):
    hub.files = {"m-Q8_0.gguf": hub.files["model.gguf"], "m-F16.gguf": b""}
    with pytest.raises(ModelFileError, match=r"file=. It has: m-Q8_0\.gguf, m-F16\.gguf"):
        locate("test/other").fetch()
    hub.files["m-q4_k_m.gguf"] = hub.files["m-Q8_0.gguf"]
    locate("test/other").fetch()
    assert hub.requests[-1][0].endswith("m-q4_k_m.gguf")


@pytest.mark.parametrize("source", ["", "a b", "x/y/z", "missing.gguf", "~nobody9/x", "http://", "http://[x"])
def test_a_source_that_names_nothing_is_refused_without_a_request(store, hub, source):
    with pytest.raises(ModelFileError):
        locate(source)
    assert hub.requests == []


def command(*arguments):
    program = Path(sys.executable).with_name("minicpm-runtime")
    return subprocess.run([program, *arguments], capture_output=True, text=True)


def test_the_command_explains_a_refused_download(store, hub):
    hub.status = 403
    refused = command("pull", "minicpm5-1b@f16")
    assert refused.returncode != 0
    assert "HTTP 403" in refused.stderr
    assert "scripts/start --model smollm2-135m\n" in refused.stderr
    assert "Traceback" not in refused.stderr


def test_the_commands_approve_list_and_remove(store, own_file):
    assert "--model mine" in command("approve", own_file, "--name", "mine").stdout
    assert json.loads(command("models", "--json").stdout)[-1]["path"] == str(own_file)
    assert "left in place" in command("remove", "mine").stdout
    assert [line.split()[0] for line in command("models").stdout.splitlines()] == ["NAME", *MODELS]
    assert command("key").stdout == (home() / "key").read_text()


def test_a_path_in_any_script_is_printed_whole_and_one_in_none_is_refused(store, own_file, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # as for a pipe on Windows
    path = own_file.rename(own_file.with_name("模型 é.gguf"))
    assert str(path) in command("approve", path, "--name", "mine").stdout
    assert "is not UTF-8" in command("approve", b"caf\xe9.gguf", "--name", "other").stderr
