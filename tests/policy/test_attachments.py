"""Documents are read as text, and an earlier screenshot does not keep a redacted conversation from the cloud."""

import json
import subprocess

import pytest

from minicpm_runtime.core.conversation import media_in
from minicpm_runtime.gateway import documents
from support.documents import PICTURE, attaching, docx, paragraph, pdf, table, words, zipped
from support.gateway import CHAT, MESSAGES, RESPONSES, greeting
from support.policy import ALLOWED, LOCAL_ONLY, PNG, REDACTED, body_of, rated, who, words_of
from support.upstreams import FORMATS

EMAIL = "ada.lovelace@example.test"
NOTE = f"Write to {EMAIL} today"
FILES = {
    "a.md": NOTE.encode(),
    "a.csv": f"task,due\r\n{NOTE},1\r\n".encode("utf-16"),
    "a.docx": docx(paragraph("Write to ada.love", "lace@example.test today")),  # Word splits text anywhere
    "a.pdf": pdf(words(NOTE)),
}
EYES = 'vision_target = "eyes"'


@pytest.fixture(autouse=True)
def needs_pdfium():
    pytest.importorskip("pypdfium2")


async def read_locally(gateway, local, *file):
    reply = await gateway.post(CHAT, attaching(CHAT, "local", *file))
    assert reply.status == 200, reply.text
    return words_of(local.last("answer"))


@pytest.mark.parametrize("name", FILES)
async def test_a_document_is_redacted_as_text_on_every_protocol(gateway, local, cloud, name):
    local.rating = rated(False)
    for protocol in FORMATS:
        assert who(await gateway.post(protocol, attaching(protocol, REDACTED, FILES[name], name))) == "strong"
        sent = json.dumps(cloud.last)
        assert all(said in sent for said in (name, "Write to ", " today"))
        assert "lovelace" not in sent and "base64" not in sent
    assert NOTE in await read_locally(gateway, local, FILES[name], name)


async def test_tables_tracked_changes_and_form_fields_are_read(gateway, local):
    changes = "<w:p><w:ins><w:r><w:t>new</w:t></w:r></w:ins><w:del><w:r><w:delText>old</w:delText></w:r></w:del></w:p>"
    text = await read_locally(gateway, local, docx(paragraph("Staff") + table(["name", "pin"], ["Zoë", "1"]) + changes))
    assert "Staff\n| name | pin |\n| Zoë | 1 |\nnew\n" in text
    assert "filled in" in await read_locally(gateway, local, pdf(words("Name:"), field="filled in"))


async def test_a_picture_for_a_cover_is_marked(gateway, local):
    text = await read_locally(gateway, local, pdf(PICTURE, "", *[words("prose")] * 10))
    assert "[Page 1]\n(This page is a picture" in text and "[Page 12]\nprose" in text


async def test_the_model_is_told_of_pictures_that_it_does_not_see(gateway, local):
    figure, logo = (PICTURE.replace("600 0 0 800", f"{side} 0 0 {side}") for side in (300, 40))
    text = await read_locally(gateway, local, pdf(figure + words("See the chart"), logo + words("The end")))
    assert "See the chart\n(This page also has pictures" in text and "The end\n</document>" in text


@pytest.mark.parametrize("provider", ["gemini", "deepseek", "groq"])
async def test_a_provider_that_takes_no_files_gets_the_text(serve, cloud, provider):
    gateway = await serve(client=f'provider = "{provider}"')
    for protocol in FORMATS:
        assert (await gateway.post(protocol, attaching(protocol, "plain", FILES["a.pdf"]))).status == 200
        assert NOTE in json.dumps(cloud.last) and "file_data" not in json.dumps(cloud.last)


@pytest.mark.parametrize("protocol", FORMATS)
async def test_the_user_can_go_on_after_a_screenshot_that_no_model_could_see(serve, local, cloud, protocol):
    body, local.rating = body_of(protocol, REDACTED, image=True), rated(False)
    blind, seeing = await serve(), await serve(EYES)
    assert (await blind.post(protocol, body)).status == 400
    (body.get("messages") or body["input"]).append({"role": "user", "content": "It shows a stack trace."})
    assert who(await blind.post(protocol, body)) == "strong"
    assert "[An earlier image is not shown.]" in json.dumps(cloud.last) and PNG not in json.dumps(cloud.last)
    assert who(await seeing.post(protocol, body)) == "eyes"


async def test_scans_go_to_vision(serve, eyes, cloud):
    gateway = await serve(EYES)
    for scan in pdf(PICTURE), pdf(PICTURE + words("Scanned by an app")), pdf(words("Cover"), PICTURE):
        assert who(await gateway.post(CHAT, attaching(CHAT, REDACTED, scan))) == "eyes"
        assert [media.kind for media in media_in(eyes.last("answer"))] == ["document"]
    assert not cloud.received


async def test_a_plain_cloud_route_keeps_what_the_provider_reads_itself(gateway, cloud):
    for protocol, name, as_file in (CHAT, "a.md", True), (MESSAGES, "a.pdf", True), (RESPONSES, "a.md", False):
        await gateway.post(protocol, attaching(protocol, "plain", FILES[name], name))
        assert ("file_data" in json.dumps(cloud.last), NOTE in json.dumps(cloud.last)) == (as_file, not as_file)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", "Zoë;1".encode("cp1252"), "is not UTF-8"),
        ("a.pdf", FILES["a.pdf"][:200], "cut short"),
        ("a.pdf", b"%PDF-1.4 and no more", "is damaged"),
        ("a.docx", FILES["a.docx"][:200], "is damaged"),
        ("a.xlsx", zipped({"xl/workbook.xml": ""}), "other than DOCX"),
        ("a.docx", docx(" " * (33 << 20)), "unpacks to over 32 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_file_that_cannot_be_read_is_named(gateway, local, name, data, cause):
    reply = await gateway.post(CHAT, attaching(CHAT, LOCAL_ONLY, data, name))
    message = reply.json["error"]["message"]
    assert reply.status == 400 and message.startswith(f"Attachment 1 (document '{name}')") and cause in message
    assert not local.seen


async def test_a_slow_parser_is_stopped_and_a_file_is_parsed_once(gateway, local, monkeypatch):
    children = []

    def spawn(*command, real=subprocess.Popen, **options):
        children.append(real(*command, **options))
        return children[-1]

    monkeypatch.setattr(subprocess, "Popen", spawn)
    with monkeypatch.context() as patch:
        patch.setattr(documents, "READ_SECONDS", 0.03)
        assert "was not read within" in (await gateway.post(CHAT, attaching(CHAT, "local", FILES["a.pdf"]))).text
    assert all(child.wait() for child in children)
    children.clear()
    for _ in range(2):
        assert NOTE in await read_locally(gateway, local, FILES["a.pdf"])
    assert len(children) == 1


@pytest.mark.parametrize("protocol", FORMATS)
async def test_an_earlier_screenshot_becomes_a_marker_on_a_redacted_route(serve, local, eyes, cloud, protocol):
    gateway, local.rating = await serve(EYES), rated(False)
    body = body_of(protocol, REDACTED, image=True)
    assert who(await gateway.post(protocol, body)) == "eyes"
    turns = body.get("messages") or body["input"]
    turns.append({"role": "assistant", "content": "A stack trace."})
    assert who(await gateway.post(protocol, body)) == "eyes"  # a prefill of the reply to it
    turns.append({"role": "user", "content": "Fix it."})
    assert who(await gateway.post(protocol, body)) == "strong"
    assert "[An earlier image is not shown.]" in json.dumps(cloud.last) and PNG not in json.dumps(cloud.last)
    for policy in LOCAL_ONLY, ALLOWED:
        assert who(await gateway.post(protocol, body | {"model": policy})) == "eyes"


async def test_a_tool_loop_goes_on_in_the_cloud_after_a_screenshot(gateway, local, cloud):
    local.rating = rated(False)
    body = body_of(MESSAGES, REDACTED, tool=True, result="shot")
    body["messages"][-1]["content"][0]["content"] = body_of(MESSAGES, "", image=True)["messages"][0]["content"]
    assert (await gateway.post(MESSAGES, body)).status == 400
    body["messages"] += json.loads(json.dumps(body_of(MESSAGES, "", result="text")["messages"][1:]).replace("t1", "t2"))
    assert who(await gateway.post(MESSAGES, body)) == "strong"
    assert PNG not in json.dumps(cloud.last)


async def test_a_column_of_passwords_is_masked_in_a_csv_and_in_a_docx(gateway, local, cloud):
    local.rating, rows = rated(False), [["user", "password"], ["ada", "Maple_2153"], ["bob", "Birch_7781"]]
    for data in "\r\n".join(map(",".join, rows)).encode("utf-8-sig"), docx(paragraph("Accounts") + table(*rows)):
        assert who(await gateway.post(CHAT, attaching(CHAT, REDACTED, data))) == "strong"
        assert "bob" in str(cloud.last) and "Maple" not in str(cloud.last) and "Birch" not in str(cloud.last)


async def test_an_empty_file_and_a_stray_nul_are_text(gateway, local):
    assert "a\0b" in await read_locally(gateway, local, b"a\0b", "a.txt")
    for protocol, kind in (CHAT, "file"), (RESPONSES, "input_file"):
        part = {"type": kind, "file_data": "", "file": {"file_data": ""}}
        body = greeting(
            protocol, **{"messages" if protocol == CHAT else "input": [{"role": "user", "content": [part]}]}
        )
        assert (await gateway.post(protocol, body)).status == 200
        assert words_of(local.last("answer")) == "<document>\n\n</document>\n"
