"""Batch samplers for the frameworks' loaders, and how one step's samples are split at any number of ranks."""

from __future__ import annotations

from itertools import cycle, islice
from math import ceil
from typing import Any, Iterator, NamedTuple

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


class GlobalBatches:
    """One rank's pieces. Step N has the same samples, and an epoch as many steps, under every split."""

    def __init__(self, sampler: Any, split: Split, rank: int, *, drop_last: bool) -> None:
        # Accelerate looks for these three.
        self.sampler, self.batch_size, self.drop_last = sampler, split.piece, drop_last
        self._split, self._rank = split, rank

    def __len__(self) -> int:
        steps, rest = divmod(len(self.sampler), self._split.global_batch)
        return steps * self._split.accumulation + (0 if self.drop_last else self._split.pieces_for(rest))

    def __iter__(self) -> Iterator[list[Any]]:
        split, indices = self._split, iter(self.sampler)
        while batch := list(islice(indices, split.global_batch)):
            if self.drop_last and len(batch) < split.global_batch:
                return
            count = split.pieces_for(len(batch)) * split.ranks
            batch = list(islice(cycle(batch), max(count, len(batch))))  # DDP needs work on every rank.
            for number in range(self._rank, count, split.ranks):
                yield batch[number * len(batch) // count : (number + 1) * len(batch) // count]


class RestOfEpoch:
    """A batch sampler whose first pass leaves out the batches that are done, without loading them."""

    def __init__(self, batch_sampler: Any, done: int) -> None:
        self._batch_sampler, self._done = batch_sampler, done
        self.sampler = getattr(batch_sampler, "sampler", None)

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        done, self._done = self._done, 0
        yield from islice(self._batch_sampler, done, None)


def install(loader: Any, batch_sampler: GlobalBatches | RestOfEpoch) -> None:
    """In place, past DataLoader's guard: a subclass cannot be built again without knowing its arguments."""
    vars(loader).update(batch_sampler=batch_sampler, _iterator=None)
