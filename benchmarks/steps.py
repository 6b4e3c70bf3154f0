"""An example that notes the end of each of its optimizer steps, and the reading of those notes."""

import shutil
import statistics
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from tests.support import CHECKOUT, until

ENDLESS = ["--backend=gloo", "--epochs=1000000"]

_MAIN = 'if __name__ == "__main__":'
_PROBE = """\
def note_step(optimizer, *_):
    count = int(next(iter(optimizer.state.values()))["step"])
    fields = (time.time(), began, dist.get_rank(), dist.get_world_size(), count)
    os.write(notes, " ".join(map(str, fields)).encode() + b"\\n")
    if {device_seconds}:
        time.sleep({device_seconds})


import os, time
from torch.optim.optimizer import register_optimizer_step_post_hook

began, notes = time.time(), os.open({path!r}, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
mark = open({path!r} + f"-{{began}}", "w")  # Finds this process from outside its container.
register_optimizer_step_post_hook(note_step)
"""


class Step(NamedTuple):
    time: float
    began: float
    """When its process came to the script's `main`."""
    rank: int
    world_size: int
    count: int


class Steps:
    """All nodes of the test cluster share this machine's clock."""

    def __init__(self, folder, example="digits.py", device_seconds=0):
        """Each step also waits for `device_seconds`, as it would for a GPU."""
        self.folder = folder / f"run{time.monotonic_ns()}"
        self.code = self.folder / "code"
        shutil.copytree(CHECKOUT / "examples", self.code)
        self.script, self._notes = self.code / example, self.folder / "steps"
        source = self.script.read_text()
        assert _MAIN in source
        self.script.write_text(
            source.replace(_MAIN, _PROBE.format(path=str(self._notes), device_seconds=device_seconds) + _MAIN)
        )
        self._notes.touch()
        self._read_to, self._seen = 0, []

    def read(self):
        with self._notes.open("rb") as notes:
            notes.seek(self._read_to)
            whole_lines = notes.read().rpartition(b"\n")[0].splitlines(keepends=False)
        self._read_to += sum(len(line) + 1 for line in whole_lines)
        for fields in map(bytes.split, whole_lines):
            self._seen.append(Step(*map(float, fields[:2]), *map(int, fields[2:])))
        return self._seen

    def first(self, *, begun_after, world_size=None, seconds=120):
        """The first step of a process that began after that moment."""
        looked_at = 0

        def look():
            nonlocal looked_at
            news, looked_at = self.read()[looked_at:], len(self._seen)
            fresh = (each for each in news if each.began > begun_after)
            return next((each for each in fresh if world_size in (None, each.world_size)), None)

        return until(look, "a step", seconds)

    def process_of(self, rank):
        """The one that last took a step as this rank."""
        began = next(each.began for each in reversed(self.read()) if each.rank == rank)
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if any(file.path == f"{self._notes}-{began}" for file in process.open_files()):
                    return process
        raise LookupError(f"rank {rank} is not running")

    def kill(self, rank):
        """Returns when that was."""
        process, moment = self.process_of(rank), time.time()
        process.kill()
        return moment


def show(label, samples, baseline=None):
    """Print a median beside how many times longer a baseline's is, and return it."""
    median = statistics.median(samples)
    ratio = f"  {median / baseline:6.2f} x" if baseline else ""
    spread = f"{min(samples):.2f} to {max(samples):.2f}, n={len(samples)}"
    print(f"  {label:<44}{median:6.2f} s  ({spread}){ratio}", flush=True)
    return median
