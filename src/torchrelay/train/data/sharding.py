"""Divide a global batch among the ranks, and weight each part's loss so that every sample counts the same.

The schemes differ because each reproduces the batches of the framework that it serves.
"""

from __future__ import annotations

from functools import lru_cache
from math import ceil
from typing import NamedTuple, Protocol

from torchrelay.train.errors import SessionError


class MicroBatch(NamedTuple):
    """The samples of one forward pass, as positions in their global batch."""

    places: range
    weight: float
    """The factor for their mean loss, given that gradients are averaged over ranks."""


WHOLE = [MicroBatch(range(1), 1.0)]
"""The parts of a batch that the script's own loader has formed."""


def global_batches(start: int, samples: int, global_batch: int, *, drop_last: bool) -> range:
    """Return the start of each global batch that is left."""
    return range(start, samples - global_batch + 1 if drop_last else samples, global_batch)


class BatchSharding(Protocol):
    """Divides each global batch among the data-parallel ranks."""

    @property
    def rank(self) -> int: ...

    def parts_of(self, samples: int) -> list[MicroBatch]:
        """Return this rank's parts of a batch of that many samples.

        All ranks get equally many and none is empty, since a forward pass may be a collective. If there are
        too few samples, a part repeats some with a weight of zero.
        """


class StridedSharding(NamedTuple):
    """Gives each rank every `size`-th sample, as DistributedSampler does. For a Session and Lightning."""

    rank: int
    size: int
    micro_batch: int | None = None

    @lru_cache(maxsize=256)  # noqa: B019
    def parts_of(self, samples: int) -> list[MicroBatch]:
        batch = range(samples)
        count = -(-samples // (self.size * self.micro_batch)) if self.micro_batch else 1
        share = batch[self.rank :: self.size]
        pieces = (share[index::count] for index in range(count))
        return [MicroBatch(piece or batch[:1], len(piece) * self.size / samples) for piece in pieces]


class NoSharding(NamedTuple):
    """Leaves a batch whole, since it is already this rank's own. The rank still seeds the workers."""

    rank: int

    def parts_of(self, samples: int) -> list[MicroBatch]:
        return [MicroBatch(range(samples), 1.0)]


class BatchSplit(NamedTuple):
    """How a global batch divides into ranks and accumulation steps, for a trainer that fixes their number."""

    global_batch: int
    ranks: int
    accumulation: int
    """How many pieces each rank takes in a step."""

    @classmethod
    def of(cls, global_batch: int, ranks: int, *, largest_piece: int) -> BatchSplit:
        """Choose the accumulation. Pieces are equal whenever the ranks divide the batch, and never empty."""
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
        """The size of the largest piece."""
        return ceil(self.global_batch / (self.ranks * self.accumulation))

    def pieces_for(self, samples: int) -> int:
        """Return how many pieces each rank takes in a step, which may be an epoch's short last one."""
        if samples == self.global_batch:
            return self.accumulation
        return min(self.accumulation, ceil(samples / (self.ranks * self.piece)))


class ContiguousSharding(NamedTuple):
    """Deals runs of consecutive samples to the ranks in turn, as Accelerate does. For Hugging Face."""

    split: BatchSplit
    rank: int
    pads: bool = False
    """Whether a short batch has as many pieces as a full one."""

    def parts_of(self, samples: int) -> list[MicroBatch]:
        split = self.split
        filled = min(samples, split.pieces_for(samples) * split.ranks)
        count = (split.accumulation if self.pads else split.pieces_for(samples)) * split.ranks

        def places(number: int) -> range:
            return range(number * samples // filled, (number + 1) * samples // filled)

        return [
            MicroBatch(places(number), len(places(number)) * count / samples)
            if number < filled
            else MicroBatch(places(0), 0.0)
            for number in range(self.rank, count, split.ranks)
        ]
