"""A calibrated route: the hold, the rule's verdict, and the files that rules are stored in."""

import asyncio
import json

import pytest

from minicpm_runtime.core.events import ReasoningDelta, TextDelta
from minicpm_runtime.gateway.strategies.deferral_rule import rule_path, write_rule
from support.calibration import RULE, SURE, UNSURE
from support.gateway import CHAT
from support.policy import (
    ALLOWED,
    CALLED,
    CRASHED,
    DONE,
    LOCAL_ONLY,
    REDACTED,
    body_of,
    call,
    for_ever,
    rated,
    who,
    why,
)
from support.redaction import KIM
from support.upstreams import FORMATS

DIGEST = "a" * 64
KEPT = "local by calibrated: a reply needs a confidence above 0.50; it has 0.86"


@pytest.fixture(autouse=True)
def calibrated(local, tmp_path, monkeypatch):
    monkeypatch.setenv("MINICPM_RUNTIME_HOME", str(tmp_path))
    write_rule(DIGEST, "local", 5, RULE)
    local.digest = DIGEST
    local.answer = [[TextDelta("from ")], [SURE], [TextDelta("local"), DONE]]


@pytest.mark.parametrize("protocol", FORMATS)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_confident_reply_is_kept_and_an_unsure_one_is_never_seen(gateway, local, cloud, protocol, stream):
    kept = await gateway.post(protocol, body_of(protocol, REDACTED, stream=stream))
    assert (who(kept), why(kept)) == ("local", KEPT) and "from " in kept.text and not cloud.received
    assert local.last("answer").score_tokens == RULE.hold_tokens

    local.answer = [[ReasoningDelta("pondering")], [TextDelta("guessing")], [UNSURE], for_ever]
    taken = await gateway.post(protocol, body_of(protocol, REDACTED, f"mail {KIM}", stream=stream))
    assert why(taken).startswith("cloud by unsure: the local reply has a confidence of 0.12, and needs above 0.50")
    assert who(taken) == "strong" and "guessing" not in taken.text and "pondering" not in taken.text
    assert KIM not in str(cloud.last)


async def test_the_first_of_several_choices_decides_for_all(gateway, local):
    async def then_unsure():
        local.answer = [[TextDelta("second"), UNSURE, DONE]]

    local.answer = [then_unsure, [TextDelta("first"), SURE, DONE]]
    reply = await gateway.post(CHAT, body_of(CHAT, ALLOWED, n=2))
    assert [choice["message"]["content"] for choice in reply.json["choices"]] == ["first", "second"]


async def test_the_rest_of_a_kept_reply_streams(gateway, local):
    local.answer = [[TextDelta("held"), SURE], for_ever]
    async with gateway.stream(CHAT, body_of(CHAT, ALLOWED, stream=True)) as reply:
        await asyncio.wait_for(reply.content.readuntil(b"held"), 20)
    assert who(reply) == "local"


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ([[*call(arguments="{}"), SURE, CALLED]], "invalid_output"),
        ([[*call(), UNSURE, CALLED]], "unsure"),
        ([[TextDelta("half")], [CRASHED]], "failure"),
        ([[TextDelta("unscored"), DONE]], "unsure"),
    ],
)
async def test_a_reply_must_be_both_confident_and_valid(gateway, local, answer, reason):
    local.answer = answer
    reply = await gateway.post(CHAT, body_of(CHAT, ALLOWED, tool=True, stream=True))
    assert why(reply).startswith(f"cloud by {reason}:")


@pytest.mark.parametrize(
    ("rating", "expected"),
    [
        (rated(False, 0.75), KEPT),
        (rated(False, 0.9), "cloud by hard: rated 0.10 simple, and the calibrated rule needs 0.20; cloud_allowed"),
        ([[CRASHED]], "cloud by uncertain: the classifier failed with 503; cloud_allowed"),
    ],
)
async def test_the_classifier_stops_only_what_is_rated_below_the_rules_floor(gateway, local, rating, expected):
    local.rating = rating
    assert why(await gateway.post(CHAT, body_of(CHAT, ALLOWED))) == expected


@pytest.mark.parametrize("case", ["local_only", "another file", "turned off", "damaged", "newer"])
async def test_the_classifier_decides_alone_where_no_rule_applies(serve, local, case):
    path = rule_path(DIGEST)
    if case == "another file":
        local.digest = "b" * 64
    elif case == "damaged":
        path.write_text("{")
    elif case == "newer":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    local.answer = [[TextDelta("mine"), DONE]]
    gateway = await serve("use_calibration = false" if case == "turned off" else "")
    reply = await gateway.post(CHAT, body_of(CHAT, LOCAL_ONLY if case == "local_only" else ALLOWED))
    assert why(reply) == "local by simple: confidence 0.95" and local.last("answer").score_tokens == 0
