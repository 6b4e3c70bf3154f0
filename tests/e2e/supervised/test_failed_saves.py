"""What users are told when a local job cannot save."""

import json

from tests.support import until

FULL_VOLUME = """
import os, signal, sys, time
from torchrelay.protocol.shared_progress import SharedProgress

signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
board = SharedProgress.of_this_rank()
board.set_step(0)
board.set_saved_step(40, "/data/step-40")
board.set_step(735)
board.set_save_failure(730, f"No space left on {os.environ['TORCHRELAY_JOB']}")
time.sleep(600)
"""
FAILURE = "the save of step 730 failed: No space left on default/train"


def start(local, *flags):
    (local.folder / "train.py").write_text(FULL_VOLUME)
    done = local.cli("run", "--name", "train", "--detach", *flags, "train.py", cwd=local.folder)
    until(lambda: (state := local.job().supervision) and state.save_failure, "the failure to be recorded")
    return done


def test_a_failed_save_and_the_steps_that_a_suspension_loses_show_everywhere(local):
    start(local, "--workers", "2")
    assert local.status()["supervision"]["saveFailure"]["step"] == 730
    assert local.cli("why", "train").stdout.startswith(f"job train is degraded: {FAILURE}\n")
    assert FAILURE in local.cli("history", "train").stdout

    assert FAILURE in local.cli("suspend", "train").stderr
    cause = until(lambda: local.job().supervision.last_cause, "the attempt to end")
    loss = f"the job was suspended, and the stop lost 695 steps: {FAILURE}"
    assert (cause.kind, cause.lost_steps, cause.message) == ("Suspended", 695, loss)
    shown = local.cli("get", "train", "--events").stdout
    assert "it is suspended, with 695 steps lost" in shown
    assert f"[SaveFailed] In attempt 1, {FAILURE}." in shown
    assert f"[StepsLost] Attempt 1 lost 695 steps as it stopped: {FAILURE}." in shown
    assert loss in local.cli("why", "train").stdout
    assert loss in local.cli("history", "train").stdout
    [attempt] = json.loads(local.cli("history", "train", "-o", "json").stdout)["attempts"]
    assert (attempt["lostSteps"], attempt["saveFailure"]["step"]) == (695, 730)


def test_replacing_a_job_says_that_the_old_one_lost_steps(local):
    start(local)
    assert f"lost 695 steps: {FAILURE}" in start(local, "--replace").stderr
