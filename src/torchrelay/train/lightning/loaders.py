"""Stand-ins for the script's loader and batch sampler, which resume after any batch and at any size."""

from __future__ import annotations

import copy
from contextlib import ExitStack, closing, nullcontext
from typing import Any, Iterator, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from torchrelay.train.data.attributes import SourceHistory, has_state
from torchrelay.train.data.factory import only_loads_indexes
from torchrelay.train.data.indexed import SamplerReader
from torchrelay.train.data.reader import BatchReader, ReaderBatch
from torchrelay.train.data.sharding import NoSharding
from torchrelay.train.data.streams import LoaderReader
from torchrelay.train.lightning.internals import pl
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
    return only_loads_indexes(loader) and not has_state(loader)


def own_reader(loader: Any, rank: int) -> BatchReader:
    """Return the reader of a loader that forms this rank's batches itself."""
    if not is_indexed(loader):
        return LoaderReader(loader)
    reader = SamplerReader(loader, loader.batch_sampler, NoSharding(rank))
    reader.is_rank_local = True
    return reader


class ResumableLoader:
    """Wraps a loader. It is empty until `begin_epoch`, since Lightning iterates it before the restore.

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
        self.place = place._replace(history=self._history.state_dict())
        self._next = LoaderPosition(place.cycle + 1)
        seeds = {name: derive_seed(seed, place.cycle) for name, seed in self._seeds.items()}
        start, saved = place.done, {"seeds": seeds, "snapshot": None} if not place.done else None
        if place.last:
            start, saved = place.done - 1, place.last
        batches = self._reader.read(start, seeds["torch"], saved)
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


class BatchLayout(NamedTuple):
    """How a step's samples are divided."""

    ranks: int
    batch_size: int
    accumulation: int

    @property
    def batch(self) -> int:
        """The samples in one batch of every rank."""
        return self.ranks * self.batch_size

    @property
    def step(self) -> int:
        return self.batch * self.accumulation


def layout_to_use(
    kept: BatchLayout, before: BatchLayout, now: BatchLayout, *, is_new_run: bool
) -> BatchLayout:
    """Return the training's layout, which was `kept`, now that the script asks for `now` and not `before`."""
    if now.ranks == before.ranks:
        return kept if now == before else now
    if now.accumulation != kept.accumulation and now.step == kept.step:  # The script makes up for the size.
        return now
    rounding = max(each.ranks * max(each.batch_size, each.accumulation) for each in (before, now))
    if now.accumulation == before.accumulation:
        rounding = max(before.ranks, now.ranks) * now.accumulation
    follows_size = now[1:] == before[1:] or abs(now.step - before.step) < rounding
    return now if is_new_run and not follows_size else kept


def is_standard_shard(sampler: Any, rank: int, ranks: int) -> bool:
    """Return whether a sampler takes this rank's turns in one order, as Lightning's own do."""
    kinds = (DistributedSampler, pl.trainer.connectors.data_connector.DistributedSamplerWrapper)
    is_standard = any(type(sampler).__iter__ is each.__iter__ for each in kinds)
    return is_standard and (sampler.rank, sampler.num_replicas) == (rank, ranks)


class GlobalBatchSampler:
    """The batches of all ranks together. `sampler` is a standard shard, or else gives all the samples.

    A training keeps the global batches that the ranks which began it would have formed, padding included, and
    the present ranks share each one out. At the first size, every rank gets what Lightning would give it.
    """

    def __init__(self, sampler: Any, layout: BatchLayout, *, drop_last: bool) -> None:
        self.sampler, self.layout, self._drop_last = sampler, layout, drop_last
        self.done = 0
        """Samples to leave out of the batch that they end in, if the batch size changed in an epoch."""

    @property
    def samples(self) -> int:
        """How many an epoch has, with the padding."""
        if not isinstance(self.sampler, DistributedSampler):
            return len(self.sampler)
        whole, rest = divmod(len(self.sampler.dataset), self.layout.ranks)  # type: ignore[arg-type]
        return (whole + bool(rest and not self.sampler.drop_last)) * self.layout.ranks

    def __len__(self) -> int:
        whole, rest = divmod(self.samples, self.layout.batch)
        return whole + bool(rest and not self._drop_last)

    def __iter__(self) -> Iterator[list[Any]]:
        sampler = self.sampler
        if isinstance(sampler, DistributedSampler):
            sampler = copy.copy(sampler)
            vars(sampler).update(rank=0, num_replicas=1, num_samples=self.samples, total_size=self.samples)
        partial, done = divmod(self.done, self.layout.batch)
        for number, batch in enumerate(BatchSampler(sampler, self.layout.batch, self._drop_last)):
            yield batch[done:] if number == partial else batch
