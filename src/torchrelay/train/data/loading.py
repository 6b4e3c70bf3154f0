"""A DataLoader that yields this rank's parts of each global batch, from any place in an epoch."""

from __future__ import annotations

import multiprocessing
import os
from contextlib import nullcontext
from functools import partial
from typing import Any, Callable, Iterator

import torch
from torch.utils.data import DataLoader, IterableDataset

from torchrelay.train.data.shares import Part, global_batches, parts_of
from torchrelay.train.runtime.rng import derive_seed
from torchrelay.train.runtime.sigterm import blocked_for_spawned_workers, shield_from_all_but

_OURS_TO_SET = ("batch_size", "sampler", "batch_sampler", "generator", "in_order")


class Loader:
    def __init__(
        self,
        dataset: Any,
        rank: int,
        world_size: int,
        *,
        global_batch: int,
        micro_batch: int | None,
        shuffle: bool,
        drop_last: bool,
        **options: Any,
    ) -> None:
        if isinstance(dataset, (IterableDataset, DataLoader)) or not hasattr(dataset, "__len__"):
            raise TypeError("batches needs a dataset with a length and indexes: for a stream, use steps")
        for option in _OURS_TO_SET:
            if option in options:
                raise TypeError(f"batches takes no {option}: it orders the samples and shares them out")
        for name, size in (("global_batch", global_batch), ("micro_batch", micro_batch)):
            if (size is not None or name == "global_batch") and not (isinstance(size, int) and size > 0):
                raise ValueError(f"{name}={size!r} is not a positive whole number")
        self.dataset = dataset
        self._rank, self._world_size = rank, world_size
        self._global_batch, self._micro_batch = global_batch, micro_batch
        self._shuffle, self._drop_last = shuffle, drop_last
        self._generator = torch.Generator()  # Without one, a DataLoader draws from the global generator.
        self._sampler = _Sampler()
        options["worker_init_fn"] = partial(_start_worker, os.getpid(), options.get("worker_init_fn"))
        self._loader = DataLoader(dataset, batch_sampler=self._sampler, generator=self._generator, **options)

    def read(self, start: int, seed: int) -> Iterator[tuple[int, list[Part], Iterator[Any]]]:
        """For each global batch from sample `start` on: its end, its parts, and where their data comes."""
        samples = len(self.dataset)
        beginnings = global_batches(start, samples, self._global_batch, drop_last=self._drop_last)
        if not beginnings:
            return
        order = None
        if self._shuffle:
            order = torch.randperm(samples, generator=self._generator.manual_seed(seed), device="cpu")
        self._generator.manual_seed(derive_seed(seed, start, self._rank))
        size = self._global_batch
        parts = {
            count: parts_of(count, self._rank, self._world_size, self._micro_batch)
            for count in (size, min(size, samples - beginnings[-1]))
        }

        def indexes() -> Iterator[list[int]]:
            for beginning in beginnings:
                for places, _ in parts[min(size, samples - beginning)]:
                    chosen = slice(beginning + places.start, beginning + places.stop, places.step)
                    yield list(range(samples)[chosen]) if order is None else order[chosen].tolist()

        # Workers run ahead, so what the sampler has issued tells nothing about what is consumed.
        self._sampler.indexes = indexes
        with blocked_for_spawned_workers() if self._spawns_workers() else nullcontext():
            data = iter(self._loader)
        for beginning in beginnings:
            end = samples if beginning == beginnings[-1] else beginning + size  # With what is dropped.
            yield end, parts[min(size, samples - beginning)], data

    def _spawns_workers(self) -> bool:
        context = self._loader.multiprocessing_context or multiprocessing
        return self._loader.num_workers > 0 and context.get_start_method() == "spawn"


class _Sampler:
    """Can be pointed at another epoch, so that persistent workers last."""

    indexes: Callable[[], Iterator[list[int]]]

    def __iter__(self) -> Iterator[list[int]]:
        return self.indexes()


def _start_worker(rank_process: int, then: Callable[[int], None] | None, worker: int) -> None:
    shield_from_all_but(rank_process)  # A forked worker has done this already.
    if then:
        then(worker)
