"""When a periodic save is due, the same on all ranks, for a loop that has no thread to agree in."""

from __future__ import annotations

import math
import time
from datetime import timedelta

from torchrelay.train.runtime.arguments import steps_and_seconds
from torchrelay.train.runtime.ranks import RankGroup

_MAX_STEPS_BETWEEN_CHECKS = 50


class SaveSchedule:
    """By time, the ranks ask rank 0's clock, which also says after how many steps to ask again."""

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
