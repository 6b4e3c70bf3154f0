"""What both frameworks' scripts do to themselves, and the reading of what they note."""

import importlib
import os
import signal
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

from tests.train.launcher import note, signal_self, wait_until_exists

SAMPLES, GLOBAL_BATCH, EPOCHS = 44, 8, 3


def run_script(framework, before=lambda: None, **arguments):
    tempfile.tempdir = None  # The imports chose one before TMPDIR was set.
    script = importlib.import_module(f"tests.train.frameworks.{framework}_script")
    if pins := os.environ.get("PINNED_VERSIONS"):
        _require_versions(Path(pins))
    before()
    script.main(**arguments)


def _require_versions(pins):
    """Under `make test-oldest`, what a rank has imported must be the pinned versions."""
    lines = [line for line in pins.read_text().splitlines() if not line.startswith("#")]
    wanted = {name.replace("-", "_"): version for name, version in (line.split("==") for line in lines)}
    imported = {name: sys.modules[name].__version__ for name in wanted if name in sys.modules}
    assert imported
    assert imported.items() <= wanted.items(), imported


class Faults:
    """Each names a step, counted from 1. A stop comes to the last rank alone, in the middle of that step."""

    def __init__(self, stop_in=None, die_in=None, die_saving=None, pause_saving=None, gate=None):
        self._stop_in, self._die_in, self._step = stop_in, die_in, 0
        real_save = torch.save

        def save(*arguments, **options):
            real_save(*arguments, **options)
            if os.environ["RANK"] == "0" and self._step == die_saving:
                signal_self(signal.SIGKILL)
            if self._step == pause_saving:
                note("paused", True)
                wait_until_exists(gate)

        torch.save = save

    def see(self, step, samples):
        self._step = step
        if step == self._die_in:
            signal_self(signal.SIGKILL)
        note("samples", [step, samples.tolist()])
        if step == self._stop_in and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            self._stop_in = None
            signal_self()


def samples_by_step(attempt):
    found = defaultdict(list)
    for rank in range(len(attempt.processes)):
        for step, samples in attempt.notes("samples", rank):
            found[step] += samples
    return {step: sorted(samples) for step, samples in found.items()}
