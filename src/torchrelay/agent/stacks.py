"""Ask running ranks where they are. The agent does, and so does the bundle's `stacks` command."""

from __future__ import annotations

import fcntl
import json
import re
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from torchrelay.agent import processes
from torchrelay.agent.rank import STACKS_SIGNAL, RankFolder
from torchrelay.wire.launch import BUNDLE_FILE
from torchrelay.wire.messages import STOPPED, UNANSWERED, UNWATCHED, Stack

_ANSWER_SECONDS = 2
_POLL_SECONDS = 0.02
_FRAME = re.compile(r'^  File "(.*)", line (\S+) in (.*)$', re.MULTILINE)
# What lies under a warm rank's script: the template's own frames, down to the interpreter's start.
_TEMPLATE_FRAMES = re.compile(
    rf'^  File ".*{re.escape(BUNDLE_FILE)}/torchrelay/agent/warm/.*\n(?:  .*\n)*', re.MULTILINE
)


def print_stacks(scratch: str) -> None:
    running = [folder for folder in RankFolder.all_in(Path(scratch)) if folder.running.exists()]
    print(json.dumps([asdict(stack) for stack in dump(running)]))


def dump(folders: list[RankFolder]) -> list[Stack]:
    if not folders:
        return []
    try:
        with (folders[0].path.parent / "stacks.lock").open("a") as lock:
            # Two askers at once would each read both dumps.
            deadline = time.monotonic() + 2 * _ANSWER_SECONDS
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(_POLL_SECONDS)
            questions = [_Question(folder) for folder in folders]
            deadline = time.monotonic() + _ANSWER_SECONDS
            while sum(not each.is_settled() for each in questions) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            return [question.answer() for question in questions]
    except OSError:  # The attempt ended meanwhile, and took its files along.
        return [Stack(folder.rank, problem=UNANSWERED) for folder in folders]


class _Question:
    def __init__(self, folder: RankFolder) -> None:
        self._folder = folder
        self._pid = folder.read_pid(folder.trainer) or 0
        self._text = ""
        self._problem = ""
        if any(pid and _is_stopped(pid) for pid in (self._pid, folder.read_pid(folder.running))):
            self._problem = STOPPED
        elif not self._pid or not _has_handler(self._pid, folder):
            self._problem = UNWATCHED
        else:
            folder.stacks.write_bytes(b"")
            processes.send(self._pid, STACKS_SIGNAL)

    def is_settled(self) -> bool:
        if self._problem:
            return True
        before, self._text = self._text, self._folder.stacks.read_text(errors="replace")
        # The signal is blocked for as long as its handler is writing.
        is_writing = processes.in_mask(processes.status(self._pid), "SigBlk", STACKS_SIGNAL)
        return bool(before) and before == self._text and not is_writing

    def answer(self) -> Stack:
        text = _TEMPLATE_FRAMES.sub("", self._text)
        main_thread = text.strip().rpartition("\n\n")[2]  # The oldest comes last.
        frames = [f"{file}:{line} in {function}" for file, line, function in _FRAME.findall(main_thread)]
        return Stack(self._folder.rank, frames, self._problem or ("" if frames else UNANSWERED), text)


def _is_stopped(pid: int) -> bool:
    if sys.platform == "linux":
        state = processes.status(pid).get("State", "")
    else:
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip().startswith(("T", "t"))


def _has_handler(pid: int, folder: RankFolder) -> bool:
    """The process may have ended, or have become another program, which the signal would kill."""
    rank_pid = folder.read_pid(folder.running)
    if not rank_pid or pid not in processes.family(rank_pid):
        return False
    return sys.platform != "linux" or processes.in_mask(processes.status(pid), "SigCgt", STACKS_SIGNAL)
