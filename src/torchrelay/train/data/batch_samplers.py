"""A batch sampler for a framework's loader."""

from __future__ import annotations

from itertools import islice
from typing import Any, Iterator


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


def install(loader: Any, batch_sampler: RestOfEpoch) -> None:
    """In place, past DataLoader's guard: a subclass cannot be built again without knowing its arguments."""
    vars(loader).update(batch_sampler=batch_sampler, _iterator=None)
