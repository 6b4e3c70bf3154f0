"""`run` on a cluster: the shipped folder, and staying with the job."""

import hashlib
import random
import re
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from tests.lab import BASE_IMAGE
from tests.support import until
from tests.support.backends import TORCHRELAY
from torchrelay.cli import main
from torchrelay.kube import Api

RUN = ("run", "--name=train", f"--image={BASE_IMAGE}")
NOISE = random.Random(0).randbytes(3_500_000)


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    """A working folder that the pods cannot see."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def write(files):
    for path, content in files.items():
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def code_secrets(cluster):
    return cluster.objects("secrets", "--selector=release=train")


@contextmanager
def attached(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([TORCHRELAY, *arguments], text=True, **pipes) as run:
        try:
            yield run
        finally:
            run.kill()


def test_the_folder_arrives_less_what_is_ignored_or_secret(cluster):
    script = """
import pathlib, subprocess, sys, lib.sibling
files = sorted(str(each) for each in pathlib.Path().rglob("*") if each.is_file() and each.suffix != ".pyc")
print(lib.sibling.VALUE, subprocess.call("./tool"), *sys.argv[1:], *files)
"""
    write({"train.py": script, "lib/sibling.py": "VALUE = 42", "tool": "#!/bin/sh\nexit 5\n"})
    write({".gitignore": "*.ckpt", "a.ckpt": "", ".env": "KEY=s3cret", "lib/.env.prod": "KEY=s3cret"})
    Path("tool").chmod(0o755)
    Path("link").symlink_to("tool")
    lines = cluster.cli(*RUN, "--workers=2", Path("train.py").resolve(), "$(HOME)").stdout.splitlines()
    for pod in ("worker-0", "worker-1"):
        assert f"[{pod}] 42 5 $(HOME) .gitignore lib/sibling.py link tool train.py" in lines
    cluster.until_pods({"worker-0": "Completed", "worker-1": "Completed"})


def test_a_folder_of_several_chunks_arrives_whole_and_goes_with_the_job(cluster):
    script = "import hashlib; print(hashlib.sha256(open('noise', 'rb').read()).hexdigest())"
    write({"train.py": script, "noise": NOISE})
    assert hashlib.sha256(NOISE).hexdigest() in cluster.cli(*RUN, "train.py").stdout
    assert [each["immutable"] for each in code_secrets(cluster).values()] == [True] * 4
    assert cluster.objects("configmaps", "--selector=release") == {}
    cluster.cli("delete", "train")
    until(lambda: not code_secrets(cluster))


def test_a_new_job_of_the_same_name_gets_the_new_code_and_its_failure_is_exit_1(cluster):
    write({"train.py": "print('first')"})
    assert "first" in cluster.cli(*RUN, "train.py").stdout
    cluster.cli("delete", "train")
    write({"train.py": "print('second'); raise SystemExit(3)"})
    assert "second" in cluster.cli(*RUN, "--retry=0", "train.py", code=1).stdout


def test_ctrl_c_detaches(cluster):
    gate = cluster.folder / "end"
    wait = f"while not os.path.exists({str(gate)!r}): time.sleep(0.05)"
    write({"train.py": f"import os, time\nprint('training', flush=True)\n{wait}"})
    with attached(*RUN, f"--data-dir={cluster.folder}", "train.py") as run:
        assert "training\n" in run.stdout
        run.send_signal(signal.SIGINT)
        assert run.wait(10) == 130
        last_line = run.stderr.read().splitlines()[-1]
    assert "torchrelay logs -f train" in last_line
    assert "torchrelay delete train" in last_line
    assert not cluster.job().finished
    gate.touch()
    cluster.cli("wait", "train")


def test_ctrl_c_during_the_upload_leaves_nothing(idle_cluster, monkeypatch):
    real_request = Api.request

    def interrupt_at_a_chunk(self, method, path, **options):
        answer = real_request(self, method, path, **options)
        if method == "POST" and "params" not in options and "002" in options["body"].get("data", ()):
            signal.raise_signal(signal.SIGINT)
        return answer

    write({"train.py": "", "noise": NOISE})
    monkeypatch.setattr(Api, "request", interrupt_at_a_chunk)
    assert main([*RUN, "--detach", "train.py"]) == 130
    assert idle_cluster.objects("pytorchjobs") == {}
    until(lambda: not code_secrets(idle_cluster))


@pytest.mark.parametrize(
    ("flag", "cause"), [("--image=lab.invalid/missing:1", "cannot be pulled"), ("--cpu=999", "999 CPUs")]
)
def test_what_keeps_pods_from_starting_is_told(cluster, flag, cause):
    write({"train.py": ""})
    with attached(*RUN, flag, "--workers=2", "train.py") as run:
        # A busy kubelet fails its first mounts, and until it has got past them that is the true cause.
        told = (line for line in run.stderr if "cannot start" in line)
        assert cause in next(line for line in told if not re.search("cannot be mounted|Secret", line))
        cluster.cli("delete", "train")
        assert run.wait(30) == 1
        assert "is still running" not in run.stderr.read()


def test_a_dry_run_lists_the_code_and_creates_nothing(idle_cluster):
    write({"train.py": "", "noise": NOISE})
    done = idle_cluster.cli(*RUN, "--dry-run", "train.py")
    assert yaml.safe_load(done.stdout)["kind"] == "PyTorchJob"
    assert "#   noise\n#   train.py\n" in done.stdout
    assert "its pods never start" in done.stderr
    assert not idle_cluster.objects("pytorchjobs") | code_secrets(idle_cluster)
