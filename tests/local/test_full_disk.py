"""A state directory on a small tmpfs that is full. Only this test's own processes see the mount."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import until
from tests.support.backends import TORCHRELAY, run_cli
from tests.support.manifests import job, role
from torchrelay.agent.processes import kill_owned_by

# Each step is noted outside the full disk. The files `crash` and `end` are the test's orders.
SCRIPT = """
import os, time
while not os.path.exists("end"):
    print("step", "." * 500, flush=True)
    with open("steps", "a") as steps:
        print(os.environ.get("TORCHRELAY_ATTEMPT"), file=steps)
    if os.path.exists("crash"):
        os.remove("crash")
        raise RuntimeError("a bad batch")
    time.sleep(0.02)
"""


class SmallDisk:
    def __init__(self, holder, mount):
        self.home = mount / "home"
        self._enter = [f"--target={holder}", "--mount", f"--wd={Path.cwd()}"]
        self._enter += ["--user", "--preserve-credentials"] if os.geteuid() else []
        self._root = Path(f"/proc/{holder}/root{mount}")
        self.jobs = self._root / "home/jobs/default"
        self.filler = self._root / "filler"

    def cli(self, *arguments, **options):
        env = {"TORCHRELAY_HOME": str(self.home)}
        return run_cli(*self._enter, TORCHRELAY, *arguments, program="nsenter", env=env, **options)

    def fill(self):
        with self.filler.open("ab", buffering=0) as file, pytest.raises(OSError, match="No space"):  # noqa: PT012
            for _ in range(10_000):
                file.write(bytes(4096))

    def statuses(self):
        return dict(line.split()[:2] for line in self.cli("list").stdout.splitlines()[1:])

    def why(self):
        return json.loads(self.cli("why", "train", "-o", "json").stdout)

    def state(self):
        return json.loads((self.jobs / "train/state.json").read_text())

    def take_the_reserve(self):
        (self.jobs / "train/reserve").unlink(missing_ok=True)
        self.fill()


@pytest.fixture
def disk(local, tmp_path_factory):
    mount = tmp_path_factory.mktemp("disk")
    (local.folder / "train.py").write_text(SCRIPT)
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    script = 'mount -t tmpfs -o size=12m tmpfs "$0" && echo mounted && exec cat'
    with subprocess.Popen(
        [*unshare, "sh", "-c", script, mount],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as holder:
        if not holder.stdout.readline():
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
                "unshare cannot mount a tmpfs here"
            )
        small = SmallDisk(holder.pid, mount)
        yield small
        for file in small.jobs.glob("*/job.json"):
            kill_owned_by(json.loads(file.read_text())["manifest"]["metadata"]["uid"])
            assert "Traceback" not in file.with_name("supervisor.log").read_text()


def takes_steps(local, attempt=None):
    def count():
        return local.lines("steps").count(str(attempt))

    before = count()
    until(lambda: count() > before + 10, f"steps of attempt {attempt}")


def start_plain(disk, local, name="train"):
    disk.cli("apply", "-f", "-", input=json.dumps(job(name, master=role(["python", "train.py"]))))
    takes_steps(local)


def test_a_job_trains_restarts_and_succeeds_on_a_full_disk(disk, local):
    disk.cli("run", "--detach", "--name=train", "--no-warm-start", "train.py")
    takes_steps(local, 1)
    disk.fill()
    takes_steps(local, 1)
    assert disk.statuses() == {"train": "RUNNING"}
    answer = disk.why()
    assert (answer["verdict"], answer["kind"]) == ("degraded", "DiskFull")
    assert f"the disk of {disk.home} is full" in answer["summary"]
    log = disk.cli("logs", "train").stdout
    assert log.startswith("step") or "\nstep" in log
    assert log.endswith("is full; output is dropped until it has room\n")
    assert f"the disk of {disk.home} is full" in disk.cli("run", "--name=other", "train.py", code=1).stderr

    disk.fill()
    local.open_gate("crash")
    takes_steps(local, 2)
    disk.fill()
    local.open_gate("end")
    disk.cli("wait", "train")
    cause = disk.state()["status"]["supervision"]["lastCause"]
    assert (cause["kind"], cause["error"]) == ("Exception", "RuntimeError: a bad batch")
    assert "a bad batch" in disk.cli("history", "train", "-o", "json").stdout
    disk.fill()
    disk.cli("prune", "--since=0s")
    assert disk.statuses() == {}


def test_with_no_reserve_left_the_log_and_the_result_wait_for_room(disk, local):
    start_plain(disk, local)
    disk.take_the_reserve()
    takes_steps(local)
    disk.filler.unlink()
    until(lambda: "bytes of output were dropped here\nstep" in disk.cli("logs", "train").stdout)
    assert disk.why()["verdict"] == "healthy"

    disk.take_the_reserve()
    local.open_gate("end")
    until((disk.jobs / "train/.state.json").exists, "a write of the state to fail")
    disk.filler.unlink()
    disk.cli("wait", "train")


def test_with_no_reserve_left_delete_still_stops_a_job_gracefully(disk, local):
    script = "trap 'touch told; exit' TERM; touch up; while sleep 0.05; do :; done"
    disk.cli("apply", "-f", "-", input=json.dumps(job(master=role(["sh", "-c", script]))))
    until((local.folder / "up").exists)
    disk.take_the_reserve()
    disk.cli("delete", "train")
    assert (local.folder / "told").exists()
    assert disk.statuses() == {}


def test_a_job_that_lost_its_supervisor_is_read_and_deleted_with_no_room_to_record_that(disk, local):
    start_plain(disk, local)
    disk.take_the_reserve()
    os.kill(disk.state()["supervisorPid"], signal.SIGKILL)
    until(lambda: disk.statuses() == {"train": "FAILED"})
    assert f"the disk of {disk.home} is full" in disk.why()["summary"]
    assert disk.cli("logs", "train").stdout.startswith("step")
    disk.cli("delete", "train")
    assert disk.statuses() == {}
