"""`--fresh`, `--resume-from`, `--keep-every` and `checkpoints`, on real Sessions."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import yaml

from tests.support import CHECKOUT, until
from tests.support.backends import refusal
from torchrelay import Client, InvalidArguments, PyTorchJobBuilder
from torchrelay.dialects.output import declared_variables
from torchrelay.dialects.registry import outline
from torchrelay.protocol.checkpoints import CheckpointName, Manifest, Origin

OUTPUT = "--output=results:/results"
SESSION = """
import os, torch
from torchrelay.train import Session
with Session(os.environ.get("WHERE"), model=torch.nn.Linear(1, 1), save_every=2, keep=2) as session:
    print("from step", session.step)
    for step in session.steps(int(os.environ["STEPS"])):
        if step == int(os.environ.get("DIES_AT", -1)) and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            while not any(each.endswith(f"step-{step - 1}") for each in os.listdir(os.environ["WHERE"])):
                pass
            os.kill(os.getpid(), 9)
"""


def listed(backend, name="train"):
    return json.loads(backend.cli("checkpoints", name, "-o", "json").stdout)


def summary(backend, name="train"):
    """Each step, with `*` if a resume would take it, `m` for a milestone and `!` for damage."""
    marks = {"resumes": "*", "milestone": "m", "damage": "!"}
    return [
        f"{each['step']}{''.join(marks[key] for key in marks if each[key])}" for each in listed(backend, name)
    ]


def starts(output):
    return [int(step) for step in re.findall(r"^from step (\d+)", output, re.MULTILINE)]


def store(directory, serial, step, job="default/train", lineage="first"):
    """A checkpoint as a Session commits it."""
    path = Path(directory, str(CheckpointName(1, serial, step)))
    path.mkdir(parents=True)
    (path / "tensors").write_text("12345")
    origin, files = Origin(job, "an earlier run", lineage, ""), {"tensors": "5 bytes, crc32 0"}
    (path / "manifest.json").write_bytes(Manifest(world_size=2, files=files, origin=origin).encode())
    return path


def variables_of(backend, *flags):
    [manifest] = yaml.safe_load_all(backend.cli("run", "--dry-run", *flags, "train.py").stdout)
    return declared_variables(outline(manifest))


@pytest.mark.soak
def test_the_manuals_way_back_to_a_milestone(local, project_in, blocks, monkeypatch):
    project_in(local).write({"train.py": SESSION})
    monkeypatch.setenv("STEPS", "12")
    blocks.step("torchrelay run --name tune --keep-every")
    table = blocks.step("torchrelay checkpoints")
    assert summary(local, "tune") == ["12*m", "10", "8m", "4m"]
    assert starts(blocks.step("torchrelay run --name tune --replace --resume-from")) == [4]
    assert starts(blocks.step("torchrelay run --name other --resume-from tune")) == [12]
    before = {each["path"] for each in listed(local, "tune")}
    assert starts(blocks.step("torchrelay run --name tune --replace --fresh")) == [0]
    assert before < {each["path"] for each in listed(local, "tune")}
    blocks.shows(table, varying=r" /\S+")


@pytest.mark.soak
def test_flags_apply_until_the_job_has_saved_and_are_not_inherited(local, project_in):
    project = project_in(local)
    project.write({"train.py": SESSION})
    where = f"-eWHERE={local.folder}/shared"
    project.run(where, "-eSTEPS=4")
    assert "--resume-from train" in project.run(where, "-eSTEPS=6", name="b", code=1).stderr

    done = project.run(where, "-eSTEPS=10", "-eDIES_AT=7", "--replace", "--resume-from=train", name="b")
    assert starts(done.stdout) == [4, 6]
    # The directory's newest are now those of b.
    assert starts(project.run(where, "-eSTEPS=6", "--resume-from=train", name="c").stdout) == [4]
    assert [each["step"] for each in listed(local, "b") if each["resumes"]] == [10]

    done = project.run(where, "-eSTEPS=14", "-eDIES_AT=13", "--replace", "--fresh")
    assert starts(done.stdout) == [0, 12]
    assert starts(project.run(where, "-eSTEPS=16", "--replace").stdout) == [14]


@pytest.mark.soak
def test_another_jobs_claim_is_listed_and_mounted(cluster, project_in):
    project, root = project_in(cluster), cluster.folder / "volume"
    project.write({"train.py": "import time; time.sleep(600)"})
    owner = f"{cluster.namespace}/train"
    store(root / "train", 1, 10, owner), store(root / "train", 2, 20, owner).joinpath("tensors").unlink()
    store(root / "gone", 1, 5, f"{cluster.namespace}/gone")
    project.run(OUTPUT, "--detach")
    cluster.until_state("Running")
    assert summary(cluster) == ["20!", "10*"]
    cluster.cli("suspend", "train")
    cluster.until_pods({})
    assert listed(cluster)[1]["path"] == "/results/train/checkpoint-0001-000001-step-10"

    def source_of(name, *flags):
        project.run("--detach", *flags, name=name)
        return declared_variables(outline(cluster.job(name).manifest))["TORCHRELAY_RESUME_FROM"]

    assert source_of("beside", OUTPUT, "--resume-from=gone") == "/results/gone"
    assert "there is no job typo" in project.run(OUTPUT, "--resume-from=typo", name="x", code=1).stderr
    assert "none of the job's volumes" in project.run("--resume-from=/home/me", name="x", code=1).stderr
    assert source_of("moved", "--data=results:/all", "--resume-from=train") == "/all/train"
    path = source_of("apart", "--resume-from=train")
    cluster.until_state("Running", "apart")
    assert "step-10" in cluster.cli("attach", "apart", "--", "ls", path).stdout
    until(lambda: not any("-cp-" in name for name in cluster.objects("pods")))


@pytest.mark.soak
def test_a_session_resumes_from_another_job_on_a_cluster(cluster, project_in):
    project = project_in(cluster)
    project.write({"train.py": SESSION})
    project.run(OUTPUT, "-eSTEPS=8", "-eWHERE=/results/mine", "--keep-every=2")
    assert summary(cluster) == ["8*m", "6m", "4m", "2m"]
    assert starts(project.run(OUTPUT, "-eSTEPS=10", "--resume-from=train", name="next").stdout) == [8]
    assert starts(project.run(OUTPUT, "-eSTEPS=12", "--resume-from=next", name="last").stdout) == [10]
    again = (OUTPUT, "-eSTEPS=6", "-eWHERE=/results/mine", "--replace")
    assert "choose among 2, 4, 6, 8" in project.run(*again, "--resume-from=3", code=1).stderr
    assert starts(project.run(*again, "--resume-from=4").stdout) == [4]
    assert starts(project.run(*again, "--fresh").stdout) == [0]


def test_a_deleted_jobs_checkpoints_are_listed_without_torch(local):
    with local.client as client:
        output = Path(client.backend.default_output("default", "train"))
    store(output / "phase", 1, 30, lineage="abandoned")
    store(output / "phase", 2, 10)
    (store(output / "phase", 3, 20) / "tensors").write_text("cut")
    (store(output / "phase", 4, 25) / "manifest.json").write_text("{")
    store(output / "phase", 5, 99, job="default/stranger")
    assert summary(local) == ["99", "25!", "20!", "10*", "30"]
    assert summary(local, f"{output}/phase")[0] == "99*"
    table = local.cli("checkpoints", "train").stdout.splitlines()
    assert table[3].endswith("damaged: tensors has changed its size")
    assert table[4].split()[4:6] == ["2", "default/train"]

    code = (
        "import sys, torchrelay; torchrelay.Client().checkpoints('train'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert "nothing" in refusal("checkpoints", "nothing")
    assert "there is no directory" in refusal("checkpoints", "./nothing")


def test_checkpoints_of_the_first_format_are_listed(local):
    shutil.copytree(CHECKOUT / "tests/train/format-1", "old")
    [found] = listed(local, "./old")
    assert (found["step"], found["worldSize"], found["job"], found["resumes"]) == (7, 2, "", True)
    assert found["savedAt"]


def test_a_url_is_listed_with_its_unfinished_saves_left_out(local):
    for serial in (1, 2, 3):
        store("runs", serial, serial * 10)
    Path("runs/checkpoint-0001-000003-step-30/manifest.json").unlink()
    storage = fsspec.filesystem("memory")
    storage.put("runs", f"/{local.folder.name}/train", recursive=True)
    storage.pipe(f"/{local.folder.name}/train/.unfinished/checkpoint-0001-000003-step-30", b"")
    found = local.client.checkpoints(f"memory://{local.folder.name}/train")
    assert [(each.step, each.resumes, each.damage) for each in found] == [(20, True, ""), (10, False, "")]
    assert "cannot list nonsense://" in refusal("checkpoints", "nonsense://bucket/runs")


def test_what_the_flags_set(local):
    Path("train.py").touch()
    Path("pyproject.toml").write_text("[tool.torchrelay]\nkeep-every = 500")
    odd = store("a $(HOME) b", 1, 10).parent
    variables = variables_of(local, "--resume-from", f"./{odd}")
    assert variables["TORCHRELAY_RESUME_FROM"] == str(odd.absolute())
    assert variables["TORCHRELAY_KEEP_EVERY"] == "500"
    assert variables_of(local, "--fresh")["TORCHRELAY_FRESH"] == "1"
    assert (
        "loads checkpoints by itself ignores it"
        in local.cli("run", "--dry-run", "--fresh", "train.py").stderr
    )

    with local.client as client:
        left = store(client.backend.default_output("default", "gone"), 1, 10, "default/gone").parent
    assert variables_of(local, "--resume-from=gone")["TORCHRELAY_RESUME_FROM"] == str(left)
    assert variables_of(local, "--resume-from=gone", "--output=new")["TORCHRELAY_RESUME_FROM"] == str(left)

    Path("pyproject.toml").write_text("[tool.torchrelay]\nfresh = true")
    assert "would apply to every run" in refusal("run", "train.py")


def test_bad_flags_leave_the_old_job_alone(local):
    Path("train.py").write_text("import time; time.sleep(600)")
    local.cli("run", "--name=train", "--detach", "train.py")
    old = local.until_state("Running")
    assert "has no checkpoint of a Session" in refusal("run", "--resume-from=train", "train.py")
    store(old.output, 1, 10)
    for flags, problem in {
        "--fresh --resume-from=10": "keep one",
        "--keep-every=0": "--keep-every",
        "--resume-from=": "is empty",
        "--resume-from=-1": "is no step",
        "--resume-from=11": "no checkpoint of step 11; choose among 10",
        "--resume-from=./typo": "there is no directory",
        "--resume-from=./": "has no checkpoint;",
        "--resume-from=typo": "there is no job typo",
        "--resume-from=s3://me:secret@bucket/runs": "has a password",
    }.items():
        assert problem in refusal("run", "--name=train", "--replace", *flags.split(), "train.py")
    assert (local.job().uid, local.job().state) == (old.uid, "Running")


def test_the_builder_has_the_same_options(local):
    def builder():
        return PyTorchJobBuilder().name("train").image("image").command("true")

    store("runs", 1, 10)
    for source, expected in ((0, "0"), (Path("runs"), str(Path("runs").absolute()))):
        job = builder().resume_from(source).keep_every(5).build()
        variables = declared_variables(outline(Client(notify=lambda _: None).submit(job, dry_run=True)))
        assert (variables["TORCHRELAY_RESUME_FROM"], variables["TORCHRELAY_KEEP_EVERY"]) == (expected, "5")
    with pytest.raises(InvalidArguments) as refused:
        builder().fresh().resume_from(1).keep_every(-1).build()
    assert [each.field for each in refused.value.problems] == ["--fresh", "--keep-every"]
