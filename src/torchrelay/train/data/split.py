"""How one step's samples are split at any number of ranks, for a framework with fixed accumulation. Pure."""

from __future__ import annotations

from math import ceil
from typing import NamedTuple

from torchrelay.train.data.shares import Part
from torchrelay.train.errors import SessionError


class Split(NamedTuple):
    global_batch: int
    ranks: int
    accumulation: int
    """How many pieces each rank takes in a step."""

    @classmethod
    def of(cls, global_batch: int, ranks: int, *, largest_piece: int) -> Split:
        """Pieces are equal whenever the ranks divide the batch, and never empty."""
        share, rest = divmod(global_batch, ranks)
        if not share:
            raise SessionError(
                f"a global batch of {global_batch} is too small for {ranks} ranks: use fewer workers"
            )
        if rest:
            return cls(global_batch, ranks, min(share, ceil((share + 1) / largest_piece)))
        piece = next(size for size in range(min(share, largest_piece), 0, -1) if share % size == 0)
        return cls(global_batch, ranks, share // piece)

    @property
    def is_even(self) -> bool:
        return self.global_batch % self.ranks == 0

    @property
    def piece(self) -> int:
        """The largest."""
        return ceil(self.global_batch / (self.ranks * self.accumulation))

    def pieces_for(self, samples: int) -> int:
        """For each rank, in a step that may be an epoch's short last one."""
        if samples == self.global_batch:
            return self.accumulation
        return min(self.accumulation, ceil(samples / (self.ranks * self.piece)))


class ContiguousSharding(NamedTuple):
    """One rank's share under a split. A reader takes it in place of a `StridedSharding`."""

    split: Split
    rank: int
    pads: bool = False
    """Whether a short batch has as many pieces as a full one."""

    def parts_of(self, samples: int) -> list[Part]:
        """Return this rank's pieces. DDP needs work on every rank, so an empty one repeats with no weight."""
        split = self.split
        filled = min(samples, split.pieces_for(samples) * split.ranks)
        count = (split.accumulation if self.pads else split.pieces_for(samples)) * split.ranks

        def places(number: int) -> range:
            return range(number * samples // filled, (number + 1) * samples // filled)

        return [
            Part(places(number), len(places(number)) * count / samples)
            if number < filled
            else Part(places(0), 0.0)
            for number in range(self.rank, count, split.ranks)
        ]
