"""However a local job ends, no rank or child of a rank is left, and its state is true."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import until
from tests.support.backends import TORCHRELAY
from tests.support.manifests import job, role
from torchrelay.local.store.jobs import JobStore

FAMILY = str(Path(__file__).with_name("family.py"))
PROCESSES_PER_RANK = 3

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can adopt orphans")


class Training:
    """Two ranks with their families, all started."""

    def __init__(self, local, command=None):
        self.local = local
        self.command = command
        until(lambda: len(local.lines("pids")) == 2 * PROCESSES_PER_RANK, "the ranks' families")
        self.processes = [psutil.Process(int(pid)) for pid in local.lines("pids")]
        state = Path(os.environ["TORCHRELAY_HOME"], "jobs/default/train/state.json")
        self.supervisor = psutil.Process(json.loads(state.read_text())["supervisorPid"])
        self.shims = self.supervisor.children()

    def alive(self):
        return [each for each in self.processes + self.shims if is_alive(each)]

    def end_rank(self, rank, code):
        (self.local.folder / "order").write_text(str(code))
        (self.local.folder / "order").rename(self.local.folder / f"exit-{rank}")

    def assert_failed(self, cause):
        found = self.local.client.wait("train")
        assert self.alive() == []
        assert found.state == "Failed"
        assert cause in found.message
        assert all(each.pod.ended for each in found.instances)
        assert not any(each.get("active") for each in found.manifest["status"]["replicaStatuses"].values())


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def run(local):
    commands = []

    def run(*script_flags, shape="--workers=2"):
        command = [TORCHRELAY, "run", "--name=train", "--retry=0", shape, FAMILY, *script_flags]
        commands.append(subprocess.Popen(command, start_new_session=True))
        return Training(local, commands[-1])

    yield run
    for command in commands:
        command.kill()
        command.wait()


@pytest.fixture
def applied(local):
    trainer = role(["python", FAMILY], policy="Never", pod={"terminationGracePeriodSeconds": 1})
    local.apply(job(master=trainer, worker=trainer, annotations={"torchrelay/wait-for-workers": "1s"}))
    return Training(local)


@pytest.fixture(params=["run", "applied"])
def training(request):
    started = request.getfixturevalue(request.param)
    return started() if callable(started) else started


def press_ctrl_c(training):
    os.killpg(training.command.pid, signal.SIGINT)


def test_ctrl_c(run):
    training = run()
    press_ctrl_c(training)
    assert training.command.wait() == 130
    assert training.alive() == []
    training.assert_failed("Ctrl-C")


def test_ctrl_c_lets_ranks_finish_and_a_second_one_kills_them(run, local):
    training = run("--stubborn")
    press_ctrl_c(training)
    until((local.folder / "told").exists)
    assert len(training.alive()) == len(training.processes + training.shims)
    assert local.job().state == "Running"
    press_ctrl_c(training)
    assert training.command.wait() == 130
    training.assert_failed("Ctrl-C")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
def test_the_death_of_the_run_command(run, number):
    training = run()
    training.command.send_signal(number)
    training.assert_failed("the command that ran it has ended")


def test_delete(training, local):
    local.cli("delete", "train")
    assert training.alive() == []
    assert not is_alive(training.supervisor)
    assert local.client.list() == []
    assert training.command is None or training.command.wait() == 1


def test_delete_kills_a_rank_that_outstays_its_grace(local):
    trainer = role(["python", FAMILY, "--stubborn"], 2, pod={"terminationGracePeriodSeconds": 1})
    local.apply(job(master=trainer | {"replicas": 1}, worker=trainer | {"replicas": 1}))
    training = Training(local)
    local.cli("delete", "train")
    assert (local.folder / "told").exists()
    assert training.alive() == []


@pytest.mark.parametrize("file", ["state.json", "job.json"])
def test_delete_of_a_running_job_whose_record_is_damaged(applied, local, file):
    local.until_state("Running")
    Path(os.environ["TORCHRELAY_HOME"], "jobs/default/train", file).write_text("{")
    local.cli("delete", "train")
    assert applied.alive() == []


def test_a_slow_delete_spares_a_newer_job_of_the_same_name(run, local):
    training = run("--stubborn")
    # A process group that is orphaned while it has a stopped member gets SIGHUP.
    with subprocess.Popen([TORCHRELAY, "delete", "train"], start_new_session=True) as slow:
        until((local.folder / "told").exists)
        with JobStore().locked():  # So that it is not held up while it has the store to itself.
            slow.send_signal(signal.SIGSTOP)
        local.client.stop("train", "to hurry", at_once=True)
        local.cli("delete", "train")
        local.apply(job(master=local.role("gate never")))
        slow.send_signal(signal.SIGCONT)
    assert (slow.returncode, training.alive()) == (0, [])
    local.until_state("Running")


def test_a_machine_that_runs_out_of_descriptors_fails_the_job(local):
    (local.folder / "train.py").write_text("import time; time.sleep(600)")
    command = [
        "sh",
        "-c",
        'ulimit -n 40; exec "$@"',
        "sh",
        TORCHRELAY,
        "run",
        "--name=train",
        "--workers=20",
        "train.py",
    ]
    assert subprocess.run(command).returncode == 1
    assert local.job().state == "Failed"


def test_a_failed_rank(training):
    training.end_rank(1, 7)
    training.assert_failed("exited with code 7")
    assert training.command is None or training.command.wait() == 1


def test_a_rank_killed_among_several_in_one_pod(run):
    training = run("--stubborn", shape="--nproc-per-node=2")
    psutil.Process(int((training.local.folder / "rank-1").read_text())).kill()
    training.assert_failed(f"rank 1 on {socket.gethostname()} was killed by SIGKILL")


def test_success_leaves_no_child_either(training, local):
    training.end_rank(0, 0)
    training.end_rank(1, 0)
    local.cli("wait", "train")
    assert training.alive() == []


def test_a_worker_that_outlives_a_successful_master_is_stopped_after_its_grace(applied, local):
    applied.end_rank(0, 0)
    local.cli("wait", "train")
    assert applied.alive() == []


def test_a_supervised_job_waits_for_every_rank(run, local):
    training = run()
    training.end_rank(0, 0)
    until(lambda: local.job().supervision.attempt.succeeded == "0")
    assert local.job().state == "Running"
    training.end_rank(1, 2)
    training.assert_failed("rank 1")


def test_kill_9_of_the_supervisor(applied):
    applied.supervisor.kill()
    until(lambda: not applied.alive(), "the ranks to end with no command run")
    applied.assert_failed("its supervisor died")


def test_kill_9_of_the_supervisor_ends_the_run_command(run):
    training = run()
    training.supervisor.kill()
    assert training.command.wait() == 1
    training.assert_failed("its supervisor died")


def test_sigterm_to_the_supervisor(applied):
    applied.supervisor.terminate()
    applied.assert_failed("SIGTERM")


def test_kill_9_of_an_agent(run):
    training = run()
    min(training.shims[0].children(), key=psutil.Process.create_time).kill()
    training.assert_failed("its agent exited with code 137")


def test_kill_9_of_a_shim(training):
    training.shims[0].kill()
    training.assert_failed("its shim died")


def test_kill_9_of_the_supervisor_and_every_shim_at_once(applied):
    for signal_name in ("suspend", "kill"):
        for process in (applied.supervisor, *applied.shims):
            getattr(process, signal_name)()
    applied.assert_failed("its supervisor died")


def test_a_killed_shim_leaves_no_child_that_cleared_its_environment_and_spares_other_pods(local):
    script = "env -i setsid sleep 600 & echo $PPID $! > pids-$RANK; gate never"
    local.apply(job(master=local.role(script), worker=local.role(script)))
    until(lambda: local.lines("pids-0") and local.lines("pids-1"))
    (shim, child), spared = (
        [psutil.Process(int(pid)) for pid in local.lines(name)[0].split()] for name in ("pids-1", "pids-0")
    )
    until(lambda: child.name() == "sleep")
    shim.kill()
    try:
        until(lambda: not child.is_running(), "the orphan to be killed and reaped", 30)
    finally:
        if child.is_running():
            child.kill()
    assert all(map(is_alive, spared))
    local.cli("delete", "train")
