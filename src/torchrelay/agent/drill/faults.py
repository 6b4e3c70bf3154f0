"""The bundle's `strike` command: send a drill's signal to the pod's last rank."""

from __future__ import annotations

import signal
import sys
import time
from contextlib import closing
from pathlib import Path

from torchrelay.agent import processes
from torchrelay.agent.rank import RankDirectory
from torchrelay.protocol.shared_progress import SharedProgress

_STEP_PATIENCE_SECONDS = 5
_POLL_SECONDS = 0.01


def strike(scratch: str, attempt: str, name: str) -> None:
    """A rank of another attempt is never hit."""
    folders = [each for each in RankDirectory.all_in(Path(scratch)) if str(each.attempt) == attempt]
    if folders and name != "SIGCONT":
        _wait_for_step(folders[-1])
    pid = folders and RankDirectory.read_pid(folders[-1].running)
    if not pid:
        sys.exit(f"no rank of attempt {attempt} is running")
    # Its helpers too: one of them may be the process that trains.
    for each in processes.family(pid):
        processes.send(each, signal.Signals[name])


def _wait_for_step(folder: RankDirectory) -> None:
    """A drill holds each step back. A fault that came late in that wait would add it to the pause."""
    deadline = time.monotonic() + _STEP_PATIENCE_SECONDS
    try:
        with closing(SharedProgress(str(folder.board))) as board:
            steps = board.read().optimizer_steps
            while board.read().optimizer_steps == steps and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
    except (OSError, ValueError):  # The attempt has ended.
        return
    time.sleep(2 * _POLL_SECONDS)  # For the ranks to report that step.
