"""The bundle's `strike` verb: send a drill's signal to the pod's last rank."""

from __future__ import annotations

import signal
import sys
import time
from contextlib import closing
from pathlib import Path

from torchrelay.agent import processes
from torchrelay.agent.rank import RankDirectory
from torchrelay.protocol.shared_progress import SharedProgress

_STEP_TIMEOUT_SECONDS = 5
_POLL_SECONDS = 0.01


def inject_fault(scratch: str, attempt: str, name: str) -> None:
    """Send the signal `name` to the pod's last rank and its descendants, if it belongs to `attempt`."""
    directories = [each for each in RankDirectory.all_in(Path(scratch)) if str(each.attempt) == attempt]
    if directories and name != "SIGCONT":
        _wait_for_step(directories[-1])
    pid = directories and RankDirectory.read_pid(directories[-1].running)
    if not pid:
        sys.exit(f"no rank of attempt {attempt} is running")
    # Its helpers too: one of them may be the process that trains.
    for each in processes.process_tree(pid):
        processes.send(each, signal.Signals[name])


def _wait_for_step(directory: RankDirectory) -> None:
    """Wait until a step has just ended. A drill delays each step, which must not count as downtime."""
    deadline = time.monotonic() + _STEP_TIMEOUT_SECONDS
    try:
        with closing(SharedProgress(str(directory.progress_file))) as progress:
            steps = progress.read().optimizer_steps
            while progress.read().optimizer_steps == steps and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
    except (OSError, ValueError):  # The attempt has ended.
        return
    time.sleep(2 * _POLL_SECONDS)  # For the ranks to report that step.
