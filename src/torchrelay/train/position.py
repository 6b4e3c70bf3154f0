"""Where a training is in its loops. It is the same on every rank, and at every world size."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Position:
    step: int = 0
    """How many are done."""
    epoch: int = 0
    samples: dict[str, int] = field(default_factory=dict)
    """How many each `batches` loop has consumed: `3.0` is the first loop of epoch 3, `0` outside epochs."""
    finished: dict[str, int] | None = None
    """Set when the Session ends normally, to the totals that `epochs` and `steps` were given.

    A loop that was left early then stays finished, unless it is given a higher total.
    """

    def has_finished(self, loop: str, total: int) -> bool:
        return self.finished is not None and total <= self.finished.get(loop, 0)

    def end_step(self) -> None:
        self.step += 1
        self.finished = None

    def end_epoch(self) -> None:
        self.samples = {loop: count for loop, count in self.samples.items() if "." not in loop}
        self.epoch += 1
        self.finished = None
