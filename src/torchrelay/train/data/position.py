"""Where a training is in its loops. It is the same on every rank, and at every world size."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Position:
    step: int = 0
    """How many are done."""
    epoch: int = 0
    samples: dict[str, list[int]] = field(default_factory=dict)
    """How many each `batches` loop has consumed, and of how many.

    `3.0` is the first loop of epoch 3, and `0` the first outside epochs.
    """
    left: list[str] = field(default_factory=list)
    """The `epochs` and `steps` loops that were left by `break`, named alike: `3.steps(100)/0`."""
    place: str = field(default="", compare=False)
    """The loop that the last boundary was in, and a `+` for each `save()` since."""
    finished: dict[str, int] | None = None
    """Set when the Session ends normally, to the totals that `epochs` and `steps` were given.

    A loop that was left early then stays finished, unless it is given a higher total.
    """

    def has_finished(self, loop: str, kind: str, total: int) -> bool:
        return loop in self.left or (self.finished is not None and total <= self.finished.get(kind, 0))

    def end_step(self) -> None:
        self.step += 1
        self.finished = None

    def end_epoch(self) -> None:
        self.samples = {loop: count for loop, count in self.samples.items() if "." not in loop}
        self.left = [loop for loop in self.left if "." not in loop]
        self.epoch += 1
        self.finished = None
