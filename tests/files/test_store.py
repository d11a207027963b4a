import hashlib
import json
import math
import mmap
import os
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from minicpm_runtime.core.errors import ConfigError, ModelFileError
from minicpm_runtime.core.home import api_key, home
from minicpm_runtime.formats.llama import STOP_IDS_KEY
from minicpm_runtime.manifests import DAEMON_DEFAULT, MODELS
from minicpm_runtime.store import digests
from minicpm_runtime.store.store import Store
from support.sight import tiny_pair
from support.standins import tiny_model

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="POSIX file semantics")


def flip_last_byte(path):
    """Keeps the size and puts the mtime back."""
    before = path.stat()
    with path.open("r+b") as stream:
        stream.seek(-1, os.SEEK_END)
        byte = stream.read(1)[0]
        stream.seek(-1, os.SEEK_END)
        stream.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def states(store):
    return {row.name: row.state for row in store.listing() if row.state != "available"}


@contextmanager
def no_room_past(size):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_an_approved_file_stays_in_place_and_survives_removal(store, own_file):
    content = own_file.read_bytes()
    store.approve(own_file, "mine")
    assert Store().ensure("mine").path == own_file
    assert states(store) == {"mine": "approved"}
    assert store.remove("mine") == [own_file]
    assert own_file.read_bytes() == content
    with pytest.raises(ModelFileError, match="not approved"):
        store.ensure("mine")


@posix_only
def test_a_verification_is_remembered(store, own_file):
    if digests.in_memory(own_file):
        pytest.skip("nothing on tmpfs is remembered")
    stages = []
    store.approve(own_file, "mine", progress=lambda stage, *_: stages.append(stage))
    assert stages == ["verify"]
    Store().verify("mine", lambda stage, *_: stages.append(stage))
    assert stages == ["verify"]


def test_a_change_is_noticed_with_the_mtime_put_back_however_soon_it_comes(store, tmp_path):
    path = tiny_model(tmp_path / "m.gguf", layers=1, hidden=32, ffn=32, vocab=300)
    store.approve(path, "mine")
    for _ in range(10):
        flip_last_byte(path)
        with pytest.raises(ModelFileError, match=r"has changed.*approve it again"):
            store.verify("mine")
        flip_last_byte(path)
        store.verify("mine")


def test_a_change_in_the_tick_of_the_last_one_is_noticed(store, tmp_path, monkeypatch):
    exact = digests._Fingerprint.of

    def stamped_by_the_tick(path):  # recent Linux stamps finely enough to hide the race
        fingerprint = exact(path)
        tick = fingerprint.ctime_ns // 10_000_000 * 10_000_000 + 1
        return replace(fingerprint, mtime_ns=tick, ctime_ns=tick)

    monkeypatch.setattr(digests._Fingerprint, "of", stamped_by_the_tick)
    path = tmp_path / "file"
    for number in range(10):
        path.write_bytes(b"0")
        store.digests.sha256(path)
        path.write_bytes(content := str(number).encode())
        assert store.digests.sha256(path) == hashlib.sha256(content).hexdigest()


def test_a_change_through_a_memory_map_that_was_already_open_is_noticed(store, own_file):
    with own_file.open("r+b") as stream, mmap.mmap(stream.fileno(), 0) as mapped:
        mapped[-1] ^= 1
        store.approve(own_file, "mine")
        mapped[-1] ^= 1
        with pytest.raises(ModelFileError, match="has changed"):
            store.verify("mine")


def test_a_file_that_changes_while_it_is_hashed_is_not_approved(store, own_file):
    with pytest.raises(ModelFileError, match="changed while"):
        store.approve(own_file, "mine", progress=lambda *_: flip_last_byte(own_file))
    assert states(store) == {}


@posix_only
def test_a_link_pointed_elsewhere_is_noticed(store, own_file, tmp_path):
    (link := tmp_path / "link.gguf").symlink_to(own_file)
    store.approve(link, "mine")
    link.unlink()
    link.symlink_to(tiny_model(tmp_path / "other.gguf", "Q8_0", seed=1))
    with pytest.raises(ModelFileError, match="has changed"):
        store.verify("mine")


@pytest.mark.parametrize(("damage", "reason"), [(lambda path: os.truncate(path, 999), "cut off"), (os.remove, "read")])
def test_a_damaged_file_is_listed_and_other_models_still_load(store, own_file, tmp_path, damage, reason):
    store.approve(own_file, "mine")
    store.approve(tiny_model(tmp_path / "other.gguf"), "other")
    damage(own_file)
    with pytest.raises(ModelFileError, match=reason):
        store.verify("mine")
    assert store.verify("other")
    assert states(store) == {"mine": "damaged", "other": "approved"}


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__ }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% if %}",
    ],
)
def test_a_hostile_or_broken_template_is_refused_and_the_old_approval_stands(store, own_file, tmp_path, template):
    store.approve(own_file, "mine")
    with pytest.raises(ModelFileError, match="chat template"):
        store.approve(tiny_model(tmp_path / "bad.gguf", template=template), "mine")
    assert store.verify("mine").path == own_file


@pytest.mark.parametrize("name", ["", "../up", "a/b", ".hidden", "x" * 101, "minicpm", "SmolLM2-135M", DAEMON_DEFAULT])
def test_a_bad_or_reserved_name_is_refused(store, own_file, name):
    with pytest.raises(ModelFileError, match="name"):
        store.approve(own_file, name)
    with pytest.raises(ModelFileError, match="Nothing is stored"):
        store.remove(name)


@pytest.mark.parametrize(
    ("key", "value"), [("general.sampling.top_p", 95.0), ("general.sampling.temp", math.inf), (STOP_IDS_KEY, [99_999])]
)
def test_a_files_own_settings_are_held_to_the_ranges_of_a_request(store, tmp_path, key, value):
    with pytest.raises(ModelFileError, match="Convert it again"):
        store.approve(tiny_model(tmp_path / "odd.gguf", metadata={key: value}), "odd")


def test_what_is_not_approved_is_refused_with_the_way_forward(store, own_file):
    with pytest.raises(ModelFileError, match=r"minicpm-runtime approve '.*my model\.gguf' --name"):
        store.ensure(str(own_file))
    with pytest.raises(ModelFileError, match="Did you mean minicpm5-1b@f16 or minicpm5-1b@q8_0 or"):
        store.ensure("minicpm5-1b")
    with pytest.raises(ModelFileError, match="minicpm-runtime pull smollm2-135m"):
        store.verify("smollm2-135m")


def test_the_published_file_from_elsewhere_can_take_its_manifest_name(store, hub, own_file):
    store.approve(own_file, "pinned")
    assert store.pull("pinned").path == own_file
    assert hub.requests == []
    assert store.remove("pinned") == [own_file]
    assert own_file.exists()


def test_a_vision_pair_is_verified_together(store, own_file, tmp_path):
    model, projector = tiny_pair(tmp_path)
    with pytest.raises(ModelFileError, match="not the projector"):
        store.approve(model, "eyes", mmproj=own_file)
    assert store.approve(model, "eyes", mmproj=projector).mmproj == projector
    assert store.role("eyes") == "vision"
    flip_last_byte(projector)
    with pytest.raises(ModelFileError, match=r"mmproj\.gguf has changed"):
        store.verify("eyes")


def test_remove_deletes_only_what_the_store_made(store, make_checkpoint):
    folder, _ = make_checkpoint()
    sources = sorted(folder.iterdir())
    converted = store.approve(folder / "model.safetensors", "tuned").path
    beside = shutil.copy(converted, converted.with_name("quantised.gguf"))
    store.approve(converted, "alias")
    with pytest.raises(ModelFileError, match="First run: minicpm-runtime remove alias"):
        store.remove("tuned")
    store.remove("alias")
    store.remove("tuned")
    assert list(converted.parent.iterdir()) == [beside]
    assert sorted(folder.iterdir()) == sources


@posix_only
@pytest.mark.parametrize("room", [100, 100_000])
def test_a_full_disk_loses_nothing(store, own_file, make_checkpoint, tmp_path, room):
    store.approve(own_file, "mine")
    replacement = make_checkpoint()[0] if room > 100 else tiny_model(tmp_path / "new.gguf")
    with no_room_past(room), pytest.raises(ModelFileError, match=r"too full.*Free some space"):
        store.approve(replacement, "mine")
    assert store.verify("mine").path == own_file
    assert [path.name for path in (home() / "models/mine").iterdir()] == ["record.json"]


def test_concurrent_approvals_all_stand(store, own_file):
    names = [f"m{number % 4}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: Store().approve(own_file, name), names))
    assert states(store) == dict.fromkeys(names, "approved")


def test_a_moved_home_still_works(store, hub, tmp_path):
    store.pull("pinned")
    assert Store(home().rename(tmp_path / "moved")).verify("pinned").path.is_relative_to(tmp_path / "moved")


def test_a_version_1_record_opens_and_others_are_explained(store, own_file):
    file = {"path": str(own_file), "size": own_file.stat().st_size, "sha256": store.digests.sha256(own_file)}
    record = {"version": 1, "files": [file], "profile": {"stop_ids": [7]}, "origin": "0123456789ab"}
    (path := home() / "models/mine/record.json").parent.mkdir(parents=True)
    path.write_text(json.dumps(record))
    assert store.verify("mine").profile.stop_ids == (7,)
    path.write_text(json.dumps({"version": 2}))
    for action in store.verify, store.remove, lambda name: store.approve(own_file, name):
        with pytest.raises(ModelFileError, match="newer release"):
            action("mine")
    for damaged in "{", json.dumps(record | {"files": []}):
        path.write_text(damaged)
        with pytest.raises(ModelFileError, match=r"damaged.*approve it again"):
            store.verify("mine")
    assert store.approve(own_file, "mine")


def test_every_pin_is_complete():
    assert len(MODELS) == 12
    for entry in MODELS.values():
        assert len(bytes.fromhex(entry.revision)) == 20
        assert {len(bytes.fromhex(pin.sha256)) for pin in entry.files} == {32}
        assert bool(entry.profile.stop_ids) == (entry.role in ("text", "vision"))


@posix_only
def test_one_owner_only_key_is_generated_however_many_ask(store):
    with ThreadPoolExecutor(8) as pool:
        (key,) = set(pool.map(lambda _: api_key(), range(8)))
    assert len(key) > 40
    assert [stat.S_IMODE(path.stat().st_mode) for path in (home(), home() / "key")] == [0o700, 0o600]


def test_the_key_comes_from_the_environment_or_a_file_as_people_save_it(store, monkeypatch):
    (home() / "key").write_text("my-key\r\n", encoding="utf-8-sig")
    monkeypatch.setenv("MINICPM_RUNTIME_API_KEY", "")
    assert api_key() == "my-key"
    monkeypatch.setenv("MINICPM_RUNTIME_API_KEY", "other\n")
    assert api_key() == "other"
    monkeypatch.setenv("MINICPM_RUNTIME_API_KEY", "two words")
    with pytest.raises(ConfigError, match="MINICPM_RUNTIME_API_KEY") as refusal:
        api_key()
    assert "two words" not in str(refusal.value)
