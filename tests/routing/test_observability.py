"""The routing log, /v1/stats and /metrics."""

import json

from prometheus_client.parser import text_string_to_metric_families

from minicpm_runtime.core.events import Finished, TextDelta, Timings, Usage
from support.gateway import CHAT, KEY, ScriptedTarget, greeting, running_gateway
from support.routing import ADVISOR, CAPABILITY, CLASSIFIER, STAGE, rating, session, user, vote
from support.upstreams import CACHED_TOKENS, OUTPUT_TOKENS, PROMPT_TOKENS, refusal


async def scrape(callers):
    text = (await callers.send("GET", "/metrics")).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def value(name, **labels):
        (found,) = (s.value for s in samples if s.name == f"switchyard_{name}" and s.labels == labels)
        return found

    return value


async def test_the_log_has_a_line_for_each_answer_and_judge_call(serve, models, tmp_path):
    path = tmp_path / "logs" / "routing.jsonl"
    site = await serve(CLASSIFIER + "escalation = {}", routing_log=path)
    models.say(judge=vote(True))
    name = 'a "quoted" \\ session'
    await site.several(2, headers=session(name, x_switchyard_origin="o", x_switchyard_intake_task="t"))
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    calls = [("weak", ""), ("judge", "classifier"), ("weak", "classifier"), ("judge", "classifier"), ("strong", "")]
    assert [(line["model"], line["tier"]) for line in lines] == calls
    assert lines[0].pop("ts").endswith("Z")
    assert lines[0] == {
        "route_id": "r",
        "algorithm": "llm_task_classifier",
        "origin": "o",
        "task": "t",
        "trial_id": None,
        "session_id": name,
        "model": "weak",
        "tier": "",
        "total_tokens": PROMPT_TOKENS + OUTPUT_TOKENS,
        "prompt_tokens": PROMPT_TOKENS,
        "cached_tokens": CACHED_TOKENS,
        "completion_tokens": OUTPUT_TOKENS,
        "cache_creation_tokens": 0,
        "reasoning_tokens": 0,
    }
    assert path.stat().st_mode & 0o777 == 0o600
    stats = (await site.callers.send("GET", "/v1/routing/session-stats", params={"session_id": name})).json
    assert (stats["total_calls"], stats["total_prompt_tokens"]) == (5, 5 * PROMPT_TOKENS)
    assert {model: used["calls"] for model, used in stats["models"].items()} == {"weak": 2, "judge": 2, "strong": 1}
    assert (await site.get("/v1/routing/session-stats?session_id=weak")).status == 404


async def test_a_line_cut_short_by_a_crash_spoils_no_other(serve, tmp_path):
    path = tmp_path / "routing.jsonl"
    path.write_text('{"session_id": "s", "mod')
    site = await serve(STAGE, routing_log=path)
    await site.ask(headers=session())
    assert (await site.get("/v1/routing/session-stats?session_id=s")).json["total_calls"] == 1


async def test_stats_and_metrics_count_answers_judges_and_fallbacks(serve, models):
    site = await serve(CAPABILITY)
    models.say(judge=(rating(1), "unusable", 500), strong=("fine", 503))
    assert await site.several(3) == ["weak", "strong", "weak"]
    stats, metric = (await site.get("/v1/stats")).json, await scrape(site.callers)
    assert (
        (stats["total_requests"], stats["total_errors"]) == (4, 1) == (metric("total_requests"), metric("total_errors"))
    )
    assert stats["total_tokens"]["total"] == 3 * (PROMPT_TOKENS + OUTPUT_TOKENS)
    assert stats["routing_fallbacks"] == {"context_window": 0, "unavailable": 1}
    assert (stats["classifier"]["total_requests"], stats["classifier"]["total_errors"]) == (3, 1)
    assert stats["models"]["weak"]["total_latency"]["count"] == 2 and stats["routing_overhead"]["count"] == 3
    assert metric("requests_total", model="weak") == metric("cache_hits_total", model="weak") == 2
    assert metric("cached_tokens_total", model="weak") == 2 * CACHED_TOKENS
    assert metric("errors_total", model="strong") == 1
    algorithm = {"algorithm": "llm_task_classifier"}
    assert metric("decisions_total", selected_model="strong", **algorithm) == 2
    assert metric("llm_calls_total", selected_model="judge", outcome="error", **algorithm) == 1
    assert metric("run_duration_ms_bucket", outcome="ok", le="+Inf", **algorithm) == 3
    assert metric("classifier_fail_open_total", judge_model="judge", reason="parse_error") == 1
    assert metric("client_responses_total", outcome="ok") == 3
    assert metric("upstream_attempts_total", outcome="retryable_error", code="503") == 1


async def test_a_reset_clears_the_stats_but_no_prometheus_counter(serve):
    site = await serve(STAGE)
    await site.several(2)
    await site.callers.send("POST", "/v1/stats/reset")
    assert (await site.get("/v1/stats")).json["models"] == {}
    await site.ask()
    stats, metric = (await site.get("/v1/stats")).json, await scrape(site.callers)
    decisions = {"fall_open": {"total": 1, "targets": {"weak": 1}}}
    assert stats["algorithm_stats"]["stage_router"]["routing_decisions"] == decisions
    assert metric("requests_total", model="weak") == metric("total_latency_ms_count", model="weak") == 3
    assert metric("stage_router_routing_decisions_total", decision_source="fall_open", target_name="weak") == 3
    assert [metric("stage_router_probability_bucket", le=bound) for bound in ("0.375", "0.5")] == [0, 3]


async def test_advisor_metrics(serve, models):
    site = await serve(ADVISOR)
    models.say(judge=(500, "REDO again"))
    await site.several(2)
    metric = await scrape(site.callers)
    assert metric("advisor_gate_reviews_total", verdict="redo", trigger="no_tool_call") == 1
    assert metric("advisor_gate_consult_failures_total", reason="upstream_error") == 1
    discarded = (await site.get("/v1/stats")).json["algorithm_stats"]["advisor_gate"]["discarded"]
    assert discarded == {"turns": 1, "tokens": {"input": PROMPT_TOKENS, "output": OUTPUT_TOKENS}}


async def test_a_local_answer_reports_its_queue_wait_first_token_and_cache_hit():
    local = ScriptedTarget([[TextDelta("a")], [Finished("stop", Usage(9, 4, 1), timings=Timings(7, 8, 9, 10))]])
    async with running_gateway(local=local) as callers:
        await callers.post(CHAT, greeting(CHAT, stream=True))
        metric = await scrape(callers)
    assert metric("queue_wait_ms_sum", model="local") == 7
    assert 0 < metric("time_to_first_token_ms_sum", model="local") <= metric("total_latency_ms_sum", model="local")
    assert metric("cache_hits_total", model="local") == 1


async def test_keys_and_prompts_stay_out_of_logs_metrics_and_headers(serve, models, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("CLOUD_KEY", "CANARY-K")
    site = await serve(CAPABILITY, routing_log=tmp_path / "log", client='api_key_env = "CLOUD_KEY"')
    bad_key = refusal(401, {"error": "bad key CANARY-K"})
    models.say(judge=(rating(1, crux="CANARY-P"), "CANARY-P", bad_key), strong=bad_key)
    headers = {"authorization": f"Bearer {KEY}", "x-team-token": "CANARY-H"}
    replies = [await site.ask([user("CANARY-P")], headers) for _ in range(3)]
    await site.ask(model="CANARY-M")
    replies += [await site.get(path) for path in ("/metrics", "/v1/stats", "/v1/status", "/v1/models")]
    seen = [*(f"{reply.headers}{reply.text}" for reply in replies), (tmp_path / "log").read_text(), *capfd.readouterr()]
    assert "CANARY" not in "".join(seen)
    for received in models.received:
        assert received.headers["authorization"] == "Bearer CANARY-K" and "x-team-token" not in received.headers


async def test_the_largest_context_and_what_a_perfect_cache_would_save(serve, monkeypatch):
    monkeypatch.setenv("SWITCHYARD_THEORETICAL_CACHE", "1")
    site = await serve('type = "passthrough"\ntarget = "weak"')
    for messages in ([user("a" * 5000)], [user("a" * 5000), user("b" * 5000)]):
        await site.ask(messages)
    weak = (await site.get("/v1/stats")).json["models"]["weak"]
    assert (weak["max_observed_context_tokens"], weak["theoretical_cache_hit_rate"]) == (
        PROMPT_TOKENS + OUTPUT_TOKENS,
        0.25,
    )
