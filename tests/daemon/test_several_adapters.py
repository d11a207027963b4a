import os
import signal

import pytest

from support.daemon import wait_for


@pytest.mark.slow
def test_conversations_spread_over_the_workers_and_stay_with_their_cache(installation):
    def cached(name, turns):
        messages = [{"role": "user", "content": f"{name} " * 40}]
        messages += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "More"}] * turns
        return daemon.ask(1, messages=messages).usage.prompt_tokens_details.cached_tokens

    with installation.start("--adapter", "0", "--adapter", "0", "--gpu-memory-mb", 1000) as daemon:
        workers = [worker for worker in daemon.record()["workers"] if worker["role"] == "text"]
        assert [worker["memory"]["budget_bytes"] for worker in workers] == [500 << 20] * 2
        assert [cached(name, 0) for name in ("ant", "bee")] == [0, 0]
        assert min(cached(name, 1) for name in ("bee", "bee", "ant")) >= 32

        os.kill(workers[0]["pid"], signal.SIGKILL)
        wait_for(lambda: daemon.get("/v1/status")[1]["workers"][0]["failures"])
        assert daemon.get("/health")[0] == 200
        assert cached("ant", 2) == 0 and cached("bee", 2) >= 32
