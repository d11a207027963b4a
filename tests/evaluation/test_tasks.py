import json

import pytest

from minicpm_runtime.core.conversation import Text, ToolCall
from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.core.events import Finished, Usage
from minicpm_runtime.protocols.reply import Reply
from minicpm_runtime.runtime.evaluation.recording_proxy import Traffic
from minicpm_runtime.runtime.evaluation.report import sign_test
from minicpm_runtime.runtime.evaluation.tasks import BUILT_IN_TASKS, Expectation, read_tasks
from support.redaction import masked

TASKS = [{"prompt": "Où ?", "expect": {"contains": "Paris"}}, {"id": 7, "prompt": "2+2", "expect": {"number": 4}}]
LINES = "\n".join(json.dumps(task, ensure_ascii=False) for task in TASKS)


def reply(part):
    return Reply([Text(part) if isinstance(part, str) else part], Finished("stop", Usage()))


def read(tmp_path, data):
    (tmp_path / "tasks").write_bytes(data)
    return read_tasks(tmp_path / "tasks")


@pytest.mark.parametrize(
    ("check", "right", "wrong"),
    [
        ({"equals": "yes"}, " yes\n", "yes."),
        ({"contains": ["Au"]}, "It is AU.", "because"),
        ({"contains": "cafe\u0301"}, "un café", "un cafe"),
        ({"contains": "北京"}, "是北京。", "是上海。"),
        ({"contains": "bug", "excludes": "feature"}, "A bug", "bug or feature"),
        ({"pattern": r"^\d+$"}, "12", "12a"),
        ({"number": 1024}, "2^10 = 1,024.", "1024 is wrong: 512"),
        ({"number": -0.5}, "-0.50", "0.5"),
        ({"json": {"a": 1}}, '```json\n{"a": 1}\n```', '{"a": 1, "b": 2}'),
        ({"tool": "read", "arguments": {"a": 1}}, ToolCall("c", "read", '{"a":1}'), ToolCall("c", "read", "{")),
        ({"tool": "read"}, ToolCall("c", "read", "{}"), "read"),
    ],
)
def test_a_check_tells_right_from_wrong(check, right, wrong):
    assert Expectation(**check).met_by(reply(right)) and not Expectation(**check).met_by(reply(wrong))


def test_no_shipped_task_passes_on_silence_and_their_secrets_can_be_found():
    tasks = read_tasks(BUILT_IN_TASKS)
    assert len(tasks) >= 300
    assert not any(task.expect.met_by(reply("")) for task in tasks)
    planted = [(secret, task.prompt) for task in tasks for secret in task.secrets]
    assert planted and all(secret in prompt and secret not in masked(prompt) for secret, prompt in planted)


@pytest.mark.parametrize(
    "data",
    [
        f"\ufeff{LINES}\n\n".replace("\n", "\r\n").encode(),
        LINES.encode("utf-16"),
        json.dumps(TASKS, indent=2).encode(),
        LINES.replace(": 4", ': "4"').encode(),
    ],
    ids=range(4),
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    assert read(tmp_path, data) == read(tmp_path, LINES.encode())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (LINES.encode("cp1252"), "line 1: is not UTF-8"),
        (LINES[:-1].encode(), "line 2, column"),
        (LINES.replace("contains", "contain").encode(), "task 1: .*`contain`"),
        (b'{"prompt": "a", "expect": {}}', "give a check"),
        (b'{"prompt": "a", "expect": {"pattern": "("}}', "not a regular expression"),
        (b'{"prompt": "a", "prompt": "b"}', "given twice"),
        (f"{LINES}\n{LINES}".encode(), "task 4: the id '7' is already taken"),
        (b"\n", "no tasks"),
        (b'{"prompt": "cut \\ud83d", "expect": {"number": 1}}', "half of a character"),
        (b'{"prompt": "a", "expect": {"number": NaN}}', "finite"),
    ],
    ids=range(10),
)
def test_a_mistake_is_named(tmp_path, data, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, data)


def test_a_secret_is_seen_at_any_depth_of_json():
    traffic = Traffic("cloud_redacted", ['pä"ss\\n🙂'])
    assert traffic.admit("nothing") and not traffic.admit(json.dumps(json.dumps(traffic.secrets)))
    assert not Traffic("local_only").admit("nothing")


def test_the_sign_test_agrees_with_the_tables():
    assert [sign_test(0, 0), sign_test(1, 9), sign_test(6, 0)] == pytest.approx([1, 0.0215, 0.03125], abs=1e-4)
