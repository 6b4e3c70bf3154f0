"""A job's own output: through `--replace`, `cp` and `delete`."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.e2e.projects import names_in
from tests.lab import BASE_IMAGE
from tests.support import until
from tests.support.backends import refusal
from tests.support.manifests import job
from torchrelay.dialects.output import declared_output
from torchrelay.dialects.registry import normalise, to_job

OUTPUT = "--output=results:/results"
SAVES_WHEN_STOPPED = """
import os, pathlib, signal, sys, time
output = pathlib.Path(os.environ["TORCHRELAY_OUTPUT"])
def save(*_):
    time.sleep(1)
    (output / "saved").write_text("the last step")
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
pathlib.Path("scratch.txt").write_text("in the working folder")
(output / "weights").mkdir()
(output / "weights/model.pt").write_bytes(bytes(range(256)) * 20000)
(output / "latest").symlink_to("weights")
(output / "started").touch()
time.sleep(600)
"""
RESUMES = """
import os
print("found", open(os.environ["TORCHRELAY_OUTPUT"] + "/saved").read())
"""
SESSION = """
import os, time, torch
from torchrelay.train import Session
torch.distributed.init_process_group("gloo")
with Session(model=torch.nn.Linear(1, 1)) as session:
    for step in session.steps({last}):
        torch.distributed.barrier()
        if os.environ["RANK"] == "0":
            with open(os.environ["TORCHRELAY_OUTPUT"] + "/steps", "a") as file:
                print(step, file=file)
        time.sleep(0.1)
"""


def test_an_output_outlives_new_code_and_the_job_and_can_be_copied_all_along(backend, project_in, tmp_path):
    project, here = project_in(backend), tmp_path / "here"
    project.write({"train.py": SAVES_WHEN_STOPPED})
    assert project.run(OUTPUT, "--detach").stdout == "train\n"
    output, first = project.output(), backend.job().uid
    until((output / "started").exists)
    assert f"{backend.job().output}\n" in backend.cli("get", "train").stdout

    backend.cli("cp", "train:latest", f"{here}/")
    assert (here / "latest/model.pt").read_bytes() == bytes(range(256)) * 20000
    assert backend.client.copy("train", "scratch.txt", here).read_text() == "in the working folder"
    assert "there is no" in refusal("cp", "train:nothing", here)
    assert names_in(here) == ["latest", "scratch.txt"]

    project.write({"train.py": RESUMES})
    project.run("--replace", "--cpu=much", code=1)
    if not project.is_local:
        assert "no Secret 'typo'" in project.run("--replace", "--env-from-secret=typo", code=1).stderr
    assert (backend.job().uid, backend.job().state) == (first, "Running")
    assert project.run("--replace").stdout == "found the last step\n"

    until(lambda: not backend.job().chief.is_running)
    assert backend.cli("cp", "train", here).stdout == f"{here}/train\n"
    assert (here / "train/saved").read_text() == "the last step"
    assert (here / "train/latest").readlink() == Path("weights")
    if not project.is_local:
        until(lambda: list(backend.objects("pods")) == ["train-worker-0"])
        assert "only while a pod runs" in refusal("cp", "train:/etc/hosts", here)

    deleted = backend.cli("delete", "train")
    assert (output / "saved").exists()
    if project.is_local:
        assert f"its output stays in {output}" in deleted.stderr
        assert "may resume" in project.run().stderr


def test_a_plain_job_has_its_output_directory_too(backend, project_in):
    project = project_in(backend)
    backend.submit(OUTPUT, "--data=results:/all", "echo done > $TORCHRELAY_OUTPUT/result")
    backend.cli("wait", "train")
    assert (project.output() / "result").read_text() == "done\n"


def test_a_local_output_is_always_set_and_only_an_empty_one_ever_goes(local):
    keeps = job("keeps", master=local.role("echo 1 > $TORCHRELAY_OUTPUT/result"), ttlSecondsAfterFinished=0)
    local.apply([keeps, job(master=local.role("test -d $TORCHRELAY_OUTPUT"))])
    outputs = local.client.wait("train").succeeded and Path(local.job().output).parent
    until(lambda: [each.name for each in local.client.list()] == ["train"])
    local.cli("prune", "--since=0s")
    assert [str(each.relative_to(outputs)) for each in outputs.rglob("*")] == ["keeps", "keeps/result"]


def test_locally_a_directory_that_is_here_keeps_its_path(local):
    local.submit(f"--data-dir={local.folder}", "--output=runs", "echo done > $TORCHRELAY_OUTPUT/result")
    local.cli("wait", "train")
    assert local.lines("runs/train/result") == ["done"]


@pytest.mark.parametrize(
    ("value", "output"),
    [("/runs/$$(date)", "/runs/$(date)"), ("$(ROOT)/a", "/runs/a"), ("$(POD)/a", ""), ("$(OWN)/a", "")],
)
def test_an_output_is_unknown_only_if_it_refers_to_what_the_pod_alone_knows(value, output):
    env = [
        {"name": "ROOT", "value": "/runs"},
        {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        {"name": "OWN", "value": "/runs/$(POD)"},
        {"name": "TORCHRELAY_OUTPUT", "value": value},
    ]
    master = {"template": {"spec": {"containers": [{"name": "pytorch", "image": "i", "env": env}]}}}
    assert declared_output(to_job(normalise(job(master=master)))) == output


@pytest.mark.soak
def test_a_session_loses_no_step_to_new_code_and_get_shows_its_checkpoint(backend, project_in):
    project = project_in(backend)
    project.write({"train.py": SESSION.format(last=10**6)})
    project.run(OUTPUT, "--workers=2", "--detach")
    steps = project.output() / "steps"
    until(lambda: steps.exists() and len(steps.read_text().split()) > 5, seconds=250)
    project.write({"train.py": SESSION.format(last="session.step + 5")})
    project.run("--replace", "--workers=2")

    done = [int(step) for step in steps.read_text().split()]
    assert done == list(range(done[0], done[-1] + 1))
    shown = backend.cli("get", "train").stdout
    assert re.search(rf"Checkpoint: +{backend.job().output}/checkpoint-\S+, step \d+, \d+[sm] ago", shown), (
        shown
    )


def test_an_output_that_would_die_with_the_pod_is_refused(idle_cluster):
    for flag in ("--output=/tmp/runs", "--output=file:///tmp/runs"):
        assert "would be lost with its pod" in idle_cluster.submit(flag, "true", code=1).stderr


@pytest.mark.parametrize("hidden", [pytest.param("tar", marks=pytest.mark.soak), "python"])
def test_either_python_or_tar_is_enough_for_cp(cluster, tmp_path, hidden):
    programs = cluster.folder / "bin"
    programs.mkdir()
    for name in {"sh", "sleep", "readlink", "tar"} - {hidden}:
        (programs / name).symlink_to("/bin/busybox")
    if hidden != "python":
        (programs / "python3").symlink_to(Path(os.path.realpath(sys.executable)))
    (cluster.folder / "data/inner").mkdir(parents=True)
    (cluster.folder / "data/inner/file").write_text("content")
    os.link(cluster.folder / "data/inner/file", cluster.folder / "data/twin")
    cluster.apply(job(master=cluster.role("gate end", env=[{"name": "PATH", "value": str(programs)}])))
    cluster.until_pods({"master-0": "Running"})

    copied = cluster.client.copy("train", f"{cluster.folder}/data", tmp_path / "copy")
    assert [(copied / name).read_text() for name in ("inner/file", "twin")] == ["content"] * 2


@pytest.mark.parametrize("backend", ["local", pytest.param("cluster", marks=pytest.mark.soak)], indirect=True)
def test_a_sweep_from_a_shell_loop_is_awaited_by_one_command(backend, project_in):
    project = project_in(backend)
    script = 'import os, sys; open(os.environ["TORCHRELAY_OUTPUT"] + "/seed", "x").write(sys.argv[1])'
    defaults = (
        f'image = "{BASE_IMAGE}"\noutput = "results:/results"\nno-warm-start = true\nlabel.sweep = "seeds"'
    )
    project.write({"train.py": script, "pyproject.toml": f"[tool.torchrelay]\n{defaults}"})
    loop = 'set -e; for seed in $(seq 20); do "$0" run --detach train.py $seed; done'
    names = backend.cli("-c", loop, Path(sys.executable).with_name("torchrelay"), program="sh").stdout.split()

    assert "20 of 20 jobs succeeded" in backend.cli("wait", "-l", "sweep=seeds").stderr
    assert [(project.output(name) / "seed").read_text() for name in names] == [str(n + 1) for n in range(20)]
    assert len(backend.cli("delete", "-l", "sweep").stdout.splitlines()) == 20
    assert backend.client.list() == []
