"""Local jobs that request GPUs wait for free ones, in order."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.support import until
from tests.support.manifests import job
from torchrelay.plan.local import GpuClaim, grant_gpus


@pytest.mark.parametrize(
    ("own", "others", "granted", "wait"),
    [
        pytest.param(("", 2), [("a", "0123", "1", 1)], "02", "", id="the free ones"),
        pytest.param(("", 2), [("a", "0123", "013", 3)], "", "in use by a", id="all or none"),
        pytest.param(("", 1), [("a", "0123", "", 4, True)], "", "job a is ahead", id="no overtaking"),
        pytest.param(("", 1), [("a", "0123", "", 4)], "0", "", id="a later job does not count"),
        pytest.param(("", 1), [("a", "45", "", 2, True)], "0", "", id="nor one that wants others"),
        pytest.param(("2", 2), [("a", "0123", "0", 1)], "21", "", id="a job that grows keeps its own first"),
    ],
)
def test_grants(own, others, granted, wait):
    gpus, reason = grant_gpus(GpuClaim("own", "0123", *own), [GpuClaim(*each) for each in others])
    assert ("".join(gpus), wait in reason, bool(reason)) == (granted, True, bool(wait))


def test_a_sweep_takes_turns(local, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    for name, gpus in {"a": 1, "b": 2, "c": 1, "d": 1}.items():
        script = f'echo {name} "$CUDA_VISIBLE_DEVICES" >> started; gate {name}-ends'
        local.apply(job(name, master=local.role(script, resources={"limits": {"nvidia.com/gpu": gpus}})))

    def until_started(count):
        return until(lambda: len(lines := local.lines("started")) >= count and lines, f"{count} jobs")

    def why(name):
        return json.loads(local.cli("why", name, "-o", "json").stdout)["summary"]

    until(lambda: "job c is ahead" in why("d") and "in use by a" in why("b"), "the queue")
    assert (until_started(1), local.job("c").status) == (["a 4"], "QUEUING")
    local.cli("suspend", "a")
    assert until_started(2) == ["a 4", "b 4,5"]
    state = Path(os.environ["TORCHRELAY_HOME"], "jobs/default/b/state.json")
    os.kill(json.loads(state.read_text())["supervisorPid"], signal.SIGKILL)
    assert sorted(until_started(4)[2:]) == ["c 4", "d 5"]
    local.cli("resume", "a")
    local.open_gate("d-ends")
    assert until_started(5)[4] == "a 5"


def test_a_scale_up_waits_for_gpus_and_a_scale_down_frees_them(local, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    (local.folder / "train.py").write_text("import time\ntime.sleep(600)")
    for name in "ab":
        local.cli("run", f"--name={name}", "--gpus=1", "--no-warm-start", "--detach", "train.py")
        local.until_state("Running", name)
    local.cli("scale", "a", "--workers=2")
    until(lambda: "in use by b" in local.cli("why", "a").stdout, "the wait")
    local.cli("suspend", "b")
    until(lambda: local.job("a").supervision.attempt.world_size == 2, "the second pod")
    local.cli("resume", "b")
    local.cli("scale", "a", "--workers=1")
    local.until_state("Running", "b")
