"""pdb in a rank, at a `breakpoint()` or after an exception, for `torchrelay debug` to attach to.

It talks through two named pipes in the rank's directory. So it opens no port, and only those who may run a
command in the pod can reach it.
"""

from __future__ import annotations

import math
import os
import select
import sys
import time
from contextlib import suppress
from types import FrameType, TracebackType
from typing import Any

from torchrelay.agent.rank import RankDirectory, write_to_pipe
from torchrelay.protocol.shared_progress import SharedProgress
from torchrelay.protocol.variables import JOB_VARIABLE

_POLL_SECONDS = 0.1


class DebugTerminal:
    """The input and output of pdb. The rank counts as paused from `open` until `close`."""

    def __init__(self, directory: RankDirectory, progress: SharedProgress) -> None:
        self._directory, self._progress = directory, progress
        self._input_path, self._output_path = directory.debug_pipes(os.getpid())
        self.deadline = math.inf
        self._input: int | None = None
        self._output: int | None = None
        self._unread = b""

    def open(self, why: str) -> None:
        if self._input is None:
            for path in (self._output_path, self._input_path):
                os.mkfifo(path, 0o600)
            self._input = os.open(self._input_path, os.O_RDONLY | os.O_NONBLOCK)
            job, rank = os.environ.get(JOB_VARIABLE, "").rpartition("/")[2], self._directory.rank
            _say(f"rank {rank} {why}; attach with 'torchrelay debug {job} --rank {rank}'")
            write_to_pipe(self._directory.notify_pipe, b"\0")

    def wait_for_client(self) -> bool:
        """Return once a client is attached, or False at the deadline."""
        while self._output is None and time.monotonic() < self.deadline:
            time.sleep(_POLL_SECONDS)  # First, for a client that has detached to notice.
            with suppress(OSError):  # Nobody reads it yet.
                self._output = os.open(self._output_path, os.O_WRONLY | os.O_NONBLOCK)
                os.set_blocking(self._output, True)
        return time.monotonic() < self.deadline

    def detach(self) -> None:
        if self._output is not None:
            os.close(self._output)
        self._output, self._unread = None, b""

    def close(self) -> None:
        if self._input is None:
            return
        # Both count as progress, so that the pause is not taken for a hang afterwards.
        now = self._progress.read()
        self._progress.set_phase(now.phase, now.phase_limit)
        _say(f"rank {self._directory.rank} has left the debugger")
        os.close(self._input)
        self._input = None
        self._input_path.unlink()
        self._output_path.unlink()
        self.detach()
        write_to_pipe(self._directory.notify_pipe, b"\0")

    def readline(self) -> str:
        """Return a line, or nothing if the client has gone or the deadline has passed."""
        assert self._input is not None
        while b"\n" not in self._unread:
            if time.monotonic() >= self.deadline:
                self.write("\nThe time of --hold is over.")
                return ""
            select.select([self._input], [], [], _POLL_SECONDS)
            with suppress(BlockingIOError):
                data = os.read(self._input, 4096)
                if not (data or self._unread):
                    return ""
                self._unread += data or b"\n"
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode(errors="replace") + "\n"

    def write(self, text: str) -> int:
        data = text.encode(errors="replace")
        with suppress(OSError):
            while data and self._output is not None:
                data = data[os.write(self._output, data) :]
        return len(text)

    def flush(self) -> None:
        pass


def stop_at(frame: FrameType, terminal: DebugTerminal) -> None:
    """Pause at the next line of `frame`, as `breakpoint()` does."""
    _debugger(terminal, f"is at a breakpoint, after {frame.f_code.co_filename}:{frame.f_lineno}").set_trace(
        frame
    )


def post_mortem(traceback: TracebackType | None, terminal: DebugTerminal, seconds: int) -> None:
    """Pause in the frame that raised, until the user quits or the time is over."""
    terminal.deadline = time.monotonic() + seconds
    debugger = _debugger(terminal, f"is held for {seconds} s after its exception")
    debugger.reset()
    try:
        debugger.interaction(None, traceback)
    finally:
        terminal.close()


def _debugger(terminal: DebugTerminal, why: str) -> Any:
    import pdb

    class RankDebugger(pdb.Pdb):
        has_lost_client = False

        def interaction(self, *where: Any) -> None:
            terminal.open(why)
            while terminal.wait_for_client():
                self.has_lost_client = False
                super().interaction(*where)
                if not self.has_lost_client:
                    return

        def do_EOF(self, _: str) -> bool:
            """Detach, and leave the rank paused."""
            self.message("")
            terminal.detach()
            self.has_lost_client = True
            return True

        def do_interact(self, _: str) -> None:
            self.message("*** interact would need the rank's own input; begin a statement with ! instead")

        def set_continue(self) -> None:
            super().set_continue()
            terminal.close()

        def set_quit(self) -> None:
            super().set_quit()
            terminal.close()

    streams: Any = terminal
    return RankDebugger(stdin=streams, stdout=streams, nosigint=True, readrc=False)


def _say(line: str) -> None:
    """Write to the log. torch's `excepthook` holds back what goes to `sys.stderr`."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        os.write(2, f"torchrelay: {line}\n".encode(errors="replace"))
