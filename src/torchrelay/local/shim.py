"""`python -m torchrelay.local.shim FD`: a minimal container runtime for one command.

It runs the command that it receives over the socket FD, reports how it exited, and leaves none of its
processes. If the socket closes, the supervisor has died, and the shim kills them at once.
"""

import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import NamedTuple

from torchrelay.agent import processes

_SIGNALLED_GRACE_SECONDS = 30


class ProcessSpec(NamedTuple):
    """The first message to the shim. Each later one is a grace period in seconds, and stops the command."""

    command: list[str]
    env: dict[str, str]
    cwd: str


class ExitStatus(NamedTuple):
    exit_code: int
    detail: str = ""


def encode(message: ProcessSpec | ExitStatus | float) -> bytes:
    return json.dumps(message).encode() + b"\n"


class _Shim:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._unread = b""
        self._process: subprocess.Popen[bytes] | None = None
        self._ended: ExitStatus | None = None
        self._kill_at = math.inf
        self._signals, self._signal_sink = socket.socketpair()
        self._signal_sink.setblocking(False)
        signal.set_wakeup_fd(self._signal_sink.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *processes.SHUTDOWN_SIGNALS):
            signal.signal(number, lambda *_: None)

    def run(self) -> ExitStatus:
        try:
            while self._ended is None and time.monotonic() < self._kill_at:
                timeout = min(max(self._kill_at - time.monotonic(), 0), 3600)
                ready = select.select([self._control, self._signals], [], [], timeout)[0]
                if self._signals in ready and set(self._signals.recv(4096)) & set(processes.SHUTDOWN_SIGNALS):
                    self._stop(_SIGNALLED_GRACE_SECONDS)
                if self._control in ready:
                    self._read_messages()
                self._reap()
        finally:
            if self._process and sys.platform != "linux":
                processes.send(-self._process.pid, signal.SIGKILL)  # Orphans are not adopted there.
            processes.kill_descendants()
        return self._ended or _describe(-signal.SIGKILL)

    def _read_messages(self) -> None:
        received = b""
        with suppress(ConnectionError):
            received = self._control.recv(1 << 16)
        if not received:
            self._stop(0)
        *lines, self._unread = (self._unread + received).split(b"\n")
        for message in map(json.loads, lines):
            if isinstance(message, list):
                self._start(ProcessSpec(*message))
            else:
                self._stop(message)

    def _start(self, spec: ProcessSpec) -> None:
        try:
            self._process = subprocess.Popen(
                spec.command,
                env=spec.env,
                cwd=spec.cwd,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
                preexec_fn=processes.die_with_parent,
            )
        except (OSError, ValueError) as error:
            problem = f"cannot start {spec.command[0]!r}: {error}"
            print(problem, file=sys.stderr, flush=True)
            self._ended = ExitStatus(127 if isinstance(error, FileNotFoundError) else 126, problem)

    def _stop(self, grace_seconds: float) -> None:
        """Send SIGTERM to the command alone, as a kubelet would.

        A later call can only bring SIGKILL forward.
        """
        if self._process and grace_seconds and self._kill_at == math.inf:
            processes.send(self._process.pid, signal.SIGTERM)
        self._kill_at = min(self._kill_at, time.monotonic() + grace_seconds)

    def _reap(self) -> None:
        """Reap the children that have exited, adopted orphans included."""
        while self._process and self._ended is None:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            if pid == self._process.pid:
                self._process.returncode = os.waitstatus_to_exitcode(status)
                self._ended = _describe(self._process.returncode)


def _describe(code: int) -> ExitStatus:
    if code >= 0:
        return ExitStatus(code)
    return ExitStatus(128 - code, f"killed by {processes.signal_name(-code)}")


if __name__ == "__main__":
    supervisor = socket.socket(fileno=int(sys.argv[1]))
    processes.adopt_orphans()
    ending = _Shim(supervisor).run()
    with suppress(OSError):
        supervisor.sendall(encode(ending))
