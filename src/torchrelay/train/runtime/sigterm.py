"""Turn SIGTERM into a request to save, and keep it from a rank's DataLoader workers.

torchrun signals a rank's whole process group. A worker that died of that would fail the rank before it saved.
"""

from __future__ import annotations

import math
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any, Callable, Iterator

from torch.utils.data import get_worker_info

from torchrelay.protocol.variables import STOP_VARIABLE
from torchrelay.train.errors import SessionError

EXIT_CODE = 128 + signal.SIGTERM

_CAN_TELL_THE_SENDER = hasattr(signal, "sigwaitinfo")  # macOS cannot.


class _SignalShield:
    up = False
    fork = threading.local()


class SigtermHandler:
    """Catches the signal from its creation until `restore`. One at a time in a process."""

    _current: SigtermHandler | None = None
    _watching_forks = False

    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise SessionError("saving on request needs the main thread, where Python handles signals")
        if SigtermHandler._current:
            raise SessionError("a Session is open already, or save_requested() is in use: use one at a time")
        self.received = bool(os.environ.get(STOP_VARIABLE))
        self.received_at = math.inf
        self.on_receipt: Callable[[], None] = lambda: None
        self._previous: Any = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL
        SigtermHandler._current = self
        if not SigtermHandler._watching_forks:
            SigtermHandler._watching_forks = True
            os.register_at_fork(
                before=_before_fork,
                after_in_parent=_after_fork_in_parent,
                after_in_child=_after_fork_in_child,
            )

    def restore(self, *, exiting: bool = False) -> None:
        """Restore the previous handler, unless `exiting`: a late signal must not disturb the exit."""
        self.on_receipt = lambda: None
        if not exiting:
            signal.signal(signal.SIGTERM, self._previous)
        SigtermHandler._current = None

    def _handle(self, *_: object) -> None:
        self.received, self.received_at = True, min(self.received_at, time.monotonic())
        self.on_receipt()


def leave_signals_to_main_thread() -> None:
    """Block in this thread the signals whose handlers must wake the main one."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT, signal.SIGCHLD])


@contextmanager
def blocked_for_spawned_workers() -> Iterator[None]:
    """Block SIGTERM while workers are spawned. They inherit the mask, which protects their imports."""
    if not _CAN_TELL_THE_SENDER:
        yield
        return
    resource_tracker.ensure_running()  # Its start would lift the mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def shield_from_all_but(parent: int) -> None:
    """Ignore SIGTERM from now on, unless `parent` sends it, as multiprocessing does at exit."""
    if _CAN_TELL_THE_SENDER and not _SignalShield.up:
        _SignalShield.up = True
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # A mask outlasts torch's own handler.
        threading.Thread(
            target=_wait_for_sigterm, args=(parent,), name="torchrelay-sigterm", daemon=True
        ).start()


def _wait_for_sigterm(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    if get_worker_info():
        os._exit(0)  # As torch's own handler does: any other end is an error to the DataLoader.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.raise_signal(signal.SIGTERM)
    threading.Event().wait()  # If a handler let the process live, later signals come in by this thread.


def _before_fork() -> None:
    """Block the signal already, so that a worker is never open to it.

    Only for multiprocessing: any other fork may go on to exec a program, which would keep the mask.
    """
    caller = sys._getframe().f_back
    for_worker = caller is not None and caller.f_globals.get("__name__") == "multiprocessing.popen_fork"
    _SignalShield.fork.wanted = _CAN_TELL_THE_SENDER and for_worker and SigtermHandler._current is not None
    if _SignalShield.fork.wanted:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork_in_parent() -> None:
    if _SignalShield.fork.wanted:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _after_fork_in_child() -> None:
    if SigtermHandler._current:
        SigtermHandler._current.restore()
    if _SignalShield.fork.wanted:
        shield_from_all_but(os.getppid())
    elif _SignalShield.up:  # The mask is inherited, and the thread that listens is not.
        _SignalShield.up = False
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
