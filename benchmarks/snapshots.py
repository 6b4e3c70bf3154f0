"""What snapshots cost the reference job, and what they save it when it crashes, beside two other tools.

Run it with `make bench`, as root.
"""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.backends import local_backend
from tests.support import CHECKOUT, until
from tests.support.snapshots import TRAINEE, ReferenceTraining, snapshots_held_by

SECONDS, KILL_EVERY, WARM_UP_STEPS = 100, 20, 10

_TORCHRUN = "torchrun --standalone --max-restarts=99"
# Without it, the ranks meet the last attempt's keys. torchft needs the store that it turns off.
_OWN_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
_ASYNC_SAVE = f'{_OWN_STORE} {_TORCHRUN} --nproc-per-node=2 -m benchmarks.peer_job async_save "$0"'
_TORCHFT = f"""
export TORCHFT_LIGHTHOUSE=http://localhost:29510
torchft_lighthouse --bind 127.0.0.1:29510 --min_replicas 1 --heartbeat_timeout_ms 500 &
for replica in 0 1; do REPLICA=$replica {_TORCHRUN} -m benchmarks.peer_job torchft "$0" & done
wait
"""


@contextmanager
def under_torchrelay(*flags):
    with local_backend() as backend:
        try:
            yield ReferenceTraining(backend, *flags).folder
        finally:
            backend.client.stop("train", "it has been measured", at_once=True)
            backend.cli("delete", "train")


@contextmanager
def under_peer(script):
    """They listen on every address, so they get a network namespace of their own."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {"PATH": path, "PYTHONPATH": str(TRAINEE.parent), "CUDA_VISIBLE_DEVICES": "", "no_proxy": "*"}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        shell = psutil.Popen(
            [
                "unshare",
                "--net",
                "--uts",
                "sh",
                "-ec",
                f"ip link set lo up; hostname localhost; {script}",
                folder,
            ],
            cwd=CHECKOUT,
            env=os.environ | variables,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        try:
            yield Path(folder)
        except AssertionError:
            print(Path(log.name).read_text()[-4000:])
            raise
        finally:
            processes = [shell, *shell.children(recursive=True)]
            for each in processes:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            psutil.wait_procs(processes, timeout=10)


def notes(file):
    """Return each note's rank and its two numbers."""
    lines = file.read_text().rpartition("\n")[0].splitlines() if file.exists() else []
    return [tuple(map(float, line.split()[1:])) for line in lines]


def useful_rate(folder, kills):
    """Return the steps a second by which the training gets on. The ranks take turns to be killed."""
    steps = partial(notes, folder / "steps")
    until(lambda: len(steps()) >= 2 * WARM_UP_STEPS, "the first steps", 200)
    _, first, began = steps()[-1]
    for number, victim in zip(range(kills), itertools.cycle([1, 0])):
        time.sleep(max(0, began + (number + 0.5) * KILL_EVERY - time.time()))
        os.kill(int({rank: pid for rank, pid, _ in notes(folder / "ranks")}[victim]), signal.SIGKILL)
    time.sleep(max(0, began + SECONDS - time.time()))
    _, last, ended = until(lambda: (note := steps()[-1])[2] >= began + SECONDS and note, "one more step", 200)
    return max(0, last - first) / (ended - began)


def costs_at(width):
    """Return the figures that `compare_sizes` labels."""
    with under_torchrelay(f"--width={width}", "--wait=0", "--budget=1") as folder:
        steps = partial(notes, folder / "steps")
        until(lambda: len(steps()) >= 2 * WARM_UP_STEPS, "the first steps", 200)
        times = [moment for rank, _, moment in steps() if rank == 0][-5:]
        pids = [int(pid) for _, pid, _ in notes(folder / "ranks")]
        held = sum(snapshots_held_by(*pids).values())
        resident = sum(psutil.Process(pid).memory_info().rss for pid in pids)
        killed_at = time.time()
        os.kill(pids[0], signal.SIGKILL)
        until(lambda: len(notes(folder / "ranks")) == 4, "the next attempt")
        done = len(steps())
        resumed_at = until(lambda: steps()[done:], "its first step")[0][2]
    return (times[-1] - times[0]) / 4, resumed_at - killed_at, held / 1e6, resident / 1e6


def compare_sizes():
    print("With a snapshot after every step, at 75 MB of state and at ten times that:")
    labels = ("a step, s", "from a kill to the next step, s", "snapshots, MB", "the ranks, MB")
    for label, small, large in zip(labels, costs_at(1024), costs_at(3238), strict=True):
        print(f"  {label:<34}{small:8.2f} {large:8.2f}  {large / small:4.1f} x", flush=True)


def compare_tools(names):
    tools = {
        "storage": ("torchrelay, with no snapshots", partial(under_torchrelay, "--budget=0")),
        "default": ("torchrelay", under_torchrelay),
        "torchft": ("torchft, counting samples", partial(under_peer, _TORCHFT)),
        "torchrun": ("torchrun and dcp.async_save", partial(under_peer, _ASYNC_SAVE)),
    }
    print(f"The reference job's useful steps a second, undisturbed and with a kill every {KILL_EVERY} s:")
    for label, run in (tools[name] for name in names or tools):
        rates = []
        for kills in (0, SECONDS // KILL_EVERY):
            with run() as folder:
                rates.append(useful_rate(folder, kills))
        print(f"  {label:<34}{rates[0]:6.3f} {rates[1]:6.3f}  {rates[1] / rates[0]:5.0%}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] != ["sizes"]:
        compare_tools(sys.argv[1:])
    if sys.argv[1:] in ([], ["sizes"]):
        compare_sizes()
