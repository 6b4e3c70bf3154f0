"""Readers of a map-style dataset, and its shuffled order. They skip what is done without loading it."""

from __future__ import annotations

import copy
import os
from contextlib import nullcontext
from functools import partial
from itertools import count, islice, tee
from typing import Any, Callable, Generator, Iterable, Iterator

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    get_worker_info,
)

from torchrelay.train.data.attributes import generators_in
from torchrelay.train.data.reader import (
    BatchReader,
    ReaderBatch,
    not_reproducible,
    start_loader,
    start_worker,
)
from torchrelay.train.data.sharding import WHOLE, BatchSharding, MicroBatch, global_batches
from torchrelay.train.runtime.digests import sample_digest
from torchrelay.train.runtime.rng import all_seeds, derive_seed, seed_generator, seed_globally, seeded

_PLACES_AT_ONCE = 16384
_TORCH_SAMPLERS = (DistributedSampler, RandomSampler, SequentialSampler)

_worker_generators: list[Any] = []
LARGEST_TABLE = 1 << 20
"""The largest permutation that is held in memory. Checkpoints depend on this and the next three."""
_ROUNDS = 8
_MULTIPLIER = 0x45D9F3B  # Odd, and small enough that no product overflows.
_LOW_32_BITS = 0xFFFFFFFF


class DatasetReader(BatchReader):
    """Orders a dataset's samples itself. Its positions count samples, so the global batch may change."""

    def __init__(
        self,
        loader: DataLoader[Any],
        sharding: BatchSharding,
        global_batch: int,
        *,
        shuffle: bool,
        drop_last: bool,
        as_table: bool,
    ) -> None:
        self._fetcher, self._sharding, self._global_batch = Fetcher(loader), sharding, global_batch
        self._shuffle, self._drop_last, self._as_table = shuffle, drop_last, as_table
        self._dataset: Any = loader.dataset

    @property
    def length(self) -> int:
        return len(self._dataset)

    def batches_from(self, start: int) -> int:
        return len(global_batches(start, self.length, self._global_batch, drop_last=self._drop_last))

    def read(self, start: int, seed: int, saved: dict[str, Any] | None) -> Generator[ReaderBatch]:
        samples, size = self.length, self._global_batch
        if start and saved and saved["shuffle"] != self._shuffle:
            raise not_reproducible("shuffle has changed")
        subset = self._fetcher.identify_subset(saved if start else None)
        beginnings = global_batches(start, samples, size, drop_last=self._drop_last)
        if not beginnings:
            return
        order = Permutation(samples, seed, as_table=self._as_table) if self._shuffle else None
        parts = {each: self._sharding.parts_of(each) for each in (size, min(size, samples - beginnings[-1]))}
        seed = derive_seed(seed, self._sharding.rank)

        def indexes() -> Iterator[tuple[int, list[int]]]:
            at_once = max(1, _PLACES_AT_ONCE // sum(len(part.places) for part in parts[size]))
            for first in range(0, len(beginnings), at_once):
                ranges = [
                    range(beginning + places.start, beginning + places.stop, places.step)
                    for beginning in beginnings[first : first + at_once]
                    for places, _ in parts[min(size, samples - beginning)]
                ]
                flat = [place for each in ranges for place in each]
                chosen = iter(flat if order is None else order[torch.tensor(flat, device="cpu")].tolist())
                for each in ranges:
                    yield seed + each.start, list(islice(chosen, len(each)))

        data, state = self._fetcher.fetch(indexes()), {"shuffle": self._shuffle, "subset": subset}
        for beginning in beginnings:
            yield ReaderBatch(beginning, parts[min(size, samples - beginning)], data, state)


class SamplerReader(BatchReader):
    """Takes the order from the script's sampler. Its positions count batches.

    With `sharding`, each batch is global and is shared out. Without, it is this rank's own.
    """

    def __init__(
        self, loader: DataLoader[Any], batch_sampler: Iterable[Any], sharding: BatchSharding | None
    ) -> None:
        self._fetcher, self.source, self._sharding = Fetcher(loader), batch_sampler, sharding
        self.is_rank_local = sharding is None

    def batches_from(self, start: int) -> int | None:
        # A script's own sampler may go through a whole pass, or draw random numbers, to tell its length.
        has_length = type(self.source) is BatchSampler and type(self.source.sampler) in _TORCH_SAMPLERS
        return len(self.source) - start if has_length else None

    def read(self, start: int, seed: int, saved: dict[str, Any] | None) -> Generator[ReaderBatch]:
        seeds, subset = self.seeds_for(seed, saved), self._fetcher.identify_subset(saved if start else None)
        seed = derive_seed(seeds["torch"], self._sharding.rank if self._sharding else 0)
        ours, fetchers = tee(islice(enumerate(self._sample(seeds)), start, None))

        def indexes() -> Iterator[tuple[int, list[Any]]]:
            for number, batch in fetchers:
                for piece, (places, _) in enumerate(self._parts(batch) if self._sharding else ()):
                    yield derive_seed(seed, number, piece), [batch[place] for place in places]
                if not self._sharding:
                    yield derive_seed(seed, number), batch

        data = None
        for number, batch in ours:
            state = {"seeds": seeds, "digest": sample_digest(batch), "subset": subset}
            if data is None:
                if start and saved and saved["digest"] != state["digest"]:
                    break
                data = self._fetcher.fetch(indexes())
            yield ReaderBatch(number, self._parts(batch), data, state)
        if start and data is None:
            raise not_reproducible("its sampler gives other indexes there")

    def _parts(self, batch: list[Any]) -> list[MicroBatch]:
        return self._sharding.parts_of(len(batch)) if self._sharding else WHOLE

    def _sample(self, seeds: dict[str, int]) -> Iterator[list[Any]]:
        with seeded(seeds, -1):
            batches = iter(self.source)
        # torch's own samplers draw at their start alone, which spares every later step the seeding.
        is_torchs = type(self.source) is BatchSampler and type(self.source.sampler) in _TORCH_SAMPLERS
        for number in count():
            with nullcontext() if number and is_torchs else seeded(seeds, number):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch.tolist() if isinstance(batch, torch.Tensor) else list(batch)


class Fetcher:
    """A copy of a DataLoader that loads the indexes it is given. Each list comes with a seed.

    The seed is for the workers' global generators and for any that the dataset holds, so that a sample's
    random augmentation does not depend on where the epoch was resumed.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self._lists = copy.copy(loader), _EpochBatchSampler()
        self._generators = [] if loader.num_workers else generators_in(loader.dataset)
        vars(self._loader).update(  # Past DataLoader's guard.
            batch_sampler=self._lists,
            generator=torch.Generator(),  # Without one, it draws from the global generator.
            worker_init_fn=partial(_start_worker, os.getpid(), loader.worker_init_fn),
            in_order=True,
            _iterator=None,
        )

    def identify_subset(self, saved: dict[str, Any] | None) -> list[int]:
        """Return a digest of a `Subset`'s indexes, and refuse others than `saved` has."""
        dataset: Any = self._loader.dataset
        digests: list[int] = []
        while isinstance(dataset, Subset):
            digests.append(sample_digest(dataset.indices))
            dataset = dataset.dataset
        if saved and saved.get("subset", digests) != digests:
            raise not_reproducible("its Subset has other samples, as after a random_split with no seed")
        return digests

    def fetch(self, indexes: Iterator[tuple[int, list[Any]]]) -> Iterator[Any]:
        self._lists.lists = (self._with_seed(*each) for each in indexes)
        return start_loader(self._loader)

    def _with_seed(self, seed: int, indexes: list[Any]) -> list[Any]:
        if self._loader.num_workers:
            return _WorkerSeedingIndexes(indexes, seed)
        _seed_all(self._generators, seed)
        return indexes


class _EpochBatchSampler:
    """A batch sampler that can be pointed at another epoch, so that persistent workers last."""

    lists: Iterator[list[Any]]

    def __iter__(self) -> Iterator[list[Any]]:
        return self.lists


class _WorkerSeedingIndexes(list):  # type: ignore[type-arg]
    """Seeds the worker that unpickles it, which a worker does just before it loads those indexes.

    Wrapping the dataset instead would hide it from `get_worker_info`.
    """

    def __init__(self, indexes: list[Any], seed: int) -> None:
        super().__init__(indexes)
        self._seed = seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (list(self), self._seed)


def _seed_worker(indexes: list[Any], seed: int) -> list[Any]:
    seed_globally(all_seeds(seed))
    _seed_all(_worker_generators, seed)
    return indexes


def _seed_all(generators: list[Any], seed: int) -> None:
    for number, generator in enumerate(generators):
        seed_generator(generator, derive_seed(seed, number))


def _start_worker(rank_process: int, then: Callable[[int], None] | None, worker: int) -> None:
    start_worker(rank_process, then, worker)
    _worker_generators[:] = generators_in(getattr(get_worker_info(), "dataset", None))


class Permutation:
    """A seeded permutation of `range(size)`. A large one is a Feistel network, and takes no memory.

    `as_table` holds it whole at any size, as trainings that began with format 1 did.
    """

    def __init__(self, size: int, seed: int, *, as_table: bool = False) -> None:
        self._size, self._table = size, None
        if as_table or size <= LARGEST_TABLE:
            self._table = torch.randperm(size, generator=torch.Generator().manual_seed(seed), device="cpu")
        self._half_bits = ((size - 1).bit_length() + 1) // 2
        self._keys = [derive_seed(seed, index) & _LOW_32_BITS for index in range(_ROUNDS)]

    def __getitem__(self, places: torch.Tensor) -> torch.Tensor:
        if self._table is not None:
            return self._table[places]
        indexes = self._encrypt(places)
        # The network permutes up to four times as many numbers. Those out of range go through it again.
        while len(outside := (indexes >= self._size).nonzero().flatten()):
            indexes[outside] = self._encrypt(indexes[outside])
        return indexes

    def _encrypt(self, numbers: torch.Tensor) -> torch.Tensor:
        mask = (1 << self._half_bits) - 1
        left, right = numbers >> self._half_bits, numbers & mask
        for key in self._keys:
            mixed = right ^ key
            for _ in range(2):
                mixed = (mixed ^ (mixed >> 16)) * _MULTIPLIER & _LOW_32_BITS
            left, right = right, left ^ ((mixed ^ (mixed >> 16)) & mask)
        return left << self._half_bits | right
