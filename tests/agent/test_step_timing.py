"""The times that a rank takes, and their way into the history of a real job."""

import json
from types import SimpleNamespace

import pytest

from tests.lab import LabError
from tests.support import manifests, until
from tests.support.supervised import python_role, supervised
from torchrelay.agent.progress import ProgressCollector
from torchrelay.protocol import shared_progress
from torchrelay.protocol.shared_progress import SharedProgress


@pytest.mark.parametrize(
    ("to_beat", "happenings", "expected"),
    [
        pytest.param(0, [0, 1, 2], (2, 0, 0, 0), id="the first step is part of the start"),
        pytest.param(8, ["load", "", 5, 6, 7, 8, 9], (4, 5, 0, 2), id="steps up to the highest are redone"),
        pytest.param(7, [5, 6, "save", "", 7, 8], (2, 5, 1, 2), id="a save on the way is not"),
        pytest.param(7, [7, 8, 9], (2, 7, 0, 0), id="nothing is after a planned stop"),
        pytest.param(9, [5, 6, 7], (2, 5, 0, 1), id="an attempt may end before it has caught up"),
        pytest.param(
            0,
            [0, "save", "", 1, "save", "save: waiting for storage", "eval", "", "save"],
            (4, 0, 2, 0),
            id="saves count from the first step, once they end",
        ),
    ],
)
def test_a_rank_times_its_steps_and_saves(tmp_path, monkeypatch, to_beat, happenings, expected):
    """Each step or phase comes a second after the last."""
    agents = SharedProgress.create(str(tmp_path / "board"))
    agents.timer.set_step_to_beat(to_beat)
    ranks = SharedProgress(str(tmp_path / "board"))
    for second, happening in enumerate(happenings, start=1):
        monkeypatch.setattr(shared_progress, "monotonic", lambda second=second: second)
        (ranks.set_phase if isinstance(happening, str) else ranks.set_step)(happening)
    timing = agents.timer.read()
    assert (timing.began_at, timing.first_step, timing.saving_seconds, timing.redone_seconds) == expected
    assert timing.advanced_at == len(happenings)


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """Gives the progress after happenings by their seconds.

    Each is a reported step, "optimize", "optimize more" with another optimizer, or "print".
    """
    clock, shared = SimpleNamespace(now=1000), SharedProgress.create(str(tmp_path / "board"))
    monkeypatch.setattr(shared_progress, "monotonic", lambda: clock.now)
    monkeypatch.setattr(
        "torchrelay.agent.progress.time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now)
    )
    output, collector = SimpleNamespace(last_output_at=None), ProgressCollector()
    rank = SimpleNamespace(
        directory=SimpleNamespace(rank=0),
        shared_progress=shared,
        snapshot=shared.read(),
        stdout=output,
        stderr=output,
    )

    def run(happenings):
        for second, happening in happenings.items():
            clock.now = 1000 + second
            if happening == "print":
                output.last_output_at = clock.now
            elif happening in ("optimize", "optimize more"):
                shared.timer.on_optimizer_step()
                if happening == "optimize":
                    shared.count_optimizer_step()
            else:
                shared.set_step(happening)
            progress = collector.read([rank], [])
        return progress

    return run


def test_a_script_that_reports_once_an_epoch_trains_from_its_first_step(measure):
    assert measure(dict.fromkeys(range(5, 50), "optimize") | {50: 1}).began_at == 5
    assert measure({100: 2}).began_at == 5


def test_another_optimizers_step_is_progress_but_no_step(measure):
    progress = measure({5: "optimize", 7: "optimize more"})
    assert (progress.optimizer_steps, progress.stepped_at) == (1, 7)


def test_a_slow_start_does_not_excuse_a_stall(measure):
    assert measure({1: "print", 100: "print", 200: 0, 600: 1, 602: 2, 603: 3}).longest_pause == 2


SCRIPT = """
import os, pathlib, sys, time
from torchrelay.protocol.shared_progress import SharedProgress

board, attempt = SharedProgress.of_this_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1
for step in range(10 * attempt - 10, 10 * attempt + 6):
    board.set_step(step)
    time.sleep(0.01)
board.set_phase("save")
time.sleep(0.01)
board.set_phase("")
print("attempt", attempt, "is through", flush=True)
pathlib.Path(f"through-{attempt}").touch()
while not os.path.exists(f"end-{attempt}"):
    time.sleep(0.05)
sys.exit(3 if attempt == 1 else 0)
"""


@pytest.mark.own_operator
def test_the_history_outlasts_its_operator_and_its_pods(cluster):
    (cluster.folder / "steps.py").write_text(SCRIPT)
    role = python_role(cluster, "steps.py")
    cluster.apply(manifests.job(worker=role, annotations=supervised(), runPolicy={"cleanPodPolicy": "All"}))
    for attempt in (1, 2):
        until((cluster.folder / f"through-{attempt}").exists, f"attempt {attempt}")
        cluster.operator.kill()
        cluster.open_gate(f"end-{attempt}")
        cluster.operator.start()
    job = cluster.client.wait("train", timeout=120)
    cluster.until_pods({})

    history = cluster.client.history("train")
    assert history.seconds.total == pytest.approx((history.until - job.created_at).total_seconds())
    assert history.until.replace(microsecond=0) == job.finished_at
    first, second = history.attempts
    # The time from the last exit until the operator is back is unknown, if that takes more than 5 s.
    assert {name for name, seconds in history.seconds.items() if seconds} - {"unknown"} == {
        *("queued", "starting", "training", "saving", "restarting", "redone")
    }
    assert not first.seconds.unknown
    assert [(each.first_step, each.last_step) for each in history.attempts] == [(0, 15), (10, 25)]
    assert (first.cause.exit_code, first.tails[0].text, second.cause) == (3, "attempt 1 is through\n", None)

    # Nobody could read such a status, and the operator reads every job's.
    for edit in ({"bookedUntil": None}, {"attempts": [{}]}, {"activity": "napping"}):
        patch = json.dumps({"status": {"supervision": {"history": edit}}})
        with pytest.raises(LabError, match="history"):
            cluster.kubectl(
                "patch", "pytorchjob", "train", "--subresource=status", "--type=merge", "-p", patch
            )
