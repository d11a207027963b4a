"""`redact` against a running daemon: with the patterns alone, and with the published privacy model."""

import pytest

from minicpm_runtime.gateway.redaction.placeholders import PLACEHOLDER
from minicpm_runtime.manifests import DETECTOR_DEFAULT
from minicpm_runtime.store.store import Store
from support.daemon import Installation
from support.upstreams import MockUpstream

CONFIG = """
[redaction]
model = "{model}"
[llm_clients]
own = {{format = "openai_chat", base_url = "{url}/v1", trusted = true}}
cloud = {{format = "openai_chat", base_url = "{url}/v1"}}
[targets]
small = {{id = "small", llm_client = "own"}}
strong = {{id = "strong", llm_client = "cloud"}}
[routes.private]
id = "private"
type = "capability_router"
policy = "cloud_redacted"
text_target = "small"
strong_target = "strong"
"""


@pytest.fixture
async def config(tmp_path):
    async with MockUpstream() as upstream:

        def write(model):
            (path := tmp_path / "routes.toml").write_text(CONFIG.format(model=model, url=upstream.url))
            return path

        yield write


def labels(text):
    return PLACEHOLDER.sub(lambda mask: f"<{mask[0][2:].partition('_')[0]}>", text)


def test_a_file_is_printed_as_the_cloud_would_see_it(tmp_path, config):
    installation, notes, wide = Installation(tmp_path), tmp_path / "notes.txt", tmp_path / "wide.txt"
    notes.write_text("\ufeffDB_PASSWORD=hunter22x\n你好 kim@example.test", "utf-8")
    wide.write_text("DB_PASSWORD=hunter22x", "utf-16")
    assert "no daemon is running" in installation.run("redact", notes).stderr
    with installation.start("--config", config("none"), model=None):
        shown, refused = installation.run("redact", notes), installation.run("redact", wide)
    assert labels(shown.stdout) == "DB_PASSWORD=<SECRET>\n你好 <EMAIL>"
    assert shown.stderr.strip() == "Masked: 1 assignment, 1 email."
    assert refused.returncode == 1 and "wide.txt is not UTF-8" in refused.stderr


@pytest.mark.slow
def test_the_published_model_masks_a_name_an_address_and_a_password(tmp_path, config, model_cache):
    installation = Installation(tmp_path).with_model("filter", Store(model_cache).pull(DETECTOR_DEFAULT).path)
    (notes := tmp_path / "notes.txt").write_text(
        "Maria Keller lives at 42 Elm Street, Leeds. I rotated it to Winter_253."
    )
    with installation.start("--config", config("filter"), model=None):
        assert (
            labels(installation.run("redact", notes).stdout) == "<PERSON> lives at <ADDRESS>. I rotated it to <SECRET>."
        )
