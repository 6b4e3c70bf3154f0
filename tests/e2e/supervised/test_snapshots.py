"""Crashes of a real job whose Session keeps snapshots in memory."""

import json
import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import until
from tests.support.manifests import job
from tests.support.supervised import python_role, supervised

TRAINEE = Path(__file__).with_name("snapshot_trainee.py")


class Training:
    def __init__(self, backend, *flags, name="train", **container):
        self.backend, self.name, self.folder = backend, name, backend.folder / name
        self.folder.mkdir()
        worker = python_role(backend, TRAINEE, str(self.folder), *flags, replicas=2, **container)
        backend.apply(job(name, worker=worker, annotations=supervised(), backoffLimit=999))

    def notes(self, file, attempt=None):
        """Return each note's rank and fields."""
        notes = (line.split() for line in self.backend.lines(f"{self.name}/{file}"))
        return [(int(rank), *fields) for number, rank, *fields in notes if attempt in (None, int(number))]

    def steps(self, attempt=None):
        return [int(each[1]) for each in self.notes("steps", attempt)]

    def until_steps(self, attempt, count):
        until(lambda: len(self.steps(attempt)) >= 2 * count, f"{count} steps of attempt {attempt}", 200)

    def lost_by(self, attempt):
        return max(self.steps(attempt)) - int(self.notes("ranks", attempt + 1)[0][2])

    def request_fault(self, rank, moment):
        (self.folder / "draft").write_text(moment)
        (self.folder / "draft").rename(self.folder / f"fault-{rank}")

    def finish(self, step=None):
        if step:
            (self.folder / "draft").write_text(str(step))
            (self.folder / "draft").rename(self.folder / "until")
        self.backend.cli("wait", self.name)
        return sorted(self.notes("weights"))


@pytest.mark.slow
def test_a_crash_on_the_cluster_resumes_from_memory_and_says_so(cluster):
    training = Training(cluster, "--width=64", "--wait=0.05", "--budget=1")
    training.until_steps(1, 8)
    training.request_fault(1, "optimizer")
    training.until_steps(2, 3)
    assert training.lost_by(1) <= 1
    why = cluster.cli("why", "train").stdout
    assert "it has a snapshot in memory of step" in why
    until(lambda: cluster.job().supervision.history.attempts[-1].from_snapshot, "the status to say so")
    assert "memory" in cluster.cli("history", "train").stdout
    assert not list(training.folder.glob("saves/checkpoint-*"))


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_job_with_no_memory_to_spare_runs_without_snapshots(cluster):
    """It needs about 1 GB, and two snapshots another 0.6."""
    limit = {"limits": {"memory": "1300Mi"}}
    training = Training(cluster, "--wait=0", "--steps=12", "--budget=1", resources=limit)
    assert len(training.finish()) == 2
    assert cluster.job().supervision.attempt.number == 1
    assert "no snapshots in memory" in cluster.cli("logs", "train").stdout


@pytest.mark.soak
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kind", [[], ["--fsdp"]], ids=["ddp", "fsdp2"])
def test_each_of_a_hundred_kills_loses_at_most_one_step(local, kind):
    chance, kills = random.Random(str(kind)), int(os.environ.get("KILLS", "100"))
    training = Training(local, "--width=128", "--wait=0.02", "--budget=1", *kind)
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
    last = max(training.steps()) + 100
    weights = training.finish(last)

    lost = [training.lost_by(attempt) for attempt in range(1, kills + 1)]
    assert max(lost) <= 1, lost
    history = json.loads(local.cli("history", "train", "-o", "json").stdout)
    assert history["attempts"][-1]["number"] == kills + 1
    assert (
        weights == Training(local, "--width=128", "--wait=0", f"--steps={last}", *kind, name="calm").finish()
    )
