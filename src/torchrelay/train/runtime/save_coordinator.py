"""How the ranks pick one place to save at, with no collective in a step.

All ranks pass the same boundaries, the places between steps, in the same order. Each has a thread that
sleeps on a key in the store, and any rank opens a round by setting that key. Each thread then offers the
first boundary that its rank has not passed, and holds the rank there until the highest offer is known.
Only the threads talk, so a rank that is already inside the next step's collective delays no one's answer.

The same thread then does the save's slow part. So saves never overlap, and need no second group.
"""

from __future__ import annotations

import atexit
import math
import os
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Callable, NamedTuple

from torch._C._distributed_c10d import Store

from torchrelay.train.errors import PeerExited, SessionError
from torchrelay.train.runtime.config import steps_and_seconds
from torchrelay.train.runtime.ranks import RankGroup
from torchrelay.train.runtime.reporting import report_saved
from torchrelay.train.runtime.sigterm import EXIT_CODE, SigtermHandler, leave_signals_to_main_thread
from torchrelay.train.storage.remote import redacted

_LONGEST_WAIT = timedelta(days=7)  # The store counts its timeout in 32 bits of milliseconds.
_JOIN_SECONDS = 2

_MAX_STEPS_BETWEEN_CHECKS = 50


class SaveDecision(NamedTuple):
    """One rank's offer of a boundary to save at, or the combination of all offers."""

    boundary: int
    exited_rank: int | None
    """A rank that has left its loop for good, without a save."""


def combine_offers(offers: list[SaveDecision]) -> SaveDecision:
    return SaveDecision(
        max(offer.boundary for offer in offers),
        next((offer.exited_rank for offer in offers if offer.exited_rank is not None), None),
    )


class SaveCoordinator:
    def __init__(
        self, ranks: RankGroup, sigterm: SigtermHandler, interval: float = math.inf, passed: float = 0
    ) -> None:
        """Rank 0's clock opens a round `interval` seconds after the last, once that one's work is done.

        Of the first interval, `passed` seconds are over already.
        """
        self._ranks = ranks
        self._sigterm = sigterm
        self._interval = interval if ranks.rank == 0 else math.inf
        self._changed = threading.Condition()
        self._round = 0
        self._due_at = time.monotonic() + self._interval - passed
        self._next_boundary = 0
        self._deciding = False
        self._decision: SaveDecision | None = None
        self._work: tuple[Callable[[], None], bool] | None = None
        self._is_working = self._exiting = False
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="torchrelay-saves", daemon=True)
        self._thread.start()
        sigterm.on_receipt = self._open_round

    def reach(self, *, save: bool = False, last: bool = False, may_train_on: bool = False) -> bool:
        """Pass a boundary. True means that all ranks have agreed to save here, and must `submit`.

        `save` insists on a decision here, as does `last`, and every rank must do the same. After SIGTERM a
        rank waits for one too, unless a save is being written and it `may_train_on`.
        """
        with self._changed:
            while self._decision is None and self._failure is None:
                if not self._deciding:
                    is_urgent = self._sigterm.received and not (may_train_on and self._is_working)
                    if not (save or last or is_urgent):
                        break
                    self._open_round()
                self._changed.wait()
            if self._failure:
                raise self._failure
            boundary, decision = self._next_boundary, self._decision
            self._next_boundary += 1
            if decision is None:
                if time.monotonic() >= self._due_at:
                    self._due_at = math.inf
                    self._open_round()
                return False
            if decision.boundary > boundary and not last:
                return False
            if decision.exited_rank is not None:
                raise PeerExited(f"rank {decision.exited_rank} stopped training")
            if decision.boundary > boundary:
                raise SessionError(f"rank {self._ranks.rank} left the Session while others took more steps")
            self._decision = None
            return True

    def submit(self, work: Callable[[], None], *, last: bool) -> None:
        """Have the thread do `work`, which may use the ranks. An error comes out at a later boundary.

        The `last` work is waited for, and ends the thread.
        """
        with self._changed:
            self._work, self._is_working = (work, last), True
            self._changed.notify_all()
        if last:
            self._thread.join()
            if self._failure:
                raise self._failure

    def close(self) -> None:
        """End the thread, which could otherwise abort the interpreter by waking as that shuts down."""
        if self._thread.is_alive():
            with self._changed:
                self._exiting = True
                self._changed.notify_all()
            self._open_round()
            self._thread.join(_JOIN_SECONDS)
        if not self._thread.is_alive():
            self._ranks.close()

    def _open_round(self) -> None:
        """Start a round. It takes no lock, since the signal handler calls it. The thread reports errors."""
        with suppress(RuntimeError):
            self._ranks.store.set(f"round/{self._round}", "")

    def _run(self) -> None:
        leave_signals_to_main_thread()
        try:
            # Connecting can take seconds of DNS look-ups, which the first step need not wait for.
            store = self._ranks.store_to_wait_on()
            while self._run_round(store):
                pass
        except BaseException as error:
            if isinstance(error, SessionError):  # Every rank has it, so every rank is leaving.
                self._ranks.exit_barrier()
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _run_round(self, store: Store) -> bool:
        """Take part in one round, and return whether there may be another."""
        _wait_for(store, f"round/{self._round}")
        with self._changed:
            self._round += 1
            self._deciding, self._due_at = True, math.inf
            exited_rank = self._ranks.rank if self._exiting else None
            offer = SaveDecision(self._next_boundary, exited_rank)
        decision = self._ranks.gather_and_broadcast(lambda: offer, combine_offers)
        with self._changed:
            self._deciding, self._decision = False, decision
            self._changed.notify_all()
        if decision.exited_rank is not None:
            self._ranks.exit_barrier()
            return False
        with self._changed:
            self._changed.wait_for(lambda: self._work or self._exiting)
            if self._work is None:
                return False
            (work, last), self._work = self._work, None
        began = time.monotonic()
        work()
        self._is_working = False
        if last:
            self._ranks.exit_barrier()
        self._due_at = began + self._interval
        return not last


def _wait_for(store: Store, key: str) -> None:
    while True:
        began = time.monotonic()
        try:
            return store.wait([key], _LONGEST_WAIT)
        except RuntimeError:
            if time.monotonic() - began < _LONGEST_WAIT.total_seconds() - 60:
                raise


class _Requests:
    current: _Requests | None = None

    def __init__(self) -> None:
        self.sigterm = SigtermHandler()
        try:
            self.ranks = RankGroup()
        except BaseException:
            self.sigterm.restore()
            raise
        self.coordinator = SaveCoordinator(self.ranks, self.sigterm)
        self.pending = False
        self._process = os.getpid()
        atexit.register(self._close)

    def _close(self) -> None:
        if os.getpid() == self._process:
            self.coordinator.close()


def save_requested() -> bool:
    """Return whether to save now, and then call `saved`.

    Every rank must ask at the same places between steps. It turns true at the same call on all ranks, after
    any of them has had SIGTERM. The first call takes that signal over for the rest of the process's life.
    """
    requests = _Requests.current = _Requests.current or _Requests()
    if not requests.pending:
        requests.pending = requests.coordinator.reach()
    return requests.pending


def saved(step: int, place: str | os.PathLike[str] | None = None) -> None:
    """Report a complete checkpoint. If it was requested, wait for all ranks and raise SystemExit(143).

    `place` is its path or URL, for `torchrelay get` to show. A URL's login and query are left out.
    """
    requests, location = _Requests.current, redacted(place or "")
    if requests is None or not requests.pending:
        report_saved(step, location)
        return
    requests.coordinator.submit(lambda: requests.ranks.run_on_all(lambda: None), last=True)
    report_saved(step, location)
    raise SystemExit(EXIT_CODE)


class SaveSchedule:
    """Decides when a periodic save is due, alike on all ranks.

    For a duration, the ranks ask rank 0's clock, which also says after how many steps to ask again.
    """

    def __init__(self, save_every: str | timedelta | int | None) -> None:
        self._steps, self._seconds = steps_and_seconds(save_every)
        self.restart(0)

    def restart(self, step: int, unsaved_seconds: float = 0) -> None:
        self._saved_step, self._next_check = step, step + 1
        self._saved_at = time.monotonic() - unsaved_seconds

    @property
    def unsaved_seconds(self) -> float:
        return time.monotonic() - self._saved_at

    def is_due(self, step: int, ranks: RankGroup) -> bool:
        if self._steps:
            return step // self._steps > self._saved_step // self._steps
        if self._seconds == math.inf or step < self._next_check:
            return False
        self._next_check = step + ranks.run_on_rank0(lambda: self._steps_to_wait(step))
        return self._next_check == step

    def _steps_to_wait(self, step: int) -> int:
        passed = self.unsaved_seconds
        if passed >= self._seconds:
            return 0
        steps_left = (self._seconds - passed) * (step - self._saved_step) / max(passed, 1e-9)
        return max(1, min(int(steps_left / 2), _MAX_STEPS_BETWEEN_CHECKS))
