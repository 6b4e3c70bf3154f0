"""The agent's life: run one command as told, and report how it ended."""

from __future__ import annotations

import math
import select
import signal
import socket
import time
from contextlib import suppress

from torchrelay import wire
from torchrelay.agent import processes
from torchrelay.agent.ranks import Ranks

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SIGNALLED_GRACE_SECONDS = 30


def serve(control: socket.socket) -> None:
    """The end of `control` means that its other side died, and kills the ranks at once."""
    processes.adopt_orphans()
    agent = _Agent(control)
    try:
        agent.run()
    finally:
        if agent.ranks:
            agent.ranks.kill()
    if agent.ranks:
        with suppress(OSError):
            control.sendall(wire.encode(agent.ranks.failure or wire.Ended(0)))


class _Agent:
    def __init__(self, control: socket.socket) -> None:
        self.ranks: Ranks | None = None
        self._control = control
        self._unread = b""
        self._kill_at = math.inf
        self._signals, self._signal_sink = socket.socketpair()
        self._signal_sink.setblocking(False)
        signal.set_wakeup_fd(self._signal_sink.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *_STOP_SIGNALS):
            signal.signal(number, lambda *_: None)

    def run(self) -> None:
        while not self._is_over():
            timeout = min(max(self._kill_at - time.monotonic(), 0), 3600)
            ready = select.select([self._control, self._signals], [], [], timeout)[0]
            if self._signals in ready and set(self._signals.recv(4096)) & set(_STOP_SIGNALS):
                self._stop(_SIGNALLED_GRACE_SECONDS)
            if self._control in ready:
                self._read_orders()
            if self.ranks:
                self.ranks.reap()

    def _is_over(self) -> bool:
        if time.monotonic() >= self._kill_at:
            return True
        if self.ranks is None:
            return False
        # One rank's failure ends the others, unless all were asked to stop and may still be saving.
        return not self.ranks.running or (self.ranks.failure is not None and self._kill_at == math.inf)

    def _read_orders(self) -> None:
        try:
            received = self._control.recv(1 << 16)
        except ConnectionError:
            received = b""
        if not received:
            return self._stop(0)
        *lines, self._unread = (self._unread + received).split(b"\n")
        for order in map(wire.decode, lines):
            if isinstance(order, wire.Start):
                self.ranks = Ranks(order)
                self.ranks.start()
            elif isinstance(order, wire.Stop):
                self._stop(order.grace_seconds)
        return None

    def _stop(self, grace_seconds: float) -> None:
        if self.ranks and grace_seconds and self._kill_at == math.inf:
            self.ranks.terminate()
        self._kill_at = min(self._kill_at, time.monotonic() + grace_seconds)
