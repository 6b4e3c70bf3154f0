"""Crashes of a real job whose Session keeps snapshots in memory."""

import json
import os
import random
import re
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.support import until
from tests.support.manifests import job, on_spare
from tests.support.snapshots import ReferenceTraining, snapshots_held_by
from tests.support.supervised import python_role, supervised
from torchrelay.protocol.checkpoints import checkpoints_in


@pytest.mark.slow
def test_a_crash_on_the_cluster_resumes_from_memory_and_says_so(cluster):
    training = ReferenceTraining(cluster, "--width=64", "--wait=0.05", "--budget=1")
    training.until_steps(1, 8)
    training.request_fault(1, "optimizer")
    training.until_steps(2, 3)
    assert training.lost_by(1) <= 1
    why = cluster.cli("why", "train").stdout
    assert "it has a snapshot in memory of step" in why
    until(lambda: cluster.job().supervision.history.attempts[-1].from_snapshot, "the status to say so")
    assert "memory" in cluster.cli("history", "train").stdout
    assert not list(training.folder.glob("saves/checkpoint-*"))


@pytest.mark.slow
def test_a_job_that_fails_for_good_leaves_its_last_snapshot_in_storage(local):
    training = ReferenceTraining(local, "--width=64", "--wait=0.05", "--budget=1", retries=0)
    training.until_steps(1, 8)
    training.request_fault(1, "optimizer")
    local.cli("wait", "train", code=1)
    state = local.job().supervision
    assert [each.cause.kind for each in state.history.attempts] == ["Signal", "FinalSave"]
    assert (training.steps(2), training.lost_by(1) <= 1) == ([], True)
    assert [each.step for each in checkpoints_in(training.folder / "saves")] == [state.saved_step]
    assert state.saved_step == max(training.steps()) - training.lost_by(1)
    assert "was killed by SIGKILL" in local.cli("why", "train", code=None).stdout


@pytest.mark.slow
@pytest.mark.parametrize("kind", [pytest.param([], marks=pytest.mark.soak), ["--fsdp"]], ids=["ddp", "fsdp2"])
def test_a_spare_takes_over_from_a_node_that_loses_power_and_needs_no_storage(cluster, kind):
    flags = ["--width=128", "--budget=1", *kind]
    with cluster.lab.spare_node() as node:
        training = ReferenceTraining(
            cluster, *flags, "--wait=0.2", spares=1, first_pod=on_spare(node, only=False)
        )
        training.until_steps(1, 12)
        until(lambda: "Spare pods that run: 1 of 1" in cluster.cli("why", "train").stdout, "the spare")
        cluster.lab.kill(node)
        training.until_steps(2, 3)
    cause = cluster.job().supervision.last_cause
    assert (cause.kind, cause.node) == ("NodeLost", node)
    assert cause.message.endswith("its peers cannot reach it")
    assert training.lost_by(1) <= 2
    assert not list(training.folder.glob("saves/checkpoint-*"))

    last = max(training.steps()) + 25
    weights = training.finish(last)
    assert cluster.job().supervision.attempt.number == 2
    assert weights == ReferenceTraining(cluster, *flags, "--wait=0", f"--steps={last}", name="calm").finish()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [[], pytest.param(["--fsdp"], marks=pytest.mark.soak)], ids=["ddp", "fsdp2"])
def test_a_spare_takes_over_from_an_evicted_pod_through_memory_and_no_step_is_lost(cluster, kind):
    training = ReferenceTraining(cluster, "--width=768", "--wait=0.1", *kind, spares=1)
    training.until_steps(1, 5)
    until(lambda: "Spare pods that run: 1 of 1" in cluster.cli("why", "train").stdout, "the spare")
    cluster.evict("train-master-0")
    training.until_steps(2, 2)
    assert training.lost_by(1) == 0
    [saved] = checkpoints_in(training.folder / "saves")
    assert saved.step < max(training.steps(1)), "it trained on beside the save"
    until(lambda: cluster.job().supervision.history.attempts[-1].from_snapshot, "the status to say so")
    assert "StepsLost" not in cluster.event_reasons()


@pytest.mark.slow
def test_a_suspension_straight_after_a_shrink_through_memory_saves_the_last_step(local):
    training = ReferenceTraining(local, "--width=768", "--wait=0.1")
    training.until_steps(1, 5)
    local.cli("scale", "train", "--workers=3")
    training.until_steps(2, 6)
    (training.folder / "slow-start").touch()
    local.cli("scale", "train", "--workers=2")
    until(lambda: "attempt 3 starts" in local.cli("logs", "train", "--all").stdout, "the next attempt")
    last = max(training.steps(2))
    assert checkpoints_in(training.folder / "saves")[0].step < last == local.job().supervision.snapshot_step
    local.cli("suspend", "train")
    until(lambda: local.job().supervision.attempt.stopped_at, "the stop")
    (training.folder / "slow-start").unlink()
    local.until_pods({})
    assert checkpoints_in(training.folder / "saves")[0].step == max(training.steps()) >= last


@pytest.mark.soak
def test_nothing_is_left_in_memory_after_delete(local):
    training = ReferenceTraining(local, "--width=256", "--wait=0.05", "--budget=1")
    training.until_steps(1, 8)
    held = snapshots_held_by(*training.pids(1))
    assert sum(held.values()) > 4 * 12 * 6 * 256**2, "two snapshots in each of two pods"
    local.cli("delete", "train")
    assert held.keys().isdisjoint(snapshots_held_by(*psutil.pids()))


COMPILING = """
import os, signal, torch
from torch._dynamo.utils import counters
torch.compile(lambda x: x.sin() * {factor})(torch.ones(4))
print("hits:", counters["inductor"]["fxgraph_cache_hit"], flush=True)
if os.environ["TORCHRELAY_ATTEMPT"] == "1":
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_restart_finds_what_torch_has_compiled(backend):
    script = backend.folder / "compiling.py"
    script.write_text(COMPILING.format(factor=time.time_ns()))
    backend.apply(job(worker=python_role(backend, script), annotations=supervised()))
    backend.cli("wait", "train", timeout=800)
    assert re.findall(r"hits: (\d)", backend.cli("logs", "train", "--all").stdout) == ["0", "1"]


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_job_with_no_memory_to_spare_runs_without_snapshots(cluster):
    """It needs about 1 GB, and two snapshots another 0.6."""
    limit = {"limits": {"memory": "1300Mi"}}
    training = ReferenceTraining(cluster, "--wait=0", "--steps=12", "--budget=1", resources=limit)
    assert len(training.finish()) == 2
    assert cluster.job().supervision.attempt.number == 1
    assert "no snapshots in memory" in cluster.cli("logs", "train").stdout


@pytest.mark.soak
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kind", [[], ["--fsdp"]], ids=["ddp", "fsdp2"])
@pytest.mark.parametrize(
    ("width", "wait", "kills"),
    [(128, 0.02, 100), (768, 0.1, 20)],
    ids=["copied at once", "in the background"],
)
def test_each_of_many_kills_loses_at_most_one_step(local, kind, width, wait, kills):
    chance, flags = random.Random(str(kind)), [f"--width={width}", *kind]
    training = ReferenceTraining(local, *flags, f"--wait={wait}", "--budget=1")
    for attempt in range(1, kills + 1):
        training.until_steps(attempt, 8 if attempt == 1 else 2)
        moment, victims = chance.choice(["optimizer", "copy", "", ""]), chance.choice([[0], [1], [0, 1]])
        if moment:
            training.request_fault(victims[0], moment)
            continue
        time.sleep(chance.random() / 10)
        for rank, pid, _ in training.notes("ranks", attempt):
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL if rank in victims else 0)
    training.until_steps(kills + 1, 2)
    assert not list(training.folder.glob("saves/checkpoint-*")), "storage had nothing to resume from"
    last = max(training.steps()) + round(2 / wait)
    weights = training.finish(last)

    lost = [training.lost_by(attempt) for attempt in range(1, kills + 1)]
    assert max(lost) <= 1, lost
    history = json.loads(local.cli("history", "train", "-o", "json").stdout)
    assert history["attempts"][-1]["number"] == kills + 1
    assert weights == ReferenceTraining(local, *flags, "--wait=0", f"--steps={last}", name="calm").finish()


@pytest.mark.soak
def test_the_log_says_when_a_snapshot_was_lost_with_its_pods(local):
    training = ReferenceTraining(local, "--width=64", "--wait=0.05", "--budget=1")
    training.until_steps(1, 40)
    agents = [psutil.Process(pid).parent() for pid in training.pids(1)]
    for agent in agents:
        agent.kill()
    training.until_steps(2, 1)
    assert "it was lost with its pods" in local.cli("logs", "train", "--all").stdout
