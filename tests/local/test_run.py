"""`run`: a script, its ranks and their environment."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import DIGITS
from tests.support.backends import TORCHRELAY, refusal
from tests.support.digits import assert_trained

SHOW = """
import json, os, sys
with open(f"rank{os.environ['RANK']}.json", "w") as file:
    json.dump({**os.environ, "argv": sys.argv[1:], "cwd": os.getcwd()}, file)
"""


@pytest.fixture
def show(local):
    """Runs a script that notes what each rank got, and gives that by rank."""
    (local.folder / "show.py").write_text(SHOW)

    def show(*flags, arguments=(), launcher=("run",), **options):
        local.cli(*launcher, *flags, "show.py", *arguments, **options)
        return [json.loads(file.read_text()) for file in sorted(local.folder.glob("rank*.json"))]

    return show


def test_two_trainings_at_once_keep_apart(local):
    command = [TORCHRELAY, "run", "--workers", "2", DIGITS, "--backend", "gloo", "--seed"]
    runs = [subprocess.Popen([*command, seed], stdout=subprocess.PIPE, text=True) for seed in "12"]
    outputs = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0]
    for output in outputs:
        assert_trained(output, 2)
        assert "[worker-0] epoch 1/20" in output
    assert outputs[0].split("sha256")[1][:17] != outputs[1].split("sha256")[1][:17]
    assert [job.state for job in local.client.list()] == ["Succeeded"] * 2


@pytest.mark.slow
def test_the_demo_survives_its_kill(blocks, local):
    shutil.copytree(DIGITS.parent, "examples")
    blocks.fill(laptop=socket.gethostname())
    output = blocks.run()
    blocks.shows(output)
    assert re.search("resumed from step (209|210) at world size 2", output), (
        "rank 0 may be killed in its copy of step 210"
    )
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", output)[1]) >= 95
    state = local.job("demo").supervision
    assert (state.attempt.number, state.attempt.cold_reason, state.last_cause.rank) == (2, "", 1)

    assert "succeeded" in blocks.step("torchrelay why")
    assert "SIGKILL" in blocks.step("torchrelay history")
    blocks.step("torchrelay history")
    assert "SIGKILL" in Path("demo.html").read_text()


def test_ranks_get_what_torchrun_gives(show):
    torchrun = str(Path(sys.executable).with_name("torchrun"))
    theirs = show("--standalone", "--nproc-per-node=2", "--max-restarts=3", launcher=(), program=torchrun)
    ours = show("--nproc-per-node=2")
    for reference, rank in zip(theirs, ours, strict=True):
        added = (
            set(reference) - set(os.environ) - {"TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_SIGNALS_TO_HANDLE"}
        )
        assert added <= set(rank)
        chosen = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"}
        assert {name: rank[name] for name in added - chosen} == {
            name: reference[name] for name in added - chosen
        }


def test_ranks_are_numbered_across_pods(show):
    ranks = show("--workers=2", "--nproc-per-node=2")
    assert [(each["RANK"], each["GROUP_RANK"], each["LOCAL_RANK"]) for each in ranks] == [
        ("0", "0", "0"),
        ("1", "0", "1"),
        ("2", "1", "0"),
        ("3", "1", "1"),
    ]
    assert len({(each["MASTER_ADDR"], each["MASTER_PORT"], each["WORLD_SIZE"]) for each in ranks}) == 1


def test_text_reaches_the_script_as_typed(show, local):
    words = ["--local", "-n", "--", "a b", "$(HOME)", "$$", "$(A)$$(A)", "x=1,2", "é\n#", "", "--help"]
    [rank] = show("-e", "A=1,b=$(A)", arguments=words)
    assert (rank["argv"], rank["A"], rank["cwd"]) == (words, "1,b=$(A)", str(local.folder))


def test_the_callers_environment_is_inherited_and_never_stored(show):
    [rank] = show(env={"API_TOKEN": "s3cret"})
    assert rank["API_TOKEN"] == "s3cret"
    stored = list(Path(os.environ["TORCHRELAY_HOME"]).rglob("*.json"))
    assert stored
    assert not any("s3cret" in path.read_text() for path in stored)


def test_the_users_files_do_not_shadow_our_modules(local):
    for name in ("json", "socket", "asyncio", "torchrelay"):
        (local.folder / f"{name}.py").write_text("raise SystemExit('shadowed')")
    (local.folder / "train.py").write_text("print('trained')")
    assert local.cli("run", "train.py").stdout == "trained\n"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        pytest.param(["--workers=2"], ["4,5", "4,5", "6,7", "6,7"], id="equal shares and a rank for each"),
        pytest.param(["--workers=2", "--gpus=1"], ["4", "5"], id="as requested"),
        pytest.param(["--workers=5"], ["4,5,6,7"] * 5, id="too few to share out"),
    ],
)
def test_gpus_are_shared_out(show, flags, expected):
    ranks = show(*flags, env={"CUDA_VISIBLE_DEVICES": "4,5,6,7"})
    assert [each["CUDA_VISIBLE_DEVICES"] for each in ranks] == expected


def test_detach_prints_the_name_and_the_job_goes_on(local):
    (local.folder / "My Train.py").write_text("print('done')")
    name = local.cli("run", "--detach", "My Train.py").stdout.strip()
    assert name.startswith("my-train-")
    local.cli("wait", name)
    assert local.cli("logs", name).stdout == "done\n"
    duplicate = refusal("run", "--name", name, "My Train.py")
    assert f"Job {name} already exists. Use --replace, or another --name." in duplicate


def test_only_what_the_user_gave_is_noted_as_unused(local, monkeypatch):
    (local.folder / "train.py").touch()
    (local.folder / "settings").write_text("imagePullSecrets=registry\n")
    monkeypatch.setenv("ARENA_CONFIG", str(local.folder / "settings"))
    assert local.cli("run", "--dry-run", "train.py").stderr == ""
    noted = local.cli("run", "--dry-run", "--image=i", "--selector=a=b", "train.py").stderr
    assert noted.endswith("unused on this machine: image, nodeSelector\n")


def test_a_restart_is_reported_on_stderr(local):
    # `run` tells no restart of a job that it finds finished, so the second attempt waits.
    script = """
import os, sys, time
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    sys.exit(7)
while not os.path.exists("told"):
    time.sleep(0.05)
"""
    (local.folder / "train.py").write_text(script)
    with subprocess.Popen([TORCHRELAY, "run", "train.py"], stderr=subprocess.PIPE, text=True) as run:
        try:
            assert "exited with code 7" in next(line for line in run.stderr if "is restarting" in line)
        finally:
            local.open_gate("told")
        assert "Traceback" not in run.stderr.read()
    assert run.returncode == 0


def test_dry_run_prints_a_job_that_apply_runs(local):
    (local.folder / "train.py").write_text("import os; print(os.environ['WORLD_SIZE'])")
    printed = local.cli("run", "--dry-run", "--name=train", "--workers=3", "train.py").stdout
    assert list(yaml.safe_load(printed)["spec"]["pytorchReplicaSpecs"]) == ["Worker"]
    assert local.client.list() == []
    local.cli("apply", "-f", "-", input=printed)
    assert local.cli("logs", "train", "-f").stdout == "3\n"


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ([], "no script was given"),
        (["missing.py"], "check the path"),
        (["python", "train.py"], "leave it out"),
        (["--workers=0", "train.py"], "must be 1 or more"),
        (["--workers=3:1", "train.py"], "write 1:3"),
        (["--workers=0:2", "train.py"], "write one like 2:4"),
        (["--hang-after=soon", "train.py"], "--hang-after: 'soon' is not a duration"),
        (["--shell=bash", "train.py"], "with no shell"),
        (["--syncMode", "git", "train.py"], "--syncMode is for 'submit'"),
        (["--supervise", "train.py"], "always supervises"),
        (["--workers=999", "train.py"], "too many for one machine"),
        (["--nproc-per-node=many", "train.py"], "auto, cpu or gpu"),
        (["--nproc-per-node=gpu", "train.py"], "has none"),
        (["--name=My_Job", "train.py"], "such as 'my-job'"),
        (["-e", "NAME", "train.py"], "KEY=VALUE"),
        (["--wrokers=2", "train.py"], "unrecognized"),
        (["train.py", os.fsdecode(b"\xff")], "UTF-8"),
    ],
)
def test_bad_arguments_start_nothing(local, arguments, advice):
    (local.folder / "train.py").touch()
    assert advice in refusal("run", *arguments)
    assert local.client.list() == []
