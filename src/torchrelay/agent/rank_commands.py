"""The agent's subcommands that dump its ranks' stacks, print their status and inject faults.

Clients call them `stacks`, `pulse` and `strike`. Those names must stay, as a running job keeps its agent.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Callable, Iterable

from torchrelay.agent import processes
from torchrelay.agent.rank import PROFILER_FILE, STACKS_SIGNAL, RankDirectory, write_to_pipe
from torchrelay.protocol.launch import BUNDLE_FILE
from torchrelay.protocol.messages import STOPPED, UNANSWERED, UNWATCHED, RankProgress, Stack
from torchrelay.protocol.shared_progress import SharedProgress
from torchrelay.protocol.variables import OUTPUT_VARIABLE

_ANSWER_SECONDS = 2
_SAVE_SECONDS = 10
_POLL_SECONDS = 0.02
_TORCH_DUMP_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
_FRAME = re.compile(r'^  File "(.*)", line (\S+) in (.*)$', re.MULTILINE)
_PROFILER_FRAME = re.compile(rf'^  File ".*{re.escape(PROFILER_FILE)}", .*\n', re.MULTILINE)
# What lies under a warm rank's script: the fork server's own frames, down to the interpreter's start.
_FORK_SERVER_FRAMES = re.compile(
    rf'^  File ".*{re.escape(BUNDLE_FILE)}/torchrelay/agent/forkserver/.*\n(?:  .*\n)*', re.MULTILINE
)
_MONITOR_THREAD = re.compile(
    r'^.*hread 0x.*\n(?:  .*\n)*  File ".*/agent/rank/collectives\.py", line \S+ in _serve\n\n', re.MULTILINE
)

_STEP_TIMEOUT_SECONDS = 5
_STEP_POLL_SECONDS = 0.01


def print_stacks(scratch: str) -> None:
    """Print each running rank's `Stack`, as a JSON list."""
    running = [directory for directory in RankDirectory.all_in(Path(scratch)) if directory.running.exists()]
    print(json.dumps([asdict(stack) for stack in dump(running)]))


def flight_recorder_prefix(scratch: Path, attempt: int) -> str:
    """Return the path of each rank's flight recorder dump, less the rank. torch's own setting comes first."""
    output = os.environ.get(OUTPUT_VARIABLE, "")
    home = Path(output) if output.startswith("/") else scratch
    chosen = next(filter(None, map(os.environ.get, _TORCH_DUMP_VARIABLES)), "")
    return chosen or str(home / "flight-recorder" / f"attempt-{attempt}" / "rank_")


def dump(
    directories: list[RankDirectory], save_prefix: str = "", on_saved: Callable[[], None] = lambda: None
) -> list[Stack]:
    """Return the ranks' stacks. With a `save_prefix`, also have them save their flight recorders.

    That makes CUDA calls, so it is only for ranks that are about to be killed.
    """
    if not directories:
        return []
    try:
        with (directories[0].path.parent / "stacks.lock").open("a") as lock:
            # Two askers at once would each read both dumps.
            deadline = time.monotonic() + 3 * _ANSWER_SECONDS
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(_POLL_SECONDS)
            requests = [_StackRequest(directory) for directory in directories]
            _wait_for(requests, _ANSWER_SECONDS)
            # Only now, as faulthandler is not safe with a thread that runs.
            counts = [
                _MonitorRequest(each.directory, each.pid if each.has_answered else 0) for each in requests
            ]
            _wait_for(counts, _ANSWER_SECONDS)
            stacks = [request.answer(count.answer) for request, count in zip(requests, counts)]
            if save_prefix:
                saves = [
                    _MonitorRequest(each.directory, each.pid, f"{save_prefix}{each.directory.rank}")
                    for each, count in zip(requests, counts)
                    if count.answer
                ]
                _wait_for(saves, _SAVE_SECONDS)
                if any(each.answer for each in saves):
                    on_saved()
            return stacks
    except OSError:  # The attempt ended meanwhile, and took its files along.
        return [Stack(directory.rank, problem=UNANSWERED) for directory in directories]


def _wait_for(requests: Iterable[_StackRequest | _MonitorRequest], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while sum(not each.is_settled() for each in requests) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


class _MonitorRequest:
    """A request to a rank's `CollectiveMonitor`. With no process group, a rank has none."""

    def __init__(self, directory: RankDirectory, pid: int, line: str = "") -> None:
        self.answer: dict[str, Any] = {}
        self._file = directory.answer_of(pid)
        self._is_pending = False
        with suppress(OSError):
            self._file.unlink(missing_ok=True)
            write_to_pipe(directory.requests_to(pid), os.fsencode(line) + b"\n")
            self._is_pending = True

    def is_settled(self) -> bool:
        if self._is_pending:
            with suppress(OSError, ValueError):
                self.answer, self._is_pending = json.loads(self._file.read_bytes()), False
        return not self._is_pending


class _StackRequest:
    """A request for a rank's stack, sent as a signal that faulthandler answers."""

    def __init__(self, directory: RankDirectory) -> None:
        self.directory = directory
        self.pid = directory.read_pid(directory.trainer) or 0
        self._text = ""
        self._problem = ""
        if any(pid and _is_stopped(pid) for pid in (self.pid, directory.read_pid(directory.running))):
            self._problem = STOPPED
        elif not self.pid or not _has_handler(self.pid, directory):
            self._problem = UNWATCHED
        else:
            directory.stacks.write_bytes(b"")
            processes.send(self.pid, STACKS_SIGNAL)

    def is_settled(self) -> bool:
        if self._problem:
            return True
        before, self._text = self._text, self.directory.stacks.read_text(errors="replace")
        # The signal is blocked for as long as its handler is writing.
        is_writing = processes.in_mask(processes.status(self.pid), "SigBlk", STACKS_SIGNAL)
        return bool(before) and before == self._text and not is_writing

    @property
    def has_answered(self) -> bool:
        return bool(self._text)

    def answer(self, counts: dict[str, Any]) -> Stack:
        text = _PROFILER_FRAME.sub("", _FORK_SERVER_FRAMES.sub("", _MONITOR_THREAD.sub("", self._text)))
        main_thread = text.strip().rpartition("\n\n")[2]  # The oldest comes last.
        frames = [f"{file}:{line} in {function}" for file, line, function in _FRAME.findall(main_thread)]
        with closing(SharedProgress(str(self.directory.progress_file))) as progress:
            snapshot = progress.read()
        return Stack(
            self.directory.rank,
            frames,
            self._problem or ("" if frames else UNANSWERED),
            text,
            RankProgress(self.directory.rank, snapshot.step, snapshot.optimizer_steps),
            counts.get("collectives", {}),
            counts.get("in_flight"),
        )


def _is_stopped(pid: int) -> bool:
    if sys.platform == "linux":
        state = processes.status(pid).get("State", "")
    else:
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip().startswith(("T", "t"))


def _has_handler(pid: int, directory: RankDirectory) -> bool:
    """Return whether the process handles STACKS_SIGNAL. It would kill one that has exec'd another program."""
    rank_pid = directory.read_pid(directory.running)
    if not rank_pid or pid not in processes.process_tree(rank_pid):
        return False
    return sys.platform != "linux" or processes.in_mask(processes.status(pid), "SigCgt", STACKS_SIGNAL)


def print_rank_status(scratch: str) -> None:
    """Print each running rank's step and phase, as a JSON list. It signals none of them."""
    statuses = []
    for directory in RankDirectory.all_in(Path(scratch)):
        # The attempt may end meanwhile.
        with suppress(OSError, ValueError), closing(SharedProgress(str(directory.progress_file))) as progress:
            snapshot, timing = progress.read(), progress.timer.read()
            last = max(timing.advanced_at, timing.last_optimizer_step_at)
            if directory.running.exists():
                statuses.append(
                    {
                        "rank": directory.rank,
                        "step": snapshot.step,
                        "optimizerSteps": snapshot.optimizer_steps,
                        "phase": snapshot.phase,
                        "savedStep": snapshot.saved_step,
                        "snapshotStep": snapshot.snapshot_step,
                        "quietSeconds": round(time.monotonic() - last, 3) if last else None,
                    }
                )
    print(json.dumps(statuses))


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
                time.sleep(_STEP_POLL_SECONDS)
    except (OSError, ValueError):  # The attempt has ended.
        return
    time.sleep(2 * _STEP_POLL_SECONDS)  # For the ranks to report that step.
