"""Drills of real scripts, on both backends."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from msgspec import convert

from tests.lab import BASE_IMAGE
from tests.support import CHECKOUT, until
from tests.support.backends import TORCHRELAY, refusal
from tests.train.frameworks.models import write_tiny_gpt2
from torchrelay.cli.commands.drill import show
from torchrelay.drill.trials import DrillReport
from torchrelay.model.history import ActivitySeconds

ALL_FAULTS = ["evict", "resize", "resize", "kill", "hang"]
soak = pytest.mark.soak
pytestmark = pytest.mark.timeout(900)  # A drill waits for four pods in turn to import torch.


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Enters a directory with the scripts, whose defaults give a backend's jobs an image and an output."""

    def enter(backend, *more_defaults):
        folder = tmp_path / "project"
        shutil.copytree(CHECKOUT / "examples", folder / "examples", ignore=shutil.ignore_patterns("*.pyc"))
        for script in ("plain.py", "reader.py", "sharded.py"):
            shutil.copy(Path(__file__).with_name(script), folder)
        defaults = ["[tool.torchrelay]", f'output = "{backend.folder}/outputs"', *more_defaults]
        if hasattr(backend, "lab"):
            defaults += [f'image = "{BASE_IMAGE}"', f'data-dir = ["{backend.folder}"]']
        (folder / "pyproject.toml").write_text("\n".join(defaults))
        monkeypatch.chdir(folder)

    return enter


def drill(backend, *arguments, code=0):
    return json.loads(backend.cli("drill", "-o", "json", *arguments, code=code, timeout=600).stdout)


def outcomes(report):
    return [(each["fault"], each["outcome"]) for each in report["trials"]]


def names_of_jobs(backend):
    return [job.name for job in backend.client.list()]


def assert_ledger_agrees(backend, report):
    """Over the time from the first step of the first attempt to the first step of the last."""
    trials, job = report["trials"], backend.job(report["job"])
    history = backend.client.history(job.name)
    # A job's own times are in whole seconds.
    assert history.seconds.total == pytest.approx((job.finished_at - job.created_at).total_seconds(), abs=1)
    assert history.seconds.total == pytest.approx((history.until - history.created_at).total_seconds())

    ended, following = history.attempts[:-1], history.attempts[1:]
    assert [each.number for each in ended] == [each["attempt"] for each in trials]
    lost = [one.last_step - other.first_step for one, other in zip(ended, following, strict=True)]
    assert lost == [each["stepsLost"] for each in trials]

    worked = sum((each.seconds for each in ended), ActivitySeconds())
    waited = sum((each.seconds for each in following), ActivitySeconds())
    # The ledger's `saving` has a planned stop's save, and the snapshots between steps.
    stops_saves = sum(
        min(max(0, own.training + own.redone + own.saving - trial["steppingSeconds"]), own.saving)
        for own, trial in zip((each.seconds for each in ended), trials, strict=True)
        if trial["fault"] in ("evict", "resize")
    )
    booked = {
        "pauseSeconds": waited.queued + waited.restarting + worked.hung + stops_saves,
        "steppingSeconds": worked.training + worked.redone + worked.saving - stops_saves,
    }
    measured = {field: sum(each[field] for each in trials) for field in booked}
    for field, seconds in booked.items():
        own = measured[field]
        print(f"{field}: drill {own:.3f}, ledger {seconds:.3f}, {seconds / own - 1:+.1%}")
    for one, other, trial in zip(ended, following, trials, strict=True):
        print(trial, one.seconds, f"then restarting={other.seconds.restarting}", sep="\n  ")
    assert booked == pytest.approx(measured, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["local", pytest.param("cluster", marks=soak)], indirect=True)
def test_the_example_passes_and_the_ledger_agrees(backend, project, blocks, capsys):
    project(backend, "retry = 0", 'hang-after = "1s"')
    # On a slow machine, a periodic save could be newer than the last snapshot.
    blocks.fill({"--keep": "--keep -o json", "resumable.py": "resumable.py --save-every 1h"})
    output = blocks.run()
    report = json.loads(output[output.index("{") :])
    assert report["passed"]
    assert outcomes(report) == [(fault, "resumed") for fault in ALL_FAULTS]
    assert {each["judgedBy"] for each in report["trials"]} == {"weights"}
    assert {each["data"] for each in report["trials"]} == {"continues"}
    assert [each["stepsLost"] for each in report["trials"][:3]] == [0] * 3
    assert [each["resumedFrom"] for each in report["trials"]] == ["storage"] * 3 + ["memory"] * 2

    causes = [each.cause.kind for each in backend.client.history(report["job"]).attempts[:-1]]
    assert causes == [
        "Evicted" if hasattr(backend, "lab") else "Deleted",
        "Resized",
        "Resized",
        "Signal",
        "Hang",
    ]
    assert "resumed from step" in backend.cli("logs", report["job"]).stdout
    until(lambda: "Running" not in backend.pods(report["job"]).values(), "the kept job's pods to end")

    show(convert(report, DrillReport))
    blocks.shows(capsys.readouterr().out, varying="a real one would last .*")
    assert_ledger_agrees(backend, report)


def test_a_plain_script_passes_beside_a_real_job_of_its_name(local, project):
    project(local, 'name = "train"', "replace = true", "detach = true")
    Path("real.py").write_text(
        "import os, time\nopen(os.environ['TORCHRELAY_OUTPUT'] + '/last.pt', 'w').write('real')\n"
        "time.sleep(600)"
    )
    local.cli("run", "real.py")
    real = local.until_state("Running")

    report = drill(local, "plain.py", "primes", "saves-metrics")
    assert outcomes(report) == [
        ("evict", "resumed"),
        ("resize", "skipped"),
        ("kill", "resumed"),
        ("hang", "resumed"),
    ]
    for trial in (each for each in report["trials"] if each["outcome"] == "resumed"):
        # It has no handler for SIGTERM, so an eviction too sends it back to its one checkpoint.
        assert (trial["resumedStep"], trial["stepsLost"]) == (500, trial["lastStep"] - 500)
        assert trial["stepsLost"] > 0
    assert names_of_jobs(local) == ["train"]
    assert (local.job().uid, local.job().supervision.attempt.number) == (real.uid, 1)
    outputs = local.folder / "outputs"
    assert [str(each.relative_to(outputs)) for each in sorted(outputs.rglob("*"))] == [
        "train",
        "train/last.pt",
    ]
    assert (outputs / "train/last.pt").read_text() == "real"


@pytest.mark.parametrize(
    ("flaws", "reason"),
    [
        ("never-loads", "kill: it started over, with the weights that it began with; load the newest"),
        (
            "only-counts reports unseeded",
            "kill: it counts on from step 500, but with weights that it never had",
        ),
        pytest.param("never-loads reports", "kill: it started over", marks=soak),
        pytest.param("never-loads unseeded", "kill: it started over", marks=soak),
        pytest.param("only-counts", "kill: it started over", marks=soak),
        pytest.param(
            "half", "kill: it cannot be judged, as its checkpoint has a lower precision", marks=soak
        ),
        pytest.param("cannot-load", "kill: it crashed after the restart: rank 0", marks=soak),
        pytest.param("short", "ended after 19 steps, with no checkpoint on the way", marks=soak),
    ],
)
def test_a_flawed_script_fails(local, project, flaws, reason):
    project(local)
    done = local.cli("drill", "--faults=kill,hang", "plain.py", *flaws.split(), code=1)
    assert reason in done.stderr.splitlines()[-1]
    assert "[worker-0] starting from step" in done.stdout
    assert "hang" not in done.stdout
    assert "torchrelay-drill" not in done.stdout
    assert names_of_jobs(local) == []


@soak
def test_a_checkpoint_in_half_precision_is_judged_by_reported_steps_also_when_cold(local, project):
    project(local)
    [trial] = drill(local, "--faults=kill", "--no-warm-start", "plain.py", "half", "reports")["trials"]
    assert (trial["judgedBy"], trial["resumedStep"]) == ("reported steps", 500)


@pytest.mark.parametrize(
    "kind", ["fsdp", *(pytest.param(each, marks=soak) for each in ("tensor", "zero", "stages"))]
)
def test_a_sharded_models_weights_are_compared_at_any_size(local, project, kind):
    project(local)
    report = drill(local, "--workers=2", "--faults=resize,kill", "sharded.py", kind)
    assert [each["judgedBy"] for each in report["trials"]] == ["weights"] * 3
    assert [each["stepsLost"] for each in report["trials"][:2]] == [0, 0]


@soak
def test_a_rank_that_gets_rank_0s_expert_fails(local, project):
    project(local)
    report = drill(local, "--workers=2", "--faults=kill", "sharded.py", "experts", "saves-rank-0", code=1)
    assert report["problem"].startswith("kill: rank 1 came back with rank 0's weights, not its own")


@soak
def test_a_refused_resize_is_reported_and_the_other_faults_are_still_made(local, project):
    project(local)
    report = drill(local, "--workers=2", "sharded.py", "experts")
    assert outcomes(report) == [
        ("evict", "resumed"),
        ("resize", "refused"),
        ("kill", "resumed"),
        ("hang", "resumed"),
    ]
    assert report["notes"][0].startswith("resize was refused: ")
    assert names_of_jobs(local) == []


@pytest.mark.parametrize(
    ("fault", "options", "data"),
    [
        ("evict", "skips", "skips"),
        pytest.param("evict", "restarts", "starts again", marks=soak),
        pytest.param("evict", "repeats", "repeats", marks=soak),
        pytest.param("evict", "reshuffles unseeded", "", marks=soak),
        pytest.param("kill", "restarts saves-often", "starts again", marks=soak),
        pytest.param("kill", "repeats saves-often", "repeats", marks=soak),
    ],
)
def test_wrong_data_fails(local, project, fault, options, data):
    project(local)
    report = drill(local, f"--faults={fault}", "reader.py", *options.split(), code=1)
    assert report["problem"].startswith(f"{fault}: its data {data}")
    assert "session.batches" in report["problem"]
    assert names_of_jobs(local) == []


@soak
@pytest.mark.parametrize(
    ("options", "data"),
    [
        ("tiny compiled", "continues"),
        ("augments", "continues"),
        ("augments unseeded", "unknown"),
        ("tiny epochs", "unknown"),
        ("tiny epochs augments", "unknown"),
    ],
)
def test_correct_data_passes(local, project, options, data):
    project(local)
    report = drill(local, "--faults=evict,kill", "reader.py", *options.split())
    assert report["trials"][0]["data"] == data
    assert any("position in the data" in note for note in report["notes"]) is (data == "unknown")


def test_a_drill_is_not_steered_by_variables(local):
    Path("train.py").write_text(
        "import os; print([os.environ['TORCHRELAY_' + each] for each in ('FRESH', 'RESUME_FROM')])"
    )
    flags = ("-e", "TORCHRELAY_RESUME_FROM=real")
    assert "['', '']" in local.cli("drill", *flags, "train.py", code=1, env={"TORCHRELAY_FRESH": "1"}).stdout


@soak
def test_a_phases_long_limit_does_not_hold_the_hang_up(local, project):
    project(local)
    assert outcomes(drill(local, "--faults=hang", "plain.py", "in-a-phase")) == [("hang", "resumed")]


@soak
def test_a_script_that_never_saves_meets_no_fault(local, project):
    project(local)
    report = drill(local, "--timeout=40s", "plain.py", "never-saves", code=1)
    assert report["trials"] == []
    assert report["problem"].startswith("waited 40 s for a checkpoint; have it save more often")


@pytest.mark.parametrize(
    ("script", "reason", "shown"),
    [
        ("print('\\x1b[2J'); 1 / 0", "failed before any fault: rank 0", "\\x1b[2J"),
        ("print('all done')", "ended with no optimizer step; if it found the last checkpoint", "all done"),
        ("import time; time.sleep(600)", "waited 3 s for optimizer steps", ""),
    ],
)
def test_a_script_that_does_not_train_is_recognised(local, script, reason, shown):
    Path("train.py").write_text(script)
    done = local.cli("drill", f"--timeout={60 if shown else 3}s", "train.py", code=1)
    assert reason in done.stderr.splitlines()[-1]
    assert shown in done.stdout
    assert "\x1b" not in done.stdout
    assert names_of_jobs(local) == []


@pytest.mark.parametrize(
    ("backend", "number"), [("local", signal.SIGINT), ("cluster", signal.SIGTERM)], indirect=["backend"]
)
def test_an_interrupted_drill_removes_its_job(backend, project, number):
    project(backend)
    Path("idle.py").write_text("import time; time.sleep(600)")
    with subprocess.Popen([TORCHRELAY, "drill", "idle.py"], stderr=subprocess.PIPE, text=True) as process:
        name = next(line for line in process.stderr if "is created" in line).split()[2]
        backend.until_state("Running", name)
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert names_of_jobs(backend) == []


def test_a_job_that_cannot_start_is_explained_by_why(cluster, project):
    project(cluster)
    command = [TORCHRELAY, "drill", "-o", "json", "--timeout=4s", "--selector=rack=none", "plain.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        name = next(line for line in process.stderr if "is created" in line).split()[2]
        # It asks once, at its timeout, and the operator and the scheduler may take longer than that.
        process.send_signal(signal.SIGSTOP)
        try:
            with cluster.client as client:
                until(lambda: client.why(name).kind == "Selector", "the scheduler to object")
        finally:
            process.send_signal(signal.SIGCONT)
        assert "Traceback" not in process.stderr.read()
        problem = json.load(process.stdout)["problem"]
    assert process.returncode == 1
    assert problem.startswith("waited 4 s for optimizer steps; job plain-drill-")
    assert "rack=none" in problem
    assert names_of_jobs(cluster) == []


def test_the_callers_output_is_not_written_to(local):
    Path("train.py").write_text("import os; open(os.environ['TORCHRELAY_OUTPUT'] + '/last.pt', 'w')")
    real = local.folder / "real"
    local.cli("drill", "--keep", "train.py", code=1, env={"TORCHRELAY_OUTPUT": str(real)})
    assert os.listdir(real) == names_of_jobs(local)  # noqa: PTH208


ENDANGERING = """
import os, shutil, torch
torch.save({}, "new.pt"), torch.save({}, "new.pt"), open("real/notes.txt", "w"), open("real/1/last.pt")
for harm in (
    lambda: open("real/1/last.pt", "wb"),
    lambda: os.replace("new.pt", "real/1/last.pt"),
    lambda: os.remove("real/1/last.pt"),
    lambda: os.rename("real/1", "pruned"),
    lambda: shutil.rmtree("real", ignore_errors=True),
):
    try:
        harm()
    except RuntimeError:
        pass
torch.save({}, "real/1/last.pt")
"""


@pytest.mark.soak
def test_a_checkpoint_from_before_the_drill_is_left_alone(local):
    real = Path("real/1/last.pt")
    real.parent.mkdir(parents=True)
    real.write_text("weeks of work")
    Path("train.py").write_text(ENDANGERING)
    assert "real/1/last.pt is older than this drill" in drill(local, "train.py", code=1)["problem"]
    assert real.read_text() == "weeks of work"

    Path("train.py").write_text("open('real/1/last.pt', 'w')")
    drill(local, "--overwrite", "train.py", code=1)
    assert real.read_text() == ""


def test_faults_that_the_user_may_not_inject_are_named(cluster, project):
    project(cluster)
    resources = "pytorchjobs.kubeflow.org,secrets,pods,pods/log"
    cluster.kubectl(
        "create", "role", "jobs", "--verb=get,list,watch,create,patch,delete", f"--resource={resources}"
    )
    cluster.kubectl("create", "rolebinding", "jobs", "--role=jobs", "--user=ada")
    until(lambda: cluster.kubectl("auth", "can-i", "list", "pods", "--as=ada", check=False) == "yes\n")
    config = cluster.write_kubeconfig(cluster.folder / "ada", {"token": cluster.lab.token, "as": "ada"})
    report = drill(cluster, "--config", config, "--faults=evict,kill,hang", "plain.py", code=1)
    assert outcomes(report) == [("evict", "skipped"), ("kill", "skipped"), ("hang", "skipped")]
    for trial, right in zip(report["trials"], ("/eviction", "/exec", "/exec"), strict=True):
        assert right in trial["reason"]
        assert "ask the cluster's administrator" in trial["reason"]
    assert names_of_jobs(cluster) == []


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--replace", "touches no other"),
        ("--detach", "stays with its job"),
        ("--fresh", "leaves other jobs' checkpoints alone"),
        ("--resume-from=real", "leaves other jobs' checkpoints alone"),
        ("--faults=kil", "did you mean"),
        ("--faults=", "is unknown"),
        ("--timeout=0", "1s or more"),
    ],
)
def test_bad_flags_are_one_line(local, flag, advice):
    assert advice in refusal("drill", flag, "train.py")


@soak
@pytest.mark.parametrize("framework", ["lightning", "hf"])
def test_the_frameworks_examples_pass(local, project, framework):
    project(local)
    command = ["examples/lightning_digits.py"]
    if framework == "hf":
        command = [
            "examples/hf_finetune.py",
            "--model",
            write_tiny_gpt2(local.folder / "gpt2"),
            "--epochs=10",
        ]
    report = drill(local, "--workers=1:2", *command)
    assert outcomes(report) == [(fault, "resumed") for fault in ALL_FAULTS]
    assert [each["stepsLost"] for each in report["trials"][:3]] == [0, 0, 0]
    assert {each["judgedBy"] for each in report["trials"]} == {"weights"}
    assert len(report["notes"]) == 1
