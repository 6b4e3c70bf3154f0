"""Readers of data that can only be iterated: a stream of samples, or a loader of the script's own.

A resume loads the source's own `state_dict` if it has one, and otherwise reads again from the start and
skips. Either way a digest of the next batch proves that it is back at the right place. The source runs under
seeds of its own for each batch, so that it draws the same numbers again.
"""

from __future__ import annotations

import os
import pickle
import time
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any, Callable, Generator, Iterator, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from torchrelay.train.data.attributes import has_state, read_attributes, write_attributes
from torchrelay.train.data.reader import (
    BatchReader,
    ReaderBatch,
    not_reproducible,
    start_loader,
    start_worker,
)
from torchrelay.train.data.sharding import WHOLE, BatchSharding
from torchrelay.train.errors import SessionError
from torchrelay.train.runtime.digests import sample_digest
from torchrelay.train.runtime.rng import derive_seed, seeded

_CHEAP_SECONDS = 0.001
_SNAPSHOT_BUDGET = 0.02
"""A `state_dict` that is not cheap is taken only so often that it costs this share of the time."""


class _SourceSnapshot(NamedTuple):
    """A source's `state_dict` from just before a chunk."""

    number: int
    pickled: bytes
    digest: int


class _Chunk(NamedTuple):
    number: int
    items: list[Any]
    digest: int
    snapshot: _SourceSnapshot | None
    is_verifiable: bool
    """False if the source gives other items each time, so that only its own state can be trusted."""


class _Chunks:
    """One pass over a source in chunks of `size` items, from chunk `start` on."""

    def __init__(self, source: Any, size: int, seeds: dict[str, int]) -> None:
        self._source, self._size, self._seeds = source, size, seeds
        self._has_state = has_state(source)
        self._next_snapshot_at = 0.0

    def read(self, start: int, snapshot: _SourceSnapshot | None) -> Iterator[_Chunk]:
        chunks, first, is_verifiable = self._rewind(snapshot)
        if first and first.number >= start:
            yield first._replace(snapshot=snapshot, is_verifiable=is_verifiable)
        for chunk in chunks:
            if chunk.number >= start:
                yield chunk._replace(is_verifiable=is_verifiable)

    def _rewind(self, snapshot: _SourceSnapshot | None) -> tuple[Iterator[_Chunk], _Chunk | None, bool]:
        if snapshot is None or not self._has_state:
            return self._iterate(None), None, True
        untouched, digests = read_attributes(self._source), []
        for _ in range(2):
            chunks = self._iterate(snapshot)
            first = next(chunks, None)
            digests.append(first and first.digest)
            if digests[-1] == snapshot.digest or len(set(digests)) > 1:
                return chunks, first, digests[-1] == snapshot.digest
            write_attributes(self._source, untouched)
        # Its state leaves something out, as Hugging Face's does the buffer of a shuffle.
        return self._iterate(None), None, True

    def _iterate(self, snapshot: _SourceSnapshot | None) -> Iterator[_Chunk]:
        source, loaded = self._source, None
        if isinstance(source, DataLoader):  # Persistent workers would carry their random state over.
            vars(source).update(_iterator=None, _initial_iter_for_state_dict=False)
        number = first = snapshot.number if snapshot else 0
        with seeded(self._seeds, -1):
            if snapshot:
                source.load_state_dict(loaded := pickle.loads(snapshot.pickled))
            items = iter(source)
        while True:
            pickled = self._state() if number > first else None
            with seeded(self._seeds, number):
                chunk = list(islice(items, self._size))
            if loaded is not None and getattr(source, "_starting_state_dict", None) is loaded:
                source._starting_state_dict = None  # Hugging Face's would begin there in every epoch.
            if not chunk:
                return
            digest = sample_digest(chunk)
            yield _Chunk(
                number, chunk, digest, _SourceSnapshot(number, pickled, digest) if pickled else None, True
            )
            if len(chunk) < self._size:
                return
            number += 1

    def _state(self) -> bytes | None:
        began = time.monotonic()
        if not self._has_state or began < self._next_snapshot_at:
            return None
        try:
            pickled = pickle.dumps(self._source.state_dict())
        except Exception as error:
            raise SessionError(
                f"the state of {type(self._source).__name__} cannot be saved: {error}"
            ) from error
        took = time.monotonic() - began
        self._next_snapshot_at = began + took / _SNAPSHOT_BUDGET if took > _CHEAP_SECONDS else 0
        return pickled


class LoaderReader(BatchReader):
    """Passes on the items of the script's own loader. Its positions count them."""

    is_rank_local = True

    def __init__(self, loader: Any) -> None:
        self.source = loader

    def read(self, start: int, seed: int, saved: dict[str, Any] | None) -> Generator[ReaderBatch]:
        seeds, unverified = self.seeds_for(seed, saved), saved if start else None
        snapshot = _SourceSnapshot(*saved["snapshot"]) if saved and saved["snapshot"] else None
        for chunk in _Chunks(self.source, 1, seeds).read(start, snapshot):
            if unverified and chunk.is_verifiable and chunk.digest != unverified["digest"]:
                break
            snapshot, unverified = chunk.snapshot or snapshot, None
            state = {"seeds": seeds, "digest": chunk.digest, "snapshot": snapshot and tuple(snapshot)}
            yield ReaderBatch(chunk.number, WHOLE, iter(chunk.items), state)
        if unverified:
            raise not_reproducible("its loader gives another batch there, and has no state_dict that helps")


class StreamReader(BatchReader):
    """Every rank reads the whole stream, and collates its share of each global batch, so any size will do.

    As in a DataLoader, each worker forms batches from what the stream gives it, and the workers take turns.
    Its positions count those turns.
    """

    def __init__(
        self,
        stream: Any,
        sharding: BatchSharding,
        global_batch: int,
        *,
        drop_last: bool,
        options: dict[str, Any],
    ) -> None:
        self.source, self._sharding = stream, sharding
        self._global_batch, self._drop_last = global_batch, drop_last
        self._options = {**options, "persistent_workers": False}
        self._collate = self._options.pop("collate_fn", None) or default_collate
        self._options["worker_init_fn"] = partial(start_worker, os.getpid(), options.get("worker_init_fn"))
        if options.get("num_workers") and not isinstance(stream, IterableDataset):
            raise TypeError("every worker would read the same samples: make the stream an IterableDataset")

    def read(self, start: int, seed: int, saved: dict[str, Any] | None) -> Generator[ReaderBatch]:
        seeds, workers = self.seeds_for(seed, saved), max(1, self._options.get("num_workers", 0))
        shape, unverified = (self._global_batch, workers), saved if start else None
        if saved and start and saved["shape"] != shape:
            raise not_reproducible(f"global_batch and the number of workers were {saved['shape']}")
        snapshots = dict(saved["snapshots"]) if saved and start else {}
        proxy = _StreamProxy(self.source, partial(self._read_in_worker, start // workers, seeds, snapshots))
        loader: Any = DataLoader(proxy, None, collate_fn=_same, generator=torch.Generator(), **self._options)
        turns = start_loader(loader) if loader.num_workers or loader.pin_memory else proxy
        for worker, samples, pieces, (number, _, digest, snapshot, is_verifiable) in turns:
            position = number * workers + worker
            if position < start:
                continue
            if unverified and is_verifiable and (position, digest) != (start, unverified["digest"]):
                break
            snapshots, unverified = {**snapshots, worker: tuple(snapshot)} if snapshot else snapshots, None
            state = {"seeds": seeds, "digest": digest, "shape": shape, "snapshots": snapshots}
            yield ReaderBatch(position, self._sharding.parts_of(samples), iter(pieces), state)
        if unverified:
            raise not_reproducible("the stream gives other samples there, and has no state_dict that helps")

    def _read_in_worker(
        self, start: int, seeds: dict[str, int], snapshots: dict[int, Any], stream: Any
    ) -> Iterator[tuple[int, int, list[Any], _Chunk]]:
        worker = getattr(get_worker_info(), "id", 0)
        seeds = {name: derive_seed(seed, worker) for name, seed in seeds.items()}
        own = {name: derive_seed(seed, self._sharding.rank) for name, seed in seeds.items()}
        snapshot = _SourceSnapshot(*snapshots[worker]) if worker in snapshots else None
        for chunk in _Chunks(stream, self._global_batch, seeds).read(start, snapshot):
            samples = chunk.items
            if self._drop_last and len(samples) < self._global_batch:
                return
            with nullcontext() if self._collate is default_collate else seeded(own, chunk.number):
                parts = self._sharding.parts_of(len(samples))
                pieces = [self._collate([samples[place] for place in places]) for places, _ in parts]
            yield worker, len(samples), pieces, chunk._replace(items=[])


class _StreamProxy(IterableDataset):  # type: ignore[type-arg]
    """Stands in for the stream in a DataLoader, and passes on what a `worker_init_fn` gets or sets."""

    def __init__(self, stream: Any, read: Callable[[Any], Iterator[Any]]) -> None:
        vars(self).update(_stream=stream, _read=read)

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = self._read(self._stream)
        return items

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_stream" not in vars(self):
            raise AttributeError(name)
        return getattr(self._stream, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._stream, name, value)


def _same(item: Any) -> Any:
    return item
