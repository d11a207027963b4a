import ctypes
import sys

import pytest

from minicpm_runtime.worker.background import in_background
from minicpm_runtime.worker.linux import SLACK_NANOSECONDS, slack_timers

PR_GET_TIMERSLACK = 30


def slack():
    return ctypes.CDLL(None).prctl(PR_GET_TIMERSLACK)


@pytest.mark.skipif(sys.platform != "linux", reason="timer slack is Linux's")
def test_only_threads_started_within_the_block_keep_the_slack():
    before = slack()
    with slack_timers():
        inside = in_background(slack)
    assert (inside.result(), slack(), in_background(slack).result()) == (SLACK_NANOSECONDS, before, before)
