"""`ResumableLoader`: stands in for one of the script's loaders, and can go on after any of its batches."""

from __future__ import annotations

from contextlib import ExitStack, closing, nullcontext
from typing import Any, Generator, Iterator, NamedTuple, cast

from torch.utils.data import DataLoader, IterableDataset

from torchrelay.train.data.attributes import has_state
from torchrelay.train.data.indexed import SamplerReader
from torchrelay.train.data.reader import BatchReader, ReaderBatch
from torchrelay.train.data.sharding import NoSharding
from torchrelay.train.data.sources import SourceHistory
from torchrelay.train.data.streams import LoaderReader
from torchrelay.train.runtime.rng import all_seeds, derive_seed, seeded


class LoaderPosition(NamedTuple):
    """Where a loader is in an epoch."""

    cycle: int = 0
    """The shorter of several loaders is read more than once."""
    done: int = 0
    last: dict[str, Any] | None = None
    """The reader's state of the last batch that is done. A resume reads it again, to verify the place."""
    history: dict[str, Any] | None = None


def is_indexed(loader: Any) -> bool:
    """Return whether a loader does no more than load the lists of indexes that its batch sampler gives."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and loader.batch_sampler is not None
        and not isinstance(loader.dataset, IterableDataset)
        and not has_state(loader)
    )


def own_reader(loader: Any, rank: int) -> BatchReader:
    """Return the reader of a loader that forms this rank's batches itself."""
    if not is_indexed(loader):
        return LoaderReader(loader)
    reader = SamplerReader(loader, loader.batch_sampler, NoSharding(rank))
    reader.is_rank_local = True
    return reader


class ResumableLoader:
    """Wraps a loader. It is empty until `begin_epoch`, since Lightning iterates it before anything is
    restored.

    `source` is the object whose attributes decide the order, and `sized` the one that has the length.
    """

    def __init__(self, loader: Any, reader: BatchReader, rank: int, *, source: Any, sized: Any) -> None:
        self.loader, self._reader, self._rank = loader, reader, rank
        self._source, self._sized = source, sized
        self._history, self._pass = SourceHistory(), ExitStack()
        self._next: LoaderPosition | None = None
        self.place, self.weight = LoaderPosition(), 1.0

    def __len__(self) -> int:
        return len(self._sized)

    def begin_epoch(self, seeds: dict[str, int], place: LoaderPosition) -> None:
        self._seeds, self._next = seeds, place
        if place.history:
            self._history = SourceHistory(place.history)

    def state_after_epoch(self) -> dict[str, Any]:
        """Return what the next epoch may depend on. A DataLoader's own state is of one pass only."""
        goes_on = has_state(self.loader) and not isinstance(self.loader, DataLoader)
        return {"history": self._history.state_dict(), "own": self.loader.state_dict() if goes_on else None}

    def load_state_after_epoch(self, state: dict[str, Any]) -> None:
        self._history = SourceHistory(state["history"])
        if state["own"] is not None:
            self.loader.load_state_dict(state["own"])

    def close(self) -> None:
        """End the epoch."""
        self._next = None
        self._pass.close()

    def __iter__(self) -> Iterator[Any]:
        place = self._next
        if place is None:
            return iter(())
        self._pass.close()
        self._pass.enter_context(self._history.one_pass(self._source))
        self.place, self._next = (
            place._replace(history=self._history.state_dict()),
            LoaderPosition(place.cycle + 1),
        )
        seeds = {name: derive_seed(seed, place.cycle) for name, seed in self._seeds.items()}
        start, saved = place.done, {"seeds": seeds, "snapshot": None} if not place.done else None
        if place.last:
            start, saved = place.done - 1, place.last
        batches = cast("Generator[ReaderBatch, None, None]", self._reader.read(start, seeds["torch"], saved))
        items = self._load(self._pass.enter_context(closing(batches)), seeds["torch"])
        if place.last:
            next(items, None)
        return items

    def _load(self, batches: Iterator[ReaderBatch], seed: int) -> Iterator[Any]:
        # Workers, and the reader of a stream, have seeds of their own for each batch already.
        needs_seeds = isinstance(self._reader, SamplerReader) and not self.loader.num_workers
        seeds = all_seeds(derive_seed(seed, self._rank))
        for batch in batches:
            with seeded(seeds, batch.position) if needs_seeds else nullcontext():
                item = next(batch.data)
            self.place = self.place._replace(done=batch.position + 1, last=batch.state)
            self.weight = batch.parts[0].weight
            yield item
