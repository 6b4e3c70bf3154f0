"""Resume from a snapshot at another world size, by presenting it as a checkpoint of the same state."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable, Sequence

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)

from torchrelay.protocol.checkpoints import CheckpointInfo
from torchrelay.train.checkpoint.deduplication import assign_writers
from torchrelay.train.checkpoint.tensor_files import TensorReader
from torchrelay.train.snapshots.file import SnapshotIndex, TensorEntry, pickle_key

ReadTensor = Callable[[str, TensorEntry], torch.Tensor]
"""Returns the bytes of some old rank's tensor."""


def as_checkpoint(indexes: Sequence[SnapshotIndex]) -> CheckpointInfo:
    """Return the snapshot's description, with the key of every old rank's pickles."""
    checkpoint = indexes[0].checkpoint
    objects = {
        name: [_stored_key(each.tensors[pickle_key(name)]) for each in indexes]
        for name in checkpoint.manifest.objects
    }
    return replace(checkpoint, manifest=replace(checkpoint.manifest, objects=objects))


def resharding_reader(indexes: Sequence[SnapshotIndex], read: ReadTensor) -> TensorReader:
    """Return a reader of all old ranks' tensors and pickles, under the keys that a checkpoint has."""
    manifest, storage = indexes[0].checkpoint.manifest, _SnapshotStorage(read)
    pickles = set(map(pickle_key, manifest.objects))
    shards = [
        {
            key: each.sharding.shard(each.shape, each.dtype, each.digest.encode(), each.size)
            for key, each in index.tensors.items()
            if key not in pickles and each.sharding.offsets is not None
        }
        for index in indexes
    ]
    partitions = manifest.notes["partitions"] or [0] * len(indexes)
    for index, written in zip(indexes, assign_writers(shards, partitions)):
        for key, stored in written.items():
            storage.add(stored, key, index.tensors[key])
        for key in pickles:
            storage.add(_stored_key(index.tensors[key]), key, index.tensors[key])
    return TensorReader(storage, Metadata(storage.tensors))


def _stored_key(pickle: TensorEntry) -> str:
    return f"torchrelay/{pickle.digest}"


class _SnapshotStorage:
    """The part of torch's `StorageReader` that `TensorReader` needs."""

    def __init__(self, read: ReadTensor) -> None:
        self._read = read
        self.tensors: dict[str, Any] = {}
        self._chunks: dict[tuple[str, torch.Size], tuple[str, TensorEntry]] = {}

    def add(self, stored: str, key: str, entry: TensorEntry) -> None:
        if stored not in self.tensors:
            self.tensors[stored] = TensorStorageMetadata(TensorProperties(entry.dtype), entry.shape, [])
        offsets = torch.Size(entry.sharding.offsets or [0] * len(entry.shape))
        if entry.size and (stored, offsets) not in self._chunks:
            self._chunks[stored, offsets] = key, entry
            sizes = torch.Size(entry.sharding.local_shape)
            self.tensors[stored].chunks.append(ChunkStorageMetadata(offsets, sizes))

    def read_data(self, plan: Any, planner: Any) -> torch.futures.Future[None]:
        for item in plan.items:
            key, entry = self._chunks[item.storage_index.fqn, item.storage_index.offset]
            chunk = self._read(key, entry).view(entry.dtype).view(entry.sharding.local_shape)
            for dimension, (start, length) in enumerate(zip(item.storage_offsets, item.lengths)):
                chunk = chunk.narrow(dimension, start, length)
            planner.resolve_tensor(item).detach().copy_(chunk)
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done
