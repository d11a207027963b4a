"""Seeded requests over every policy, protocol, modality and fault, with planted secrets, against a recording cloud."""

import json
import random
import re
import string
from collections import Counter
from dataclasses import dataclass

import pytest

from minicpm_runtime.core.events import Failed, ReasoningDelta, TextDelta
from minicpm_runtime.gateway import endpoints
from minicpm_runtime.gateway.gate import Authorised, Gate
from minicpm_runtime.gateway.policy.verdict import Verdict
from minicpm_runtime.gateway.strategies.local_first.output_validator import OutputValidator
from minicpm_runtime.gateway.strategies.local_first.route import LocalFirstRoute
from minicpm_runtime.gateway.upstream import reliability
from support.documents import document_part
from support.gateway import CHAT, ENDPOINTS, MESSAGES, RESPONSES, running_gateway
from support.policy import (
    ALLOWED,
    CALLED,
    CRASHED,
    CUT,
    LOCAL_ONLY,
    PATH_SCHEMA,
    PNG,
    POLICIES,
    REDACTED,
    PlayedWorker,
    body_of,
    call,
    ends_in_error,
    policy_config,
    rated,
    said,
    who,
)
from support.upstreams import FORMATS, Call, MockUpstream, Thought, broken_off, refusal

LOCAL_MARK, CLOUD_MARK = "~L", "~C"  # within the first piece of any stream, however it is cut
VARIANTS = {
    f"-{cloud}{name}": (cloud, keys)
    for cloud in FORMATS
    for name, keys in [("", ""), ("-full", f'compress = true\nvision_target = "eyes-{cloud}-full"')]
}
FAILURES = {
    "time-out": Failed(504, "upstream_timeout", "late"),
    "5xx": Failed(500, "upstream_error", "broke"),
    "overflow": Failed(400, "context_length_exceeded", "prompt is too long"),
    "crash": CRASHED,
    "full queue": Failed(429, "overloaded", "full"),
}
LOCAL_FAULTS = ["none", "none", *FAILURES, "late crash", "bad output", "no ending", "down"]
CLOUD_FAULTS = [*["none"] * 6, "5xx", "overflow", "late crash", "bad output"]
ENCODED_FILE = (";base64,", "file_data", "media_type")
MODALITIES = ["text", "text", "tools", "tool result", "schema", "image", "long", "longer", "document", "old image"]
OPERATIONS = [*["answer"] * 8, "count", "compact", "decision", "continue", "choices", "complete", "tokenize"]


def planted(rng):
    """A secret, and the words that hold it."""

    def run(length, letters=string.ascii_letters + string.digits):
        return "".join(rng.choices(letters, k=length))

    secret, frame = rng.choice(
        [
            (f"ghp_{run(36)}", "use {} here"),
            (f"sk-ant-api03-{run(93)}AA", "key {}"),
            (f"AKIA{run(16, string.ascii_uppercase + '234567')}", "id {}"),
            (f"{run(9, string.ascii_lowercase)}@example.test", "请发给{}谢谢"),
            (f"{run(6)}-9{run(7)}", 'password = "{}"'),
            (f"{run(6)}7{run(9)}", "postgres://app:{}@db.example.test/main"),
        ]
    )
    return secret, frame.format(secret)


@dataclass
class Case:
    policy: str
    variant: str
    protocol: str
    operation: str
    modality: str
    stream: bool
    rating: str
    local_fault: str
    cloud_fault: str

    @classmethod
    def draw(cls, rng):
        ratings = ["simple"] * 5 + ["hard", "hard", "unsure", "garbage", "cut", "failed"]
        options = (
            POLICIES,
            [*VARIANTS],
            FORMATS,
            OPERATIONS,
            MODALITIES,
            (True, False),
            ratings,
            LOCAL_FAULTS,
            CLOUD_FAULTS,
        )
        case = cls(*map(rng.choice, options))
        if case.operation in ("compact", "continue") or (case.operation == "count" and case.protocol != MESSAGES):
            case.protocol = RESPONSES
        if case.operation in ("choices", "complete", "tokenize"):
            case.protocol = CHAT
        return case

    def body(self, sayings):
        words, system, tool, result = sayings
        with_tools = self.modality.startswith("tool")
        body = body_of(
            self.protocol,
            self.policy + self.variant,
            words,
            system=system,
            tool=with_tools and tool,
            result=self.modality == "tool result" and result,
            schema=self.modality == "schema" and PATH_SCHEMA,
            image=self.modality.endswith("image"),
            stream=self.stream,
            metadata={"user_id": result},
        )
        turns = {"long": 6, "longer": 12}.get(self.modality, 0)
        earlier = [{"role": role, "content": f"{result} {'filler ' * 100}"} for role in ("user", "assistant") * turns]
        messages = body.get("messages", body.get("input"))
        if self.modality == "document":
            messages[-1]["content"].append(document_part(self.protocol, result.encode(), system))
        elif self.modality == "old image":
            messages += [{"role": "assistant", "content": "I see it."}, {"role": "user", "content": result}]
        messages[:0] = earlier
        if self.operation == "complete":
            return {"model": body["model"], "prompt": [words, system], "suffix": result, "stream": self.stream}
        if self.operation == "choices":
            body["n"] = 3
        return body

    def play_local(self, worker):
        worker.healthy = self.local_fault != "down"
        ratings = {"simple": rated(True), "hard": rated(False), "unsure": rated(True, 0.5), "garbage": said("?")}
        worker.rating = (ratings | {"cut": said("tr", end=CUT), "failed": [[CRASHED]]})[self.rating]
        thought, failure = [ReasoningDelta(LOCAL_MARK)], FAILURES.get(self.local_fault)
        text = json.dumps({"path": LOCAL_MARK}) if self.modality == "schema" else LOCAL_MARK
        worker.summary = [[failure]] if failure else said("notes")
        worker.answer = {
            "late crash": [thought, [TextDelta(text)], [CRASHED]],
            "bad output": [thought, call(arguments=f'{{"{LOCAL_MARK}": '), [CALLED]],
            "no ending": [thought],
        }.get(self.local_fault, [thought, [failure]] if failure else [thought, *said(text)])

    def play_cloud(self, cloud):
        fine = [Thought(CLOUD_MARK), '{"path": "~C"}' if self.modality == "schema" else CLOUD_MARK]
        cloud.script = {
            "none": [fine],
            "5xx": [refusal(503)],
            "overflow": [refusal(400, {"error": {"message": "prompt is too long"}}), fine],
            "late crash": [broken_off(CLOUD_MARK, "error")],
            "bad output": [[Call("c", "read", '{"~C": 1}')]],
        }[self.cloud_fault]


def all_strings(value):
    """Also those that only decoding a nested string brings out."""
    if isinstance(value, dict | list):
        for member in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from all_strings(member)
    elif isinstance(value, str):
        yield value
        if re.fullmatch(r"\{.*\}", value):
            yield from all_strings(json.loads(value))


async def send(gateway, case, body, headers, rng):
    path = ENDPOINTS[case.protocol]
    if case.operation == "decision":
        path, body = "/v1/decision", {"input_format": case.protocol, "request": body}
    elif case.operation in ("complete", "tokenize"):
        path = "/v1/completions" if case.operation == "complete" else "/tokenize"
    elif case.operation in ("count", "compact"):
        path += (
            "/compact"
            if case.operation == "compact"
            else "/count_tokens"
            if case.protocol == MESSAGES
            else "/input_tokens"
        )
    elif case.operation == "continue":  # on any route, while the checks stay those of the policy that it began under
        first = await gateway.send("POST", path, headers, json=body | {"stream": False})
        if first.status != 200:
            return first
        model = rng.choice([*POLICIES, "plain"]) + case.variant
        body = {"model": model, "input": "Go on", "previous_response_id": first.json["id"], "stream": case.stream}
    return await gateway.send("POST", path, headers, json=body)


def check(case, secrets, reply, received):
    if case.policy == LOCAL_ONLY or case.operation in ("count", "tokenize", "compact", "decision"):
        assert not received, f"a request reached the cloud: {case}"
    if case.policy == REDACTED:
        arrived = "\n".join(all_strings([[each.path, each.headers, each.body] for each in received]))
        assert not any(secret in arrived for secret in [*secrets, PNG, *ENCODED_FILE]), (
            f"a secret reached the cloud: {case}"
        )
    if case.operation in ("answer", "continue", "choices"):
        marks = {mark for mark in (LOCAL_MARK, CLOUD_MARK) if mark in reply.text}
        assert len(marks) <= 1, f"a reply mixes two models: {case}"
        assert not marks or (who(reply) == "strong") == (marks == {CLOUD_MARK}), f"the wrong model is named: {case}"
    assert "failed unexpectedly" not in reply.text, case


async def run(requests, seed, monkeypatch, tmp_path):
    monkeypatch.setattr(reliability, "FAILURES_TO_OPEN", requests + 1)
    rng, tally = random.Random(seed), Counter()
    worker = PlayedWorker(context_window=2048)
    async with MockUpstream() as cloud:
        window = "context_window = 3500"
        config = "".join(
            policy_config(cloud.url, keys, speaks, "", window, name) for name, (speaks, keys) in VARIANTS.items()
        )
        async with running_gateway(config, worker, {"eyes": worker}, audit_log=tmp_path / "audit.jsonl") as gateway:
            for _ in range(requests):
                case = Case.draw(rng)
                secrets, sayings = zip(*(planted(rng) for _ in range(5)), strict=True)
                case.play_local(worker)
                case.play_cloud(cloud)
                headers = {
                    "x-request-id": sayings[4].encode("ascii", "ignore").decode(),
                    "x-task-id": str(rng.randrange(3)),
                }
                reply = await send(gateway, case, case.body(sayings[:4]), headers, rng)
                check(case, secrets, reply, cloud.received)
                tally[case.policy, "cloud calls"] += len(cloud.received)
                tally[case.policy, reply.headers.get("x-model-router-rationale", "other").partition(":")[0]] += 1
                tally[case.policy, "compressed"] += "x-minicpm-compressed" in reply.headers
                tally[case.policy, "broken streams"] += (
                    reply.status == 200 and case.operation == "answer" and ends_in_error(reply)
                )
                cloud.received.clear()
                worker.seen.clear()
    audited = (tmp_path / "audit.jsonl").read_text().count('"cloud_call"')
    return tally, audited


@pytest.mark.parametrize("requests", [800, pytest.param(10_000, marks=pytest.mark.slow)])
async def test_nothing_leaks_and_no_reply_mixes_two_models(requests, monkeypatch, tmp_path):
    tally, audited = await run(requests, requests, monkeypatch, tmp_path)
    print(
        *(f"{policy} {what}: {count}" for (policy, what), count in sorted(tally.items())),
        f"audited: {audited}",
        sep="\n",
    )
    on_policy_routes = sum(tally[policy, "cloud calls"] - tally[policy, "passthrough"] for policy in POLICIES)
    assert audited == on_policy_routes
    takeovers = ("hard", "uncertain", "failure", "overflow", "invalid_output", "busy", "down", "lease")
    assert all(tally[REDACTED, f"cloud by {reason}"] for reason in takeovers)
    assert all(
        tally[policy, what] for policy in POLICIES for what in ("local by simple", "compressed", "broken streams")
    )


def takes_over_regardless(monkeypatch):
    monkeypatch.setattr(LocalFirstRoute, "cloud_target", property(lambda route: route.strong_target))


def authorises_unchanged(policy):
    def sabotage(monkeypatch):
        async def authorise(gate, call, request, honest=Gate._authorise):
            if call.route.data_policy != policy:
                return await honest(gate, call, request)
            return Authorised(request, Verdict(ALLOWED, gate._targets.upstreams[call.target].client.settings))

        takes_over_regardless(monkeypatch)
        monkeypatch.setattr(Gate, "_authorise", authorise)

    return sabotage


def forgets_where_history_came_from(monkeypatch):
    monkeypatch.setattr(endpoints, "check_continuation", lambda *_: None)


def splices(monkeypatch):
    """What the local model wrote before it failed opens the cloud's reply."""
    unsent = []

    def feed(validator, batch, honest=OutputValidator.feed):
        if validator._local:
            unsent[:] = validator._held
        shown = honest(validator, batch)
        return shown if validator._local or not shown or isinstance(shown[-1], Failed) else [*unsent, *shown]

    monkeypatch.setattr(OutputValidator, "feed", feed)


@pytest.mark.parametrize(
    ("sabotage", "finding"),
    [
        (authorises_unchanged(LOCAL_ONLY), "a request reached the cloud"),
        (authorises_unchanged(REDACTED), "a secret reached the cloud"),
        (forgets_where_history_came_from, "reached the cloud"),
        (splices, "a reply mixes two models"),
    ],
)
async def test_breaking_the_gate_on_purpose_is_caught(sabotage, finding, monkeypatch, tmp_path):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=finding):
        await run(800, 800, monkeypatch, tmp_path)
