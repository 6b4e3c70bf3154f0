"""A busy machine is no fault, though a node that is silent for three seconds may count as lost."""

import os
import subprocess
import time
from contextlib import ExitStack

import psutil
import pytest

from tests.support.snapshots import ReferenceTraining

HOUR = 3600
# It yields to the soak tests, which are the heavier load, and takes whatever they leave.
BUSY_LOOP = ["nice", "-19", "sh", "-c", "echo 19 >/proc/self/autogroup; while :; do :; done"]


@pytest.mark.hour
@pytest.mark.timeout(HOUR + 600)
def test_an_hour_with_every_core_saturated_ends_no_attempt(cluster):
    training = ReferenceTraining(cluster, "--width=128", "--wait=0.5")
    training.until_steps(1, 5)
    pods = cluster.objects("pods").values()
    assert len({pod["spec"]["nodeName"] for pod in pods}) == 2, "the pods probe each other"
    with ExitStack() as stack:
        for _ in range(os.cpu_count()):
            loop = stack.enter_context(subprocess.Popen(BUSY_LOOP, start_new_session=True))
            stack.callback(loop.kill)
        psutil.cpu_percent()
        time.sleep(HOUR)
        assert psutil.cpu_percent() > 98
    training.until_steps(1, max(training.steps()) + 5)
    state = cluster.job().supervision
    assert (state.attempt.number, state.attempt.stopped_at, state.last_cause) == (1, None, None)
