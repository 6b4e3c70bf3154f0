"""Which samples of a global batch each rank takes, and what its loss counts for. Pure."""

from __future__ import annotations

from typing import NamedTuple


class Part(NamedTuple):
    """The samples of one forward pass, as places in their global batch."""

    places: range
    weight: float
    """Turns the mean loss over them into their due, given that gradients are averaged over ranks."""


WHOLE = [Part(range(1), 1.0)]
"""The parts of a batch that the script's own loader has formed."""


def global_batches(start: int, samples: int, global_batch: int, *, drop_last: bool) -> range:
    """Return where each one that is left begins."""
    return range(start, samples - global_batch + 1 if drop_last else samples, global_batch)


def parts_of(samples: int, rank: int, world_size: int, micro_batch: int | None) -> list[Part]:
    """Return a rank's parts of a batch: equally many for all and none empty, as a pass may be a collective.

    Where the samples do not go round, a part repeats the batch's first with a weight of zero.
    """
    batch = range(samples)
    count = -(-samples // (world_size * micro_batch)) if micro_batch else 1
    share = batch[rank::world_size]
    pieces = (share[index::count] for index in range(count))
    return [Part(piece or batch[:1], len(piece) * world_size / samples) for piece in pieces]
