"""Tensors to and from the files of `torch.distributed.checkpoint`, which reshards them as it reads.

This drives that package's planners and storage a stage at a time. Its own `save` cannot stop after the copy,
recreates a directory that a newer attempt has removed, and reports errors as something that is no Exception.
"""

from __future__ import annotations

import io
import math
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Collection, Iterator, NamedTuple, Protocol

import torch
from torch.distributed.checkpoint.default_planner import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    create_default_global_save_plan,
)
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlan, WriteItem

from torchrelay.protocol.checkpoints import Fingerprint, fingerprint
from torchrelay.train.checkpoint.deduplication import Shard
from torchrelay.train.runtime.huge_pages import copy_to_host
from torchrelay.train.runtime.ranks import is_sharded, local_of
from torchrelay.train.storage.remote import PIECE_BYTES, Location, RemotePath
from torchrelay.train.storage.retry import note_progress

METADATA_FILE = ".metadata"


class Shards:
    """This rank's part of some tensors, copied to memory that training does not change."""

    def __init__(self) -> None:
        self.items: list[WriteItem] = []
        self._copies: dict[object, torch.Tensor] = {}

    def add(self, tensors: dict[str, torch.Tensor], *, copy: bool = True, with_data: bool = True) -> None:
        planner = _save_planner(tensors)
        for item in planner.create_local_plan().items:
            self.items.append(item)
            if with_data:
                data = planner.resolve_data(item).detach()
                self._copies[item.index] = copy_to_host(data) if copy else data.cpu()

    def resolve_data(self, item: WriteItem) -> torch.Tensor:
        """Return an item's copy. This is the only method that a storage writer calls on a planner."""
        return self._copies[item.index]


class TensorWriter:
    def __init__(self, checkpoint: Path) -> None:
        self._checkpoint = checkpoint
        # Copying ahead would open a CUDA context on device 0 from every rank's thread.
        self._storage: Any = FileSystemWriter(checkpoint, per_thread_copy_ahead=0)

    def plan(self, items_by_rank: list[list[WriteItem]]) -> list[SavePlan]:
        """Return each rank's plan, on rank 0. What several ranks offer, the first of them writes.

        torch's own planner would refuse a tensor with shards missing, as a model-parallel partition's may be.
        """
        writers = {
            item.index: rank for rank, items in reversed(list(enumerate(items_by_rank))) for item in items
        }
        own = [
            [item for item in items if writers[item.index] == rank]
            for rank, items in enumerate(items_by_rank)
        ]
        plans, self._metadata = create_default_global_save_plan([SavePlan(each) for each in own])
        return list(self._storage.prepare_global_plan(plans))

    def write(self, plan: SavePlan, shards: Shards) -> tuple[list[Any], set[str]]:
        """Write this rank's shards. Return the results for `finish`, and the names of their files."""
        try:
            results = self._storage.write_data(plan, shards).wait() if plan.items else []
        except RuntimeError as error:
            # torch.save hides a full disk behind a complaint about its position in the file.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        return results, {result.storage_data.relative_path for result in results}

    def finish(self, results_by_rank: list[list[Any]]) -> None:
        """Write the metadata file, on rank 0."""
        self._storage.finish(self._metadata, results_by_rank)

    def fingerprint(self, file: str) -> str:
        """Return the size and checksum of a file that this rank has written."""
        return fingerprint(self._checkpoint / file)


class StateReader(Protocol):
    """Reads the tensors and pickles of a checkpoint, by key."""

    @property
    def stored(self) -> Collection[str]: ...

    def describe(self, key: str) -> tuple[torch.Size, torch.dtype]: ...

    def fill(self, tensors: dict[str, torch.Tensor]) -> None: ...

    def read_bytes(self, key: str) -> bytes | bytearray: ...


class TensorReader:
    """A `StateReader` that reshards. `storage` has the `read_data` of torch's `StorageReader`."""

    def __init__(self, storage: Any, metadata: Any) -> None:
        self._storage, self._metadata = storage, metadata
        self.stored = metadata.state_dict_metadata.keys()

    @classmethod
    def of(cls, checkpoint: Location) -> TensorReader:
        storage: Any = (
            FileSystemReader(checkpoint) if isinstance(checkpoint, Path) else RemoteFileReader(checkpoint)
        )
        metadata = storage.read_metadata()
        storage.set_up_storage_reader(metadata, False)
        return cls(storage, metadata)

    def describe(self, key: str) -> tuple[torch.Size, torch.dtype]:
        entry = self._metadata.state_dict_metadata[key]
        return entry.size, entry.properties.dtype

    def fill(self, tensors: dict[str, torch.Tensor]) -> None:
        planner: Any = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(tensors, self._metadata, False)
        plan = planner.create_local_plan()
        wanted = sum(local_of(each).numel() for each in tensors.values())
        # torch would leave the rest as it is.
        if sum(math.prod(item.lengths) for item in plan.items) != wanted:
            raise ValueError("it lacks a part of a sharded tensor")
        self._storage.read_data(plan, planner).wait()

    def read_bytes(self, key: str) -> bytearray:
        data = bytearray(self.describe(key)[0].numel())
        self.fill({key: torch.frombuffer(data, dtype=torch.uint8)})
        return data


class Sharding(NamedTuple):
    """Which part of a tensor this rank has."""

    local_shape: tuple[int, ...]
    offsets: tuple[int, ...] | None = ()
    """Where a DTensor's part begins. None if this rank is not in its mesh."""
    layout: str = ""
    """The shape of its mesh, and its placements."""
    mesh: int | None = None
    """The lowest rank of its mesh."""

    def shard(self, shape: torch.Size, dtype: torch.dtype, content: bytes, size: int) -> Shard:
        assert self.offsets is not None
        return Shard(f"{dtype} {tuple(shape)} {self.layout}", self.offsets, content, size, self.mesh)


_shardings: dict[object, Sharding] = {}


def sharding_of(tensor: Any) -> Sharding:
    """Return it. A DTensor's is cached, as each snapshot asks again."""
    if not is_sharded(tensor):
        return Sharding(tuple(tensor.shape))
    local_shape = tuple(local_of(tensor).shape)
    key = (tensor.shape, local_shape, tensor.device_mesh, tensor.placements)
    if key not in _shardings:
        items, mesh = _save_planner({"": tensor}).create_local_plan().items, tensor.device_mesh.mesh
        offsets = tuple(items[-1].index.offset) if items else None
        _shardings[key] = Sharding(local_shape, offsets, f"{mesh.shape} {tensor.placements}", int(mesh.min()))
    return _shardings[key]


def _save_planner(tensors: dict[str, Any]) -> Any:
    planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(tensors, is_coordinator=False)
    return planner


class RemoteTensorWriter(TensorWriter):
    """Streams files to a URL, and checksums them on the way. An outage restarts the rank's file."""

    def __init__(self, checkpoint: RemotePath) -> None:
        self._remote = checkpoint.remote
        # With no file to sync, torch would sync the whole machine.
        self._storage = FileSystemWriter(Path(), sync_files=False, per_thread_copy_ahead=0)
        self._storage.fs = self._bucket = _BucketFileSystem(checkpoint)

    def write(self, plan: SavePlan, shards: Shards) -> tuple[list[Any], set[str]]:
        def write(fs: Any) -> tuple[list[Any], set[str]]:
            self._bucket.fs = fs
            return TensorWriter.write(self, plan, shards)

        return self._remote.call(write, transfer=True)

    def finish(self, results_by_rank: list[list[Any]]) -> None:
        def finish(fs: Any) -> None:
            self._bucket.fs = fs
            TensorWriter.finish(self, results_by_rank)

        self._remote.call(finish, transfer=True)

    def fingerprint(self, file: str) -> str:
        return self._bucket.fingerprints[file]


class RemoteFileReader(FileSystemReader):
    def __init__(self, checkpoint: RemotePath) -> None:
        super().__init__(Path())
        self.fs: Any = _BucketFileSystem(checkpoint)

    def _slice_file(self, file: IO[bytes], sinfo: Any) -> IO[bytes]:
        """Fetch a tensor in one request, since torch.load would seek back and forth in it."""
        file.seek(sinfo.offset)
        return io.BytesIO(file.read(sinfo.length))


class _BucketFileSystem:
    """The file system interface that torch needs.

    Objects appear whole, so each gets its final name at once.
    """

    fs: Any

    def __init__(self, checkpoint: RemotePath) -> None:
        self._checkpoint = checkpoint
        self.fingerprints: dict[str, str] = {}

    def concat_path(self, _: object, name: str) -> RemotePath:
        return self._checkpoint / (name[: -len(".tmp")] if name.endswith(".tmp") else name)

    def exists(self, _: object) -> bool:
        return False

    def rename(self, *_: object) -> None:
        pass

    @contextmanager
    def create_stream(self, path: RemotePath, mode: str) -> Iterator[Any]:
        if mode == "rb":
            with path.open(mode) as file:
                yield file
            return
        with path.upload(self.fs) as upload:
            stream = _UploadStream(upload)
            try:
                yield stream
            finally:
                if stream.failure:  # torch.save hides it behind a complaint of its own.
                    raise stream.failure
        note_progress()
        self.fingerprints[path.name] = str(stream.fingerprint)


class _UploadStream(io.RawIOBase):
    """A checksumming writer. Closing it leaves the upload open, for its owner to finish or discard."""

    def __init__(self, upload: Any) -> None:
        self._upload = upload
        self.fingerprint = Fingerprint()
        self.failure: Exception | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.fingerprint.size

    def write(self, data: Any) -> int:
        if self.failure:
            raise self.failure
        block = memoryview(data).cast("B")
        try:
            for start in range(0, len(block), PIECE_BYTES):
                self._upload.write(block[start : start + PIECE_BYTES])
                note_progress()
        except Exception as error:
            self.failure = error
            raise
        self.fingerprint.add(block)
        return len(block)
