"""Where a training is in its loops. It is the same on every rank, and at every world size."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torchrelay.protocol.checkpoints import Manifest

END = "end"
"""The `place` of the final checkpoint."""
BEFORE_LOOPS = "+"
"""The `place` of a `save()` before any loop."""


@dataclass
class Position:
    step: int = 0
    """How many steps are done."""
    epoch: int = 0
    samples: dict[str, list[Any]] = field(default_factory=dict)
    """For each `batches` loop, its reader's position and length, which are equal once it has ended.

    `3.0` is the first loop of epoch 3, and `0` the first outside epochs. An unknown length is None.
    """
    left: list[str] = field(default_factory=list)
    """The `epochs` and `steps` loops that were left by `break`, named alike: `3.steps(100)/0`."""
    place: str = field(default="", compare=False)
    """The loop that the last boundary was in, with a `+` for a `save()` straight after it."""
    finished: dict[str, int] | None = None
    """Set when the Session ends normally, to the totals that `epochs` and `steps` were given.

    A loop that was left early then stays finished, unless it is given a higher total.
    """
    has_order_tables: bool = False
    """Whether the training began with format 1, whose order of a large dataset it keeps."""

    @classmethod
    def of(cls, manifest: Manifest) -> Position:
        position: dict[str, Any] = {"has_order_tables": manifest.format == 1, **manifest.position}
        return cls(**position)

    def has_finished(self, loop: str, kind: str, total: int) -> bool:
        return loop in self.left or (self.finished is not None and total <= self.finished.get(kind, 0))

    def advance_to(self, step: int) -> None:
        if step != self.step:
            self.step, self.finished = step, None

    def end_epoch(self) -> None:
        self.samples = {loop: count for loop, count in self.samples.items() if not is_in_epoch(loop)}
        self.left = [loop for loop in self.left if not is_in_epoch(loop)]
        self.epoch += 1
        self.finished = None


def is_in_epoch(loop: str) -> bool:
    return "." in loop
