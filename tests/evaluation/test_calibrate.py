"""Fitting a rule to simulated trials, and the command itself on a real worker."""

import asyncio
import hashlib
import json
import math
import random

import aiohttp
import pytest
from msgspec.structs import replace

from minicpm_runtime.gateway.strategies.deferral_rule import Signals
from minicpm_runtime.runtime.calibration.fit import fit_rule
from minicpm_runtime.runtime.calibration.report import measure_rule, table
from minicpm_runtime.runtime.calibration.trials import Trial
from minicpm_runtime.runtime.evaluation.tasks import BUILT_IN_TASKS, read_tasks, split_tasks
from support.calibration import RULE, SURE, ZEROS
from support.daemon import Installation
from support.gateway import CHAT, Callers
from support.policy import body_of, who, why
from support.upstreams import MockUpstream

CONFIG = """
llm_clients.cloud = {{ format = "openai_chat", base_url = "{cloud}/v1" }}
targets.text = {{ id = "local", llm_client = "runtime" }}
targets.strong = {{ id = "strong", llm_client = "cloud" }}
[routes.agent]
id = "agent"
type = "capability_router"
policy = "cloud_allowed"
text_target = "text"
strong_target = "strong"
"""


def simulated(count, slope, seed):
    """Trials whose log-odds of being right are `slope` times their lowest log-probability, once that is centred."""
    draw, trials = random.Random(seed), []
    for number in range(count):
        signals = replace(ZEROS, min_logprob=draw.gauss(-2, 0.5), rating=draw.random())
        chance = 1 / (1 + math.exp(-slope * (signals.min_logprob + 2)))
        trials.append(Trial(str(number), "tasks", draw.random() < chance, signals))
    return trials


def measured(rule, trials):
    return measure_rule(rule, trials, model="m", rule_file="f", max_loss_points=5, fitting_tasks=0)


def test_the_fit_recovers_the_weights_that_made_the_data():
    rule = fit_rule(simulated(5000, 3, seed=0), 0.05)
    assert (rule.weights.min_logprob, rule.bias, rule.weights.rating) == pytest.approx((3, 6, 0), abs=0.4)


@pytest.mark.parametrize(("slope", "least", "most"), [(4, 36, 40), (0, 0, 5)])
def test_the_loss_holds_on_average_and_only_a_real_signal_beats_chance(slope, least, most):
    reports = [
        measured(fit_rule(simulated(150, slope, seed), 0.05), simulated(150, slope, seed + 99)) for seed in range(1, 41)
    ]
    assert 3.5 < sum(report.loss_points for report in reports) / len(reports) < 6
    assert least <= sum(report.beats_chance for report in reports) <= most
    assert all(("does not beat chance" in table(report)) != report.beats_chance for report in reports)
    assert all("delete that file" in table(report) for report in reports)


@pytest.mark.parametrize(("text", "echo"), [("She don't go.", 1), ("She doesn't go.", 0), ("Correct", 0), ("", 0)])
def test_a_reply_that_repeats_the_end_of_its_prompt_is_an_echo(text, echo):
    assert Signals.measure("Correct this: She don't go\n", 0.5, SURE, text).echo == echo


def test_too_few_tasks_to_show_the_loss_keep_nothing():
    trials = [replace(trial, correct=True) for trial in simulated(18, 0, seed=0)]
    assert measured(fit_rule(trials, 0.05), trials).local_share == 0
    assert measured(fit_rule(trials, 0.1), trials).local_share == 1


def test_the_report_against_known_figures():
    """Fisher's tea-tasting table: 4 of 8 are picked, and 3 of those are right."""
    sure, unsure = replace(ZEROS, rating=1), replace(ZEROS, rating=1, min_logprob=-2)
    cases = [(True, sure)] * 3 + [(False, sure), (True, ZEROS), (False, unsure), (False, unsure), (False, None)]
    report = measured(RULE, [Trial("", "", *case) for case in cases])
    assert (report.local_share, report.loss_points, report.random_share, report.oracle_share) == (
        0.5,
        12.5,
        0.25,
        0.625,
    )
    assert report.p_value == pytest.approx(17 / 70)
    assert report.local_share_interval == pytest.approx((0.2152, 0.7848), abs=1e-4)


def test_the_halves_share_no_task_and_split_each_category():
    tasks = read_tasks(BUILT_IN_TASKS)
    fitting, held_out = split_tasks(tasks)
    assert sorted(task.id for task in fitting + held_out) == sorted(task.id for task in tasks)
    for category in {task.category for task in tasks}:
        assert abs(sum(t.category == category for t in fitting) - sum(t.category == category for t in held_out)) <= 1


async def test_a_running_daemon_takes_up_the_rule_that_is_stored_under_its_files_digest(tmp_path):
    installation = Installation(tmp_path).with_model("local", layers=1)
    tasks = [{"prompt": "Say it.", "max_tokens": 4, "expect": {"pattern": "(?s)."}}] * 10
    (tmp_path / "tasks").write_text("\n".join(map(json.dumps, tasks)))
    flags = "calibrate", "--config", "config", "--tasks", "tasks", "--reasoning-tokens", 0
    body = body_of(CHAT, "agent", "Say it.", max_tokens=4) | {"temperature": 0}
    async with MockUpstream([["from the cloud"]]) as cloud, aiohttp.ClientSession() as session:
        (tmp_path / "config").write_text(CONFIG.format(cloud=cloud.url))
        assert "too few" in installation.run(*flags, "--limit", 9).stderr
        with installation.start("--config", "config", model=None) as daemon:
            result = await asyncio.to_thread(installation.run, *flags, "--max-loss", 50, "--json")
            assert result.returncode == 0 and not cloud.received, result.stderr
            reply = await Callers(daemon.url, session, daemon.key).post(CHAT, body)
    report = json.loads(result.stdout)
    assert (report["local_share"], report["loss_points"], report["random_share"]) == (1, 0, 1)
    assert report["rule_file"].endswith(f"{hashlib.sha256(installation.model_path.read_bytes()).hexdigest()}.json")
    assert who(reply) == "local" and why(reply).startswith("local by calibrated")
