"""What becomes of a job whose Session diverges, cannot save, or finds checkpoints that are not its own."""

import json
import re

import pytest

from tests.support import until

SCRIPT = """
import argparse, resource, time
import torch
from torchrelay.train import Session

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.5)
for flag, default in {"--steps": 10**6, "--bad-batch": -1, "--full-at": -1, "--idles-from": 10**6}.items():
    parser.add_argument(flag, type=int, default=default)
parser.add_argument("--every", type=int, default=10)
parser.add_argument("--folder")
options = parser.parse_args()

torch.distributed.init_process_group("gloo")
model = torch.nn.Linear(1, 50_000, bias=False)
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=options.lr)
with Session(options.folder, model=model, optimizer=optimizer, save_every=options.every, keep=2) as session:
    for step in session.steps(options.steps):
        if step == options.full_at:
            session.save()
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        if step >= options.idles_from:
            print("idling", flush=True)
            time.sleep(0.02)
        optimizer.zero_grad()
        model(torch.tensor([float("inf") if step == options.bad_batch else -1.0])).sum().backward()
        optimizer.step()
print("weight", model.weight[0].item())
torch.distributed.destroy_process_group()
"""


@pytest.fixture
def run(local):
    (local.folder / "train.py").write_text(SCRIPT)

    def run(flags, arguments, name="train"):
        """Returns the job's log, once it idles or has ended."""
        local.cli("run", f"--name={name}", "--detach", *flags.split(), "train.py", *arguments.split())
        if "--idles-from" in arguments:
            until(lambda: "idling" in local.cli("logs", name, code=None).stdout, f"{name} to idle")
        else:
            until(lambda: local.job(name).state in ("Succeeded", "Failed"), f"{name} to end")
        return local.cli("logs", name).stdout

    return run


def checkpoints(local, name="train"):
    return json.loads(local.cli("checkpoints", name, "-o", "json").stdout)


def attempts(local, name="train"):
    return json.loads(local.cli("history", name, "-o", "json").stdout)["attempts"]


def test_a_job_that_diverges_gets_one_more_try_and_keeps_its_good_checkpoints(local, run):
    log = run("--workers=2 --retry=5", "--steps=80 --bad-batch=25")
    job = local.job()
    assert (job.state, job.supervision.last_cause.kind) == ("Failed", "Diverged")
    assert [(each["firstStep"], each["cause"]["kind"]) for each in attempts(local)] == [
        (0, "Diverged"),
        (20, "Diverged"),
    ]
    assert re.findall(r"resuming from step (\d+)", log) == ["20"]
    assert [each["step"] for each in checkpoints(local)] == [20, 10]
    assert "The checkpoint of step 20 is the last good one" in local.cli("why", "train").stdout


def test_a_session_that_cannot_write_shows_as_degraded_and_its_stop_as_a_loss(local, run):
    run("", "--full-at=15 --idles-from=15")
    until(lambda: (state := local.job().supervision) and state.save_failure, "a save to fail")
    failure = r"the save of step \d+ failed: .*File too large"
    assert re.match(f"job train is degraded: {failure}", local.cli("why", "train").stdout)
    assert re.search(failure, local.cli("history", "train").stdout)

    assert re.search(failure, local.cli("suspend", "train").stderr)
    cause = until(lambda: local.job().supervision.last_cause, "the attempt to end")
    [attempt] = attempts(local)
    newest = checkpoints(local)[0]
    assert not newest["damage"]
    assert (cause.kind, cause.lost_steps) == ("Suspended", attempt["lastStep"] - newest["step"])
    assert cause.lost_steps > 0
    loss = f"the stop lost {cause.lost_steps} steps: {failure}"
    assert re.search(loss, local.cli("why", "train").stdout)
    assert re.search(loss, local.cli("history", "train").stdout)
    events = local.cli("get", "train", "--events").stdout
    assert "[SaveFailed]" in events
    assert f"[StepsLost] Attempt 1 lost {cause.lost_steps} steps" in events


def test_a_new_rate_takes_effect_and_is_refused_once_nothing_is_left_to_train(local, run):
    assert "weight 10.0" in run("", "--lr=0.5 --steps=20")
    log = run("--replace", "--lr=0.25 --steps=40")
    assert re.search(r"resuming from step 20: /\S+, saved by job default/train", log)
    assert "weight 15.0" in log

    before = checkpoints(local)
    run("--replace", "--lr=1 --steps=40")
    assert local.job().state == "Failed"
    assert "would train nothing: use --fresh" in local.cli("why", "train").stdout
    assert checkpoints(local) == before


def test_a_job_in_another_jobs_directory_is_refused_and_prunes_nothing(local, run):
    shared = local.folder / "shared"
    run("", f"--folder={shared} --idles-from=25", name="a")
    local.cli("suspend", "a")
    local.until_pods({}, "a")
    before = {file: file.read_bytes() for file in shared.glob("checkpoint-*/*")}
    newest = checkpoints(local, "a")[0]

    run("", f"--folder={shared} --every=1 --steps=1000", name="b")
    assert local.job("b").state == "Failed"
    assert re.search("default/a.*--resume-from", local.cli("why", "b").stdout)
    assert not any(each.get("lastStep") for each in attempts(local, "b"))
    assert {file: file.read_bytes() for file in shared.glob("checkpoint-*/*")} == before

    local.cli("resume", "a")
    resumed = f"resuming from step {newest['step']}: {newest['path']}, saved by job default/a"
    until(lambda: resumed in local.cli("logs", "a", code=None).stdout, "a to resume from its own checkpoint")
