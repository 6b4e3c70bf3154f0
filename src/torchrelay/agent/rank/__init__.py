"""Code that runs inside a rank, warm or cold. This module defines what a rank and its agent share."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

from torchrelay.protocol.shared_progress import PROGRESS_VARIABLE
from torchrelay.protocol.variables import (
    ATTEMPT_VARIABLE,
    NODE_VARIABLE,
    SNAPSHOT_DIRECTORY_VARIABLE,
    SNAPSHOT_FILES_VARIABLE,
    STOP_VARIABLE,
)

# Programs take real-time signals from the low end. Elsewhere SIGINFO is ignored unless it is handled.
STACKS_SIGNAL = signal.SIGRTMAX - 3 if sys.platform == "linux" else getattr(signal, "SIGINFO", signal.SIGURG)
GO_SIGNAL = signal.SIGUSR1
"""Tells a waiting fork to start as a rank."""

SET_UP_STEPS = 10
"""The most optimizer steps that a script is assumed to take while it loads a checkpoint."""

PROFILER_FILE = "torchrelay/agent/rank/profiler.py"
"""Its frames are left out of stacks, where they would hide the place at which a rank waits or failed."""

WATCHED_VARIABLE = "TORCHRELAY_WATCHED"
"""The pid of the rank's outermost Python process. Those that it starts are its helpers."""

ATTEMPT_VARIABLES = frozenset(
    {
        "RANK",
        "LOCAL_RANK",
        "GROUP_RANK",
        "ROLE_RANK",
        "WORLD_SIZE",
        "GROUP_WORLD_SIZE",
        "ROLE_WORLD_SIZE",
        "MASTER_ADDR",
        "MASTER_PORT",
        "TORCHELASTIC_RESTART_COUNT",
        "TORCHELASTIC_MAX_RESTARTS",
        ATTEMPT_VARIABLE,
        NODE_VARIABLE,
        PROGRESS_VARIABLE,
        SNAPSHOT_DIRECTORY_VARIABLE,
        SNAPSHOT_FILES_VARIABLE,
        STOP_VARIABLE,
    }
)
"""The variables that differ between ranks or attempts, and that the fork server therefore lacks."""


class Program(NamedTuple):
    """A Python script or module to run."""

    interpreter: list[str]
    """The executable and its options."""
    target: str
    is_module: bool
    arguments: list[str]


class EarlierAttempts(NamedTuple):
    """What a restarted rank knows of the attempts before it."""

    since: float
    """The Unix time of the job's first optimizer step, or if it has taken none, of its creation."""
    until: float
    """The Unix time of this attempt's start."""
    took_steps: bool
    reported_saves: bool


class ExceptionInfo(NamedTuple):
    """An uncaught exception, in the fields of `RankExit` that describe it."""

    error: str
    place: str = ""
    traceback: str = ""
    error_type: str = ""
    reason: str = ""


class RankDirectory:
    """The files that a rank and its agent share. Unlike descriptors, paths survive any wrapper script."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.progress_file = path / "board"
        self.stdout = path / "stdout"
        self.stderr = path / "stderr"
        self.running = path / "running"
        """Holds the id of the process that the agent started, until that exits."""
        self.trainer = path / "trainer"
        """Holds the id of the process that dumps to `stacks`: that one, or one behind a wrapper."""
        self.stacks = path / "stacks"
        self.exception = path / "exception"
        self.exception_draft = path / "exception.new"
        """The agent allocates this in advance, as the disk may be full when the rank raises."""
        self.gpu = path / "gpu"
        """Holds the UUID of the rank's GPU, from its first optimizer step on."""
        self.ungrouped = path / "ungrouped"
        self.notify_pipe = path / "notify"
        """A pipe that the rank writes to after it has changed `exception`, `ungrouped` or `debug_pipes`."""
        self.earlier_attempts = path / "earlier-attempts"
        """From the agent, after a restart: EarlierAttempts as JSON."""
        self.kept_files = path / "kept-files"
        """The new paths of the checkpoints that starting over would have destroyed, in JSON, one a line."""
        self.resumed = path.parent / "resumed"
        """Exists once any rank of the pod has read a checkpoint of an earlier attempt."""

    def exception_of(self, pid: int) -> Path:
        """Return the file in which a launcher's worker records its exception, for the launcher to report."""
        return self.path / f"exception-{pid}"

    def requests_to(self, pid: int) -> Path:
        """Return the pipe on which a process with a process group takes requests about its collectives."""
        return self.path / f"requests-{pid}"

    def answer_of(self, pid: int) -> Path:
        """Return the file in which that process answers the last request, in JSON."""
        return self.path / f"answer-{pid}"

    def debug_pipes(self, pid: int) -> tuple[Path, Path]:
        """Return the input and the output of a paused process's debugger."""
        return self.path / f"debug-in-{pid}", self.path / f"debug-out-{pid}"

    def paused_pids(self) -> list[int]:
        """Return the processes that have paused for a debugger. Some may have died since."""
        return sorted(int(each.name.rpartition("-")[2]) for each in self.path.glob("debug-in-*"))

    @staticmethod
    def root_in(scratch: Path) -> Path:
        return scratch / "ranks"

    @classmethod
    def of(cls, scratch: Path, attempt: int, rank: int) -> RankDirectory:
        return cls(cls.root_in(scratch) / f"attempt-{attempt}-rank-{rank}")

    @classmethod
    def all_in(cls, scratch: Path) -> list[RankDirectory]:
        return sorted(map(cls, cls.root_in(scratch).glob("attempt-*")), key=lambda directory: directory.rank)

    @property
    def scratch(self) -> Path:
        return self.path.parent.parent

    @property
    def attempt(self) -> int:
        return int(self.path.name.split("-")[1])

    @property
    def rank(self) -> int:
        return int(self.path.name.rpartition("-")[2])

    @staticmethod
    def read_pid(file: Path) -> int | None:
        try:
            return int(file.read_text())
        except (OSError, ValueError):
            return None


def write_to_pipe(pipe: Path, data: bytes, flags: int = os.O_NONBLOCK) -> None:
    descriptor = os.open(pipe, os.O_WRONLY | flags)
    try:
        os.write(descriptor, data)
    finally:
        os.close(descriptor)
