"""When a loop that writes its own checkpoints should save: on SIGTERM, and on a schedule."""

from __future__ import annotations

import atexit
import math
import os
import time
from datetime import timedelta

from torchrelay.train.runtime.arguments import steps_and_seconds
from torchrelay.train.runtime.ranks import RankGroup
from torchrelay.train.runtime.reporting import report_saved
from torchrelay.train.runtime.save_coordinator import SaveCoordinator
from torchrelay.train.runtime.sigterm import EXIT_CODE, SigtermHandler
from torchrelay.train.storage.remote import redacted

_MAX_STEPS_BETWEEN_CHECKS = 50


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
    """Return whether to save now, and then call `saved`. Every rank must ask at the same places between
    steps.

    It turns true at the same call on all ranks, after any of them has had SIGTERM. The first call takes
    that signal over for the rest of the process's life.
    """
    requests = _Requests.current = _Requests.current or _Requests()
    if not requests.pending:
        requests.pending = requests.coordinator.reach() is not None
    return requests.pending


def saved(step: int, place: str | os.PathLike[str] | None = None) -> None:
    """Report a complete checkpoint. If it was requested, wait for all ranks and raise SystemExit(143).

    `place` is its path or URL, for `torchrelay get` to show. A URL's login and query are left out.
    """
    requests, location = _Requests.current, redacted(place or "")
    if requests is None or not requests.pending:
        report_saved(step, location)
        return
    requests.coordinator.finish(lambda: requests.ranks.run_on_all(lambda: None))
    report_saved(step, location)
    raise SystemExit(EXIT_CODE)


class SaveSchedule:
    """Decides when a periodic save is due, alike on all ranks.

    For a duration, the ranks ask rank 0's clock, which also says after how many steps to ask again.
    """

    def __init__(self, save_every: str | timedelta | int | None) -> None:
        self._steps, self._seconds = steps_and_seconds(save_every)
        self.restart(0)

    def restart(self, step: int) -> None:
        self._saved_step, self._saved_at, self._next_check = step, time.monotonic(), step + 1

    def is_due(self, step: int, ranks: RankGroup) -> bool:
        if self._steps:
            return step // self._steps > self._saved_step // self._steps
        if self._seconds == math.inf or step < self._next_check:
            return False
        self._next_check = step + ranks.run_on_rank0(lambda: self._steps_to_wait(step))
        return self._next_check == step

    def _steps_to_wait(self, step: int) -> int:
        passed = time.monotonic() - self._saved_at
        if passed >= self._seconds:
            return 0
        steps_left = (self._seconds - passed) * (step - self._saved_step) / max(passed, 1e-9)
        return max(1, min(int(steps_left / 2), _MAX_STEPS_BETWEEN_CHECKS))
