"""Tell training steps from optimizer steps, of which a GAN or a script with Muon and AdamW takes several."""

from __future__ import annotations

import weakref
from typing import Callable


class StepDetector:
    """Follows one optimizer: the first, until it is gone or another steps twice without it."""

    def __init__(self) -> None:
        self._followed: Callable[[], object] = lambda: None
        self._others: set[int] = set()

    def ends_step(self, optimizer: object) -> bool:
        """Return whether this optimizer's step, which has just ended, counts as a training step."""
        followed = self._followed()
        if followed is not optimizer:
            if followed is not None and id(optimizer) not in self._others:
                self._others.add(id(optimizer))
                return False
            self._followed = weakref.ref(optimizer)
        self._others.clear()
        return True
