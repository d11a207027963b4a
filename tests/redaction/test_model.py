"""What the gateway does with the privacy model's probabilities. benchmarks/redaction/quality.py measures the model."""

import json
import quopri
import re

import pytest

from minicpm_runtime.core.conversation import Message, Request, Text, Tool, ToolCall, ToolResult
from minicpm_runtime.core.encoding import DetectedToken
from minicpm_runtime.core.errors import ConfigError, DeviceError
from minicpm_runtime.gateway.config.file import parse_config
from minicpm_runtime.gateway.redaction.memory import ValueMemory
from minicpm_runtime.gateway.redaction.placeholders import COPY_INSTRUCTION, PLACEHOLDER
from minicpm_runtime.gateway.redaction.redactor import Redactor
from minicpm_runtime.gateway.redaction.settings import MODEL_VARIABLE, RedactionSettings
from minicpm_runtime.gateway.routing.library import open_router, read_request
from support.gateway import CHAT, FORMATS, running_gateway
from support.policy import ALLOWED, REDACTED, PlayedWorker, body_of, policy_config, rated
from support.redaction import delivered, masked, saying
from support.upstreams import MockUpstream

PERSON, ADDRESS, SECRET, ACCOUNT = "private_person", "private_address", "secret", "account_number"
WITH_MODEL = '[redaction]\nmodel = "privacy-filter"\n'
CODE = "def run(job_id):\n    queue[job_id] = {'a': f(x)}\n"


class PlayedDetector:
    """Gives each occurrence of its phrases a label and a probability, a word to a token."""

    def __init__(self, phrases):
        self.phrases = phrases
        self.read = []
        self.fault = None

    async def detect(self, texts, threshold):
        if self.fault:
            raise self.fault
        self.read += texts
        return [sorted(self._tokens(text, threshold), key=lambda token: token.start) for text in texts]

    def _tokens(self, text, threshold):
        for phrase, (label, probability) in self.phrases.items():
            for found in re.finditer(re.escape(phrase), text) if probability >= threshold else ():
                for word in re.compile(r" ?(?:[^\W_]+|[^ ])").finditer(text, *found.span()):
                    yield DetectedToken(*word.span(), label, probability)


def with_model(phrases, **settings):
    detector = PlayedDetector(phrases)
    return Redactor(
        RedactionSettings(model="privacy-filter", **settings), ValueMemory(), b"key", (), detector
    ), detector


async def redact(redactor, request):
    return redactor.redact(request, None, await redactor.ask_model(request))


async def shown(text, phrases, **settings):
    """Returns the text with each placeholder as its label, once it is seen to restore exactly."""
    redacted = await redact(with_model(phrases, **settings)[0], saying(text))
    assert redacted.restore_text(redacted.texts()[0]) == text
    return PLACEHOLDER.sub(lambda mask: f"<{mask[0][2:].partition('_')[0]}>", redacted.texts()[0])


@pytest.mark.parametrize(
    ("text", "phrase", "label", "probability", "expected"),
    [
        ("Ask Dr. Kim Lee's aide", "Dr. Kim Lee's", PERSON, 1, "Ask Dr. <PERSON>'s aide"),
        ("Ask Margaret today", "garet", PERSON, 1, "Ask <PERSON> today"),
        ("Kim Lee came. Lee left.", "Kim Lee", PERSON, 1, "<PERSON> came. <PERSON> left."),
        ("收件人王小明已签收", "王小明", PERSON, 1, "收件人<PERSON>已签收"),
        ('{"to": "\\u00e9 Jos\\u00e9 Ruiz"}', "José Ruiz", PERSON, 1, '{"to": "\\u00e9 <PERSON>"}'),
        ("%ff%fe é Kim Lee", "Kim Lee", PERSON, 1, "%ff%fe é <PERSON>"),
        ("at 4 Elm St\nLeeds now", "4 Elm St\nLeeds", ADDRESS, 1, "at <ADDRESS>\n<ADDRESS> now"),
        ("Try 4 Elm St, Leeds 62704. Ask", "Try 4 Elm St, Leeds 62704. Ask", ADDRESS, 1e-4, "Try <ADDRESS>. Ask"),
        ("A song by Liisa Lepistö", "Liisa Lepistö", PERSON, 2e-5, "A song by <PERSON>"),
        ("A song by Liisa", "Liisa", PERSON, 2e-5, "A song by Liisa"),
        (f"{CODE}# as in Starlette", "Starlette", PERSON, 0.01, f"{CODE}# as in Starlette"),
        (f"{CODE}# by Kim Lee", "Kim Lee", PERSON, 0.9, f"{CODE}# by <PERSON>"),
        ("I rotated it to Winter_253", "Winter_253", PERSON, 1, "I rotated it to <SECRET>"),
        ("(admin, mapleTiger1665)", "maple", SECRET, 1e-4, "(admin, <SECRET>)"),
        ("open kim_lee.csv", "kim_lee", PERSON, 1, "open <PERSON>.csv"),
        ("Co-Authored-By: Claude", "Claude", PERSON, 1, "Co-Authored-By: Claude"),
        ("run test_01 again", "test_01", PERSON, 1, "run test_01 again"),
        ("member 8122085044", "8122085044", ACCOUNT, 1, "member <ACCOUNT>"),
        ("failure CI main push 18234567892", "18234567892", ACCOUNT, 1, "failure CI main push 18234567892"),
        ("see 9ee9519abc", "9ee9519abc", ACCOUNT, 1, "see 9ee9519abc"),
        ("born 3 May 1980", "3 May 1980", "private_date", 1, "born 3 May 1980"),
        # The patterns' bounds hold, whatever the model says.
        ("pg://app:hunter22x@db/app", "pg://app:hunter22x@db/app", SECRET, 1, "pg://app:<SECRET>@db/app"),
        ("Kim Lee kim@example.test", "Kim Lee kim@example.test", ADDRESS, 1, "<ADDRESS> <EMAIL>"),
    ],
)
async def test_the_models_tokens_become_whole_values(text, phrase, label, probability, expected):
    assert await shown(text, {phrase: (label, probability)}) == expected


async def test_kinds_and_allowed_values_limit_the_model_and_not_the_patterns():
    text = "Kim Lee and Ann Roe, 3 May 1980, kim@example.test"
    phrases = {"Kim Lee": (PERSON, 1), "Ann Roe": (PERSON, 1), "3 May 1980": ("private_date", 1)}
    assert await shown(text, phrases, kinds=["date"]) == "Kim Lee and Ann Roe, <DATE>, <EMAIL>"
    assert await shown(text, phrases, allow=["Kim Lee"]) == "Kim Lee and <PERSON>, 3 May 1980, <EMAIL>"


async def test_a_person_keeps_one_placeholder_where_the_model_misses_them_later():
    redactor, detector = with_model({"Dr. Kim Lee": (PERSON, 1)})
    first = await redact(redactor, saying("Ask Dr. Kim Lee"))
    detector.phrases = {"Lee": (PERSON, 1)}
    second = await redact(redactor, saying("owner = 'Kim Lee'"))
    assert PLACEHOLDER.findall(first.texts()[0]) == PLACEHOLDER.findall(second.texts()[0]) != []


async def test_paths_and_identifiers_come_back_exactly_and_tools_keep_their_names():
    redactor, _ = with_model({"margaret": (PERSON, 1), "Bash": (PERSON, 1)})
    command = "pytest /home/margaret/tests/test_margaret_login.py"
    redacted = await redact(redactor, saying(command, tools=[Tool("Bash", "Runs Bash", {"type": "object"})]))
    assert "margaret" not in redacted.texts()[0] and redacted.request.tools[0].name == "Bash"
    reply = await delivered(redacted, ToolCall("c1", "Bash", json.dumps({"command": redacted.texts()[0]})))
    assert json.loads(reply.parts[0].arguments) == {"command": command}


async def test_a_tools_vocabulary_and_a_short_reply_are_never_taken_for_names():
    words = ["path", "Target", "uri", "celsius", "medium", "retries", "call_Ab1", "go"]
    redactor, _ = with_model(dict.fromkeys(words, (PERSON, 1)))
    properties = {"file_path": {"format": "uri"}, "Target": {"enum": ["celsius"]}}
    tool = Tool("read", "Reads", {"properties": properties, "required": ["file_path"]})
    history = [
        Message("assistant", [ToolCall("call_Ab1", "read", '{"retries": true}')]),
        Message("user", [ToolResult("call_Ab1", [Text("Read")]), Text("go\n")]),
    ]
    request = Request("m", history, tools=[tool], effort="medium")
    assert (await redact(redactor, request)).request == request


@pytest.mark.parametrize(
    "request_",
    [
        saying("Maria"),
        saying("Go on", stop=["Maria"]),
        saying("Go on", tools=[Tool("mail", "Mails Maria", {})]),
        saying("Go on", tools=[Tool("mail", "Mails", {"properties": {"to": {"enum": ["Maria"]}}})]),
        *(
            Request("m", [Message("assistant", [ToolCall("c1", "find", json.dumps(arguments))])])
            for arguments in ({"id": "Maria"}, {"name": "Maria"}, {"Maria": 1})
        ),
    ],
)
async def test_a_name_is_read_in_tools_and_under_any_key_of_a_call(request_):
    redactor, _ = with_model({"Maria": (PERSON, 1)})
    assert "Maria" not in repr((await redact(redactor, request_)).request)


async def test_each_piece_is_read_once():
    redactor, detector = with_model({"Kim Lee": (PERSON, 1)})
    log = "".join(f"line {number} is from Kim Lee\n" for number in range(2000))
    history = [
        Message("assistant", [ToolCall("c1", "read", '{"path": "a.log"}')]),
        Message("user", [ToolResult("c1", [Text(log)])]),
    ]
    assert "Kim" not in repr((await redact(redactor, Request("m", history))).request)
    assert sum(map(len, detector.read)) < 1.2 * len(log) and "path: a.log" in detector.read
    detector.read.clear()
    again = await redact(redactor, Request("m", [*history, Message("user", [Text("Go on"), Text(log + "and more")])]))
    assert "Kim" not in repr(again.request) and [text[-8:] for text in detector.read] == ["Go on", "and more"]


@pytest.fixture
async def cloud():
    async with MockUpstream([["Done."]]) as mock:
        yield mock


@pytest.mark.parametrize("protocol", FORMATS)
async def test_the_cloud_sees_no_name_and_one_stable_instruction(cloud, protocol):
    config, detector = WITH_MODEL + policy_config(cloud.url, cloud=protocol), PlayedDetector({"Kim Lee": (PERSON, 1)})
    async with running_gateway(config, PlayedWorker(rated(False)), {"eyes": PlayedWorker()}, detector) as gateway:
        for model, result in (REDACTED, None), (REDACTED, "from Kim Lee"), (ALLOWED, "from Kim Lee"):
            assert (await gateway.post(CHAT, body_of(CHAT, model, system="Be brief.", result=result))).status == 200
    plain, named, allowed = (json.dumps(each.body, ensure_ascii=False) for each in cloud.received)
    assert "Kim" not in named and "Kim Lee" in allowed and COPY_INSTRUCTION not in allowed
    for body in plain, named:
        assert body.count(COPY_INSTRUCTION) == 1 and body.index("Be brief.") < body.index(COPY_INSTRUCTION)


@pytest.mark.parametrize("is_started", [True, False])
async def test_if_the_model_cannot_run_nothing_is_sent_and_local_turns_go_on(cloud, is_started):
    local, detector = PlayedWorker(rated(False)), PlayedDetector({})
    detector.fault = DeviceError("there is no adapter")
    config = WITH_MODEL + policy_config(cloud.url)
    async with running_gateway(config, local, {"eyes": PlayedWorker()}, detector if is_started else None) as gateway:
        refused = await gateway.post(CHAT, body_of(CHAT, REDACTED))
        local.rating = rated(True)
        assert (await gateway.post(CHAT, body_of(CHAT, REDACTED, "Something simple"))).status == 200
    message = refused.json["error"]["message"]
    assert refused.status == 503 and 'model = "none"' in message and not cloud.received
    assert ("there is no adapter" if is_started else "restart the daemon") in message


@pytest.mark.parametrize("detector", [None, PlayedDetector({"Kim Lee": (PERSON, 1)})])
async def test_a_router_in_a_program_sends_only_with_a_detector(cloud, detector):
    config = parse_config(WITH_MODEL + policy_config(cloud.url))
    async with open_router(
        config, {"local": PlayedWorker(rated(False)), "eyes": PlayedWorker()}, detector=detector
    ) as router:
        [batch async for batch in router.answer(read_request(body_of(CHAT, REDACTED, "I am Kim Lee"))).events]
    assert len(cloud.received) == bool(detector) and "Kim" not in repr(cloud.received)


async def test_the_redact_endpoint_shows_what_would_leave(cloud):
    config, detector = WITH_MODEL + policy_config(cloud.url), PlayedDetector({"Kim Lee": (PERSON, 1)})
    text = "Kim Lee\r\nDB_PASSWORD=hunter22x"
    async with running_gateway(config, PlayedWorker(rated(False)), {"eyes": PlayedWorker()}, detector) as gateway:
        reply = await gateway.send("POST", "/v1/redact", json={"text": text})
        assert reply.json["redactions"] == {"person": 1, "assignment": 1} and not cloud.received
        await gateway.post(CHAT, body_of(CHAT, REDACTED, text))
    assert reply.json["text"] == cloud.last["messages"][-1]["content"]
    async with running_gateway("", PlayedWorker()) as gateway:
        assert "No route has the policy" in (await gateway.send("POST", "/v1/redact", json={"text": text})).text


def test_the_model_is_on_by_default_wherever_masked_text_leaves(monkeypatch):
    monkeypatch.delenv(MODEL_VARIABLE)
    routes = policy_config("http://127.0.0.1:1")
    assert parse_config(routes).detector_model == "privacy-filter"
    assert parse_config('[redaction]\nmodel = "none"\n' + routes).detector_model is None
    assert parse_config("").detector_model is None
    for mistake in ("model = false", 'kinds = ["names"]', "kinds = []"):
        with pytest.raises(ConfigError, match=f"redaction.{mistake.split()[0]}"):
            parse_config(f"[redaction]\n{mistake}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("SSN: 536-22-8726", "SSN: <ACCOUNT>"),
        ('{"social_security_number": "536228726"}', '{"social_security_number": "<ACCOUNT>"}'),
        ("身份证号：11010519491231002X。", "身份证号：<ACCOUNT>。"),
        ("CPF 390.533.447-05 ok", "CPF <ACCOUNT> ok"),
        ("CPF 390.533.447-06 ok", "CPF 390.533.447-06 ok"),
        ("a basin 130692544", "a basin 130692544"),
    ],
)
def test_a_national_id_needs_its_label_and_its_checksum(text, expected):
    assert masked(text) == expected


def test_quoted_printable_and_nul_spaced_text_is_decoded():
    mail = quopri.encodestring(
        f"{'word ' * 10}please write to margaret.thompson@example.com, PASSWORD=hünter22x".encode()
    )
    assert masked(mail.decode()).endswith("write to <EMAIL>, PASSWORD=<SECRET>")
    wide = "DB_PASSWORD=hunter22x\r\nPORT=1".encode("utf-16-le").decode("latin-1")
    assert masked(wide).replace("\0", "") == "DB_PASSWORD=<SECRET>\r\nPORT=1"
    assert masked(json.dumps(wide)).replace("\\u0000", "") == '"DB_PASSWORD=<SECRET>\\r\\nPORT=1"'
    assert masked("PASSWORD=\nHOST=db1\n") == "PASSWORD=\nHOST=db1\n"
