"""With interpreters of their own, which is what shows an import's side effects and an unclean exit."""

import os
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support import CHECKOUT, until
from torchrelay.protocol.checkpoints import checkpoints_in

IMPORTING = """
import os, signal, threading, torch, torch.distributed.checkpoint

read, get = [], type(os.environ).__getitem__
type(os.environ).__getitem__ = lambda self, name: read.append(name) or get(self, name)
threads = len(os.listdir("/proc/self/task"))
import torchrelay.train

assert not [name for name in read if any(part in name for part in ("RANK", "WORLD", "RELAY", "ELASTIC"))]
assert len(os.listdir("/proc/self/task")) == threads
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
assert not torch.cuda.is_initialized()
"""


def test_importing_reads_no_rank_and_starts_nothing():
    subprocess.run([sys.executable, "-c", IMPORTING], check=True)


def test_an_old_torch_is_named(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.2.2+cu121'")
    command = [sys.executable, "-c", "import torchrelay.train"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stderr.endswith("needs torch 2.3 or later, and this is 2.2.2+cu121\n")


@pytest.fixture
def torchrun(tmp_path):
    """Two ranks of the example."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", CHECKOUT / "examples/resumable.py"]
    command += [f"--checkpoints={tmp_path / 'checkpoints'}", "--epochs=100000", "--save-every=1h"]
    with (tmp_path / "log").open("w") as log:
        launcher = psutil.Popen(
            command, stdout=log, stderr=log, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        )
    yield launcher
    if launcher.poll() is None:
        for process in [*launcher.children(recursive=True), launcher]:
            process.kill()
        launcher.wait()


def test_under_plain_torchrun_the_example_saves_when_torchrun_is_stopped(torchrun, tmp_path, folder):
    log = (tmp_path / "log").read_text
    until(lambda: torchrun.poll() is not None or "epoch 1/" in log(), seconds=200)
    torchrun.terminate()
    torchrun.wait(60)

    (checkpoint,) = checkpoints_in(folder)
    assert f"stopping on request, with step {checkpoint.step} saved" in log()
    assert not any(
        text in log() for text in ("held-out", "terminate called", "SIGKILL", 'resumable.py", line')
    )
