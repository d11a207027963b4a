import json
import shutil

import pytest

SCENARIOS = ["decode", "prefill:300", "depth:200", "streams:3", "cached:400"]


@pytest.mark.slow
def test_every_scenario_runs_at_its_exact_size_on_each_server(installation):
    peer = ["--peer"] if shutil.which("llama-server") else []
    flags = ["--model", "tiny", "--scenarios", ",".join(SCENARIOS), "--tokens", 12, "--runs", 2, "--json", *peer]
    bench = installation.run("bench", *flags)
    assert bench.returncode == 0, bench.stdout + bench.stderr
    servers = json.loads(bench.stdout)["servers"]
    assert list(servers) == ["minicpm-runtime", "llama-server"][: 1 + len(peer)]
    for server in servers.values():
        results = server["results"]
        assert list(results) == SCENARIOS
        assert all(len(result["runs"]) == 2 and result["median"] > 0 for result in results.values())
        assert [result["prompt_tokens"] for result in results.values()] == [64, 300, 200, 64, 400 + 3 * 50]
        assert [result["completion_tokens"] for result in results.values()] == [12, 1, 12, 12, 1]
        assert results["prefill:300"]["cached_tokens"] < 32
        assert results["cached:400"]["cached_tokens"] == pytest.approx(500, abs=24)


@pytest.mark.slow
def test_a_scenario_that_fails_is_named_and_the_rest_still_run(installation):
    bench = installation.run("bench", "--model", "tiny", "-s", "prefill:9000,decode", "--tokens", 4, "--runs", 1)
    assert bench.returncode == 1
    assert "prompt is too long" in bench.stdout
    assert "tok/s" in bench.stdout
