"""Tell training steps from optimizer steps, of which a GAN or a script with Muon and AdamW takes several."""

from __future__ import annotations

import weakref
from typing import Callable

_LONGEST_CYCLE = 16


class StepDetector:
    """Follows one optimizer: the first, until it is gone or another steps twice without it."""

    def __init__(self) -> None:
        self._followed: Callable[[], object] = lambda: None
        self._others: set[int] = set()
        self._steps_alone = _LONGEST_CYCLE

    @property
    def ends_cycle(self) -> bool:
        """Whether the last step is the first since the other optimizers had their turn, or they have none.

        A GAN's critic may take five steps to its generator's one. Only such whole cycles have equal work.
        """
        return not 0 < self._steps_alone < _LONGEST_CYCLE

    def ends_step(self, optimizer: object) -> bool:
        """Return whether this optimizer's step, which has just ended, counts as a training step."""
        followed = self._followed()
        if followed is not optimizer:
            if followed is not None and id(optimizer) not in self._others:
                self._others.add(id(optimizer))
                return False
            self._followed = weakref.ref(optimizer)
        self._steps_alone = 0 if self._others else self._steps_alone + 1
        self._others.clear()
        return True
