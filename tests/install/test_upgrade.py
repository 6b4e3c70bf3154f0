"""Jobs that the last release's client, CRDs and operator started, under today's operator."""

import os
import signal
import subprocess
import sys

import pytest

from tests.lab import BASE_IMAGE
from tests.support import CHECKOUT, until
from tests.support.backends import FORGET_DEVICE_FAULTS, OperatorProcess, run_cli
from tests.support.manifests import job
from tests.support.supervised import Training

RELEASE = "4ad16f7"

pytestmark = [pytest.mark.soak, pytest.mark.exclusive]

SHIPPED = """
import os, pathlib, sys, time
folder = pathlib.Path(sys.argv[1])
with (folder / "shipped").open("a") as starts:
    print(os.environ["TORCHELASTIC_RESTART_COUNT"], file=starts)
while not (folder / "finish").exists():
    time.sleep(0.1)
"""


@pytest.fixture
def released(tmp_path):
    """The release's `torchrelay` command, from the checkout's history."""
    archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=CHECKOUT)
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive, check=True)
    program = tmp_path / "torchrelay"
    program.write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path}/src exec {sys.executable} -m torchrelay "$@"\n')
    program.chmod(0o755)
    return program


@pytest.fixture
def before_upgrade(idle_cluster, released, tmp_path, monkeypatch):
    """A cluster that is all the release's. It yields the function that upgrades it."""
    cluster, operator = idle_cluster, OperatorProcess(tmp_path / "operator.log", command=(released,))
    operator.arguments.remove(FORGET_DEVICE_FAULTS)

    def upgrade():
        monkeypatch.delattr(cluster, "cli")
        cluster.cli("install", "--crds-only")
        operator.kill()
        operator.start(sys.executable, "-m", "torchrelay")

    monkeypatch.setattr(
        cluster, "cli", lambda *words, **options: run_cli(*words, program=released, **options)
    )
    try:
        cluster.cli("install", "--crds-only")
        with operator:
            yield upgrade
    finally:
        run_cli("install", "--crds-only")


def test_running_jobs_train_on_and_recover(idle_cluster, before_upgrade, tmp_path):
    cluster, project = idle_cluster, tmp_path / "project"
    project.mkdir()
    (project / "wait.py").write_text(SHIPPED)
    shared = f"--data-dir={cluster.folder}:{cluster.folder}"
    flags = ("--name=shipped", f"--image={BASE_IMAGE}", shared, "--detach")
    cluster.cli("run", *flags, "wait.py", cluster.folder, cwd=project)
    cluster.apply(job("plain", master=cluster.role("gate finish"), worker=cluster.role("gate finish")))
    training = Training(cluster)
    cluster.until_pods({"master-0": "Running", "worker-0": "Running"}, "plain")
    until(lambda: cluster.lines("shipped") == ["0"])
    pods = {name: pod["metadata"]["uid"] for name, pod in cluster.objects("pods").items()}
    processes = training.victims_pids()

    before_upgrade()
    cluster.apply(job("new", master=cluster.role("true")))
    cluster.cli("wait", "new")  # The new operator has seen to every older job by now.
    assert "is training" in cluster.cli("why", "train").stdout
    assert (
        pods.items()
        <= {name: pod["metadata"]["uid"] for name, pod in cluster.objects("pods").items()}.items()
    )
    assert (training.state.attempt.number, training.victims_pids()) == (1, processes)

    # A new pod of an old job gets the old agent and the code as it was stored.
    os.kill(cluster.lab.pids_of(pods["shipped-worker-0"])[0], signal.SIGKILL)
    until(lambda: cluster.lines("shipped") == ["0", "1"])
    training.signal_victim(signal.SIGKILL)
    assert training.assert_recovers("Signal", retries_used=1).rank == training.victim
    cluster.cli("wait", "shipped", "plain")
    assert "2 attempts" in cluster.cli("history", "train").stdout
