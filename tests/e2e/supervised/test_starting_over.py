"""A script that knows nothing of torchrelay is restarted, and does or does not resume."""

import os
import pickle

import pytest
import torch
from safetensors.torch import load_file

from tests.support import until
from tests.support.manifests import job
from tests.support.supervised import python_role, supervised

SAVES_IN_EVERY_WAY = """
import os, pickle, shutil, sys, time
from pathlib import Path
import torch
from safetensors.torch import load_file, save_file

attempt = int(os.environ["TORCHRELAY_ATTEMPT"])
out = Path("out")
out.mkdir(exist_ok=True)
torch.save(sys.argv, out / "arguments.pt")
torch.load("pretrained.pt")
if not Path("cached.pt").exists():
    torch.save("features", "cached.pt")
torch.load("cached.pt")
if "resume" in sys.argv and attempt > 1:
    torch.load(out / "ckpt.pt") if attempt == 2 else load_file(out / "model.safetensors")

optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
optimizer.step()
time.sleep(0.05)  # A step takes longer than a tick of the files' clock.
for step in (1, 2):
    optimizer.step()
    state = {"attempt": torch.tensor(attempt)}
    torch.save(state, out / "ckpt.pt")
    save_file(state, out / "model.safetensors")
    with open(out / "state", "wb") as file:
        pickle.dump(attempt, file)
    torch.save(state, out / "unfinished")
    os.replace(out / "unfinished", out / "best.pth")
    (out / "log.txt").write_text(str(attempt))

for old in out.glob("step_*.pt"):
    int(old.stem.partition("_")[2]), old.unlink()
torch.save(state, out / f"step_{attempt}.pt")
for name in ("tree", "emptied"):
    for old in out.glob(f"{name}-*"):
        if name == "tree":
            shutil.rmtree(old)
        else:
            [file.unlink() for file in list(old.iterdir())], old.rmdir()
    (out / f"{name}-{attempt}").mkdir()
    torch.save(state, out / f"{name}-{attempt}/model.pt")
    (out / f"{name}-{attempt}/config.json").write_text("{}")
if attempt < int(sys.argv[1]):
    os.kill(os.getpid(), 9)
"""


def run(local, script, *words):
    (local.folder / "train.py").write_text(script)
    torch.save("weights", local.folder / "pretrained.pt")
    done = local.cli("run", "--name", "train", *words, cwd=local.folder)
    return done.stdout + done.stderr


def files_in(directory):
    return {str(file.relative_to(directory)) for file in directory.rglob("*") if file.is_file()}


def last_files(attempt):
    fixed = {"arguments.pt", "ckpt.pt", "model.safetensors", "state", "best.pth", "log.txt"}
    trees = (
        f"{tree}-{attempt}/{name}" for tree in ("tree", "emptied") for name in ("model.pt", "config.json")
    )
    return {*fixed, *trees, f"step_{attempt}.pt"}


@pytest.mark.parametrize("start", [[], pytest.param(["--no-warm-start"], marks=pytest.mark.soak)])
def test_an_attempt_that_starts_over_destroys_no_earlier_checkpoint(local, start):
    printed, out = run(local, SAVES_IN_EVERY_WAY, *start, "train.py", "2"), local.folder / "out"
    by_torch = {
        "ckpt.attempt-1.pt",
        "best.attempt-1.pth",
        "attempt-1/step_1.pt",
        "attempt-1/tree-1/model.pt",
        "attempt-1/emptied-1/model.attempt-1.pt",
    }
    others = {"model.attempt-1.safetensors", "state.attempt-1", "attempt-1/tree-1/config.json"}
    assert files_in(out) == last_files(2) | by_torch | others
    assert {torch.load(out / name)["attempt"].item() for name in by_torch} == {1}
    assert {torch.load(out / name)["attempt"].item() for name in ("ckpt.pt", "best.pth")} == {2}
    assert load_file(out / "model.attempt-1.safetensors")["attempt"] == 1
    assert [pickle.loads((out / name).read_bytes()) for name in ("state.attempt-1", "state")] == [1, 2]

    told = f"started over instead of resuming; what was saved before is kept in {out}/ckpt.attempt-1.pt"
    assert told in printed
    for command in (["why"], ["history"], ["get", "--events"]):
        assert told in local.cli(*command, "train").stdout


@pytest.mark.parametrize("start", [[], pytest.param(["--no-warm-start"], marks=pytest.mark.soak)])
def test_an_attempt_that_resumes_is_left_alone(local, start):
    assert "started over" not in run(local, SAVES_IN_EVERY_WAY, *start, "train.py", "3", "resume")
    assert files_in(local.folder / "out") == last_files(3)
    assert not any(each.kept_files for each in local.job().supervision.history.attempts)


SESSION = """
import os, torch
from torchrelay.train import Session

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
with Session("out", model=model, optimizer=optimizer, save_every=2, keep=1) as session:
    for step in session.steps(40):
        optimizer.step()
        torch.save(step, "out/best.pt") if step > 10 else None
        if step == 20 and os.environ["TORCHRELAY_ATTEMPT"] == "1":
            os.kill(os.getpid(), 9)
"""


def test_a_session_gets_no_litter(local):
    assert "started over" not in run(local, SESSION, "train.py")
    assert local.job().supervision.attempt.number == 2
    assert not [name for name in files_in(local.folder / "out") if "attempt-" in name]


WITHOUT_TORCH = """
import os, pickle, time

attempt = int(os.environ["TORCHRELAY_ATTEMPT"])
with open("ckpt.pkl", "wb") as file:
    pickle.dump(attempt, file)
open(f"saved-{attempt}-{os.environ['RANK']}", "w").close()
time.sleep(600 if attempt == 1 else 0)
"""


def test_new_pods_keep_what_the_old_ones_saved_and_replace_no_other_file(backend):
    (backend.folder / "train.py").write_text(WITHOUT_TORCH)
    (backend.folder / "ckpt.attempt-1.pkl").write_text("of another job")
    backend.apply(job(worker=python_role(backend, "train.py", replicas=2), annotations=supervised()))
    until(lambda: len(list(backend.folder.glob("saved-1-*"))) == 2, "both ranks to save")
    first = (backend.folder / "ckpt.pkl").stat()
    backend.cli("suspend", "train")
    backend.until_pods({})
    backend.cli("resume", "train")
    backend.cli("wait", "train")

    kept = backend.folder / "ckpt.attempt-1-2.pkl"
    assert {file.name for file in backend.folder.glob("ckpt*")} == {
        "ckpt.pkl",
        "ckpt.attempt-1.pkl",
        kept.name,
    }
    assert (pickle.loads(kept.read_bytes()), os.path.samestat(kept.stat(), first)) == (1, True)
    assert (backend.folder / "ckpt.attempt-1.pkl").read_text() == "of another job"
    assert backend.job().supervision.history.attempts[-1].kept_files == (str(kept),)
