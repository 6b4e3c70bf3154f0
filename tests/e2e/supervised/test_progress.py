"""Progress, logged numbers, slow ranks and GPU use, as the commands show them."""

import json
import os
import re
from pathlib import Path

import pexpect
import pytest

from tests.support import CHECKOUT, manifests, until
from tests.support.backends import TORCHRELAY
from tests.support.nvml import build_nvml
from tests.support.supervised import python_role, supervised

TIMED_TRAINEE = CHECKOUT / "tests/support/timed_trainee.py"

LOGS_AND_CRASHES = """
import os, pathlib, signal, time, torch, torch.distributed as dist
from torchrelay.train import Session

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
is_first = os.environ["TORCHRELAY_ATTEMPT"] == "1"
with Session("checkpoints", model=model, optimizer=optimizer, save_every=20, snapshot_budget=0) as session:
    for epoch in session.epochs(10):
        for batch in session.batches(torch.ones(20, 1), 2):
            model(batch).sum().backward()
            optimizer.step()
            step = session.step + 1
            session.log(loss=torch.tensor(1 / step + dist.get_rank()))
            if dist.get_rank() == 1:
                session.log({"last/\\x1b[2Jstage": step})
            if is_first and step > 20:
                session.log(lost=1)
            while step == 35 and is_first:
                if pathlib.Path("crash").exists():
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(0.05)
            time.sleep(0.1 if is_first else 0)
        session.log(epoch=epoch)
"""


def test_a_job_shows_its_progress_and_its_series_outlast_a_crash_and_the_job(backend):
    (backend.folder / "train.py").write_text(LOGS_AND_CRASHES)
    env = [{"name": "TORCHRELAY_OUTPUT", "value": str(backend.folder / "output")}]
    role = python_role(backend, "train.py", replicas=2, env=env)
    backend.apply(manifests.job(worker=role, annotations=supervised()))
    until(lambda: len(backend.job().series.get("lost", ())) == 15, "step 35", 200)

    title, row = map(str.split, backend.cli("list").stdout.splitlines())
    assert title[-3:] == ["STEPS/S", "DONE", "LEFT"]
    assert row[-2] == "34%"
    assert "DONE" not in backend.arena("list").stdout
    shown = backend.cli("get", "train").stdout
    assert re.search(r"^Progress: +step 34 of 100 \(34%\), [\d.]+ s", shown, re.MULTILINE)
    assert re.search(
        r"^Logged: +loss 0.028571, epoch 2, last/\\x1b\[2Jstage 35, lost 1$", shown, re.MULTILINE
    )

    backend.open_gate("crash")
    job = backend.client.wait("train", timeout=120)
    assert (job.succeeded, job.restarts, job.progress.percent, job.progress.seconds_left) == (
        True,
        1,
        100,
        None,
    )
    series = json.loads(backend.cli("get", "train", "-o", "json").stdout)["series"]
    assert series == {
        "loss": [[step, pytest.approx(1 / step, rel=1e-4)] for step in range(1, 101)],
        "last/\x1b[2Jstage": [[step, step] for step in range(1, 101)],
        "epoch": [[10 * epoch + 10, epoch] for epoch in range(10)],
    }
    until(lambda: all(each.pod.ended for each in backend.job().instances), "the pods to end")
    backend.cli("delete", "train")
    [deleted] = until(backend.client.list_deleted, "the job's record")
    assert deleted.series == job.series


@pytest.mark.parametrize(
    ("backend", "script", "cause"),
    [
        ("local", "", "gc"),
        ("local", "--fsdp", "data"),
        ("local", "--tp", "compute"),
        ("cluster", "", "compute"),
    ],
    indirect=["backend"],
)
def test_a_slow_rank_of_an_unchanged_script_is_named(backend, script, cause):
    (backend.folder / "fault").write_text(f"1 {cause} 2")
    role = python_role(backend, TIMED_TRAINEE, *filter(None, [script]), "--seconds=0.03", replicas=2)
    backend.apply(manifests.job(worker=role, annotations=supervised()))

    def says(kind, wanted):
        slowness = (state := backend.job().supervision) and state.slowness
        is_stored = slowness and (slowness.kind, slowness.cause) == (kind, wanted)
        return is_stored and (answer := backend.client.why("train")).kind == kind and answer

    answer, pod = until(lambda: says("SlowRank", cause), "the slow rank", 200), backend.job().instances[1]
    assert (answer.verdict, answer.rank, answer.pod, answer.node) == ("degraded", 1, pod.name, pod.node)
    assert re.search(
        rf"rank 1 on {pod.node} is .* its peers, in .*, which costs the job \d+%", answer.summary
    )
    until(lambda: "SlowRank" in {each.reason for each in backend.client.events(backend.job())}, "the event")
    fast, slow = backend.job().ranks
    assert getattr(slow, cause) > getattr(fast, cause) + 0.03
    assert fast.waiting > slow.waiting + 0.02

    if cause == "data":
        (backend.folder / "fault").write_text("all data 6")
        assert "wait for their data" in until(lambda: says("DataBound", "data"), "the data", 200).summary
    assert backend.job().restarts == 0


def test_the_manuals_slow_rank(local, blocks):
    Path("train.py").write_text(TIMED_TRAINEE.read_text())
    Path("fault").write_text("1 data 1")
    local.cli("run", "--name=train", "--workers=2", "--detach", "train.py", "--seconds=0.03")
    until(lambda: local.client.why("train").kind == "SlowRank", "the slow rank", 200)
    varying = rf"laptop|{re.escape(local.job().instances[1].node)}\b|is \S+ (slower than|times as slow as)"
    for output in (blocks.step("torchrelay why"), blocks.step("torchrelay top job")):
        blocks.shows(output, varying=varying)


STEPS_UNTIL_TOLD = """
import pathlib, time
from torchrelay import train

step = 0
while not pathlib.Path("finish").exists():
    step += 1
    train.progress(step, total_steps=10**6)
    train.log(loss=0.5)
    print("line", step)
    time.sleep(0.2)
"""


def test_run_and_wait_keep_a_live_line_on_a_terminal_and_only_there(local):
    Path("train.py").write_text(STEPS_UNTIL_TOLD)
    line = r"train: step \d+ of 1000000 \(0%\), [\d.]+ s\S+, \w+ left, loss 0.5"
    options = {"encoding": "utf-8", "timeout": 120, "env": os.environ | {"TERM": "xterm"}}
    run = pexpect.spawn(TORCHRELAY, ["run", "--name=train", "train.py"], **options)
    run.expect(line)
    wait = pexpect.spawn(TORCHRELAY, ["wait", "train"], **options)
    wait.expect(line)
    wait.setwinsize(24, 40)
    wait.expect(r"train: step \d+ of 1000000 \(0%\)\x1b")
    assert "\x1b" not in local.cli("wait", "train", "--timeout=1s", code=124).stderr
    local.open_gate("finish")
    for command in (run, wait):
        # What a terminal is left with: each line from its last erasure on.
        *lines, last = [each.rpartition("\r\x1b[K")[2] for each in command.read().split("\r\n")[:-1]]
        assert all(re.fullmatch(r"line \d+", each) for each in lines)
        assert last == "torchrelay: PyTorchJob train has succeeded."
        assert command.wait() == 0


def test_top_shows_each_ranks_gpu(backend):
    env = {"LD_LIBRARY_PATH": build_nvml(backend.folder), "CUDA_VISIBLE_DEVICES": "1,GPU-0,2,7"}
    (backend.folder / "train.py").write_text("import time; time.sleep(600)")
    role = python_role(backend, "train.py", env=[{"name": name, "value": env[name]} for name in env])
    backend.apply(manifests.job(worker=role, annotations=supervised(), nprocPerNode="4"))
    ranks = until(lambda: backend.job().ranks, "the GPUs")
    assert [(each.rank, each.gpu_index, each.gpu_percent, each.gpu_memory >> 30) for each in ranks] == [
        (0, 1, 20, 2),
        (1, 0, 10, 1),
        (2, 2, None, 3),
    ]
    shown = " ".join(backend.cli("top", "job", "train").stdout.split())
    assert "1,0,2 15% 6.0/240.0GiB" in shown
    assert f"0 train-worker-0 {ranks[0].node} N/A N/A N/A N/A 1 20% 2.0/80.0GiB" in shown
    assert backend.cli("top", "job").stdout.splitlines()[1].split()[-2:] == ["15%", "6.0/240.0GiB"]
    [job] = json.loads(backend.arena("top", "job", "train", "-o", "json").stdout)
    metrics = {"gpuDutyCycle": 20, "usedGPUMemory": 2 << 30, "totalGPUMemory": 80 << 30}
    assert job["instances"][0]["gpuMetrics"]["1"] == metrics
    node = backend.cli("top", "node", ranks[0].node, env={"CUDA_VISIBLE_DEVICES": "0,1,2"}).stdout
    assert "15% 6.0/240.0GiB" in " ".join(node.split())


def test_the_manuals_logging(local, blocks):
    before = """import torch
from torchrelay.train import Session
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
train_step = lambda: model(torch.ones(1))
"""
    local.cli("run", "--name=train", blocks.write("train.py", before=before))
    job = local.job()
    assert (job.progress.total_steps, job.progress.values["lr"], len(job.series["loss"])) == (100, 0.25, 100)


ONLY_EPOCHS = """
import time, numpy, torch
from torchrelay.train import Session

model = torch.nn.Linear(1, 1)
optimizer, other = torch.optim.SGD([model.weight], lr=0.1), torch.optim.SGD([model.bias], lr=0.1)
with Session(model=model, optimizer=optimizer, other=other) as session:
    for epoch in session.epochs(10**6):
        for _ in range(7):
            optimizer.step()
            other.step()
            session.log(loss=numpy.array([2.0]))
            time.sleep(0.05)
        print("epoch", epoch)
"""


def test_a_loop_of_epochs_alone_counts_optimizer_steps_up_to_a_stop(local):
    Path("train.py").write_text(ONLY_EPOCHS)
    local.cli("run", "--name=train", "--detach", "train.py")
    until(lambda: (progress := local.job().progress) and progress.steps_per_second, "its speed")
    local.client.stop("train", "it was interrupted")
    job = local.client.wait("train")
    steps = 7 * len(re.findall("^epoch", local.cli("logs", "train").stdout, re.MULTILINE))
    assert (job.progress.step, job.series["loss"][-1]) == (steps, (steps, 2))
    assert job.supervision.saved_place
