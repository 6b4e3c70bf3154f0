"""One rank's snapshot: its whole state, in a file that is memory.

    header | tensors, as raw bytes | index

The header has the index's place and checksum, and the index those of the tensors. The header is cleared first
and written last, so a file is whole or empty. It is never mapped: that would turn lack of memory into SIGBUS.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import pickle
import struct
import zlib
from typing import Any, Mapping, NamedTuple

import torch

from torchrelay.protocol.checkpoints import CheckpointInfo, CorruptCheckpoint
from torchrelay.train.runtime.digests import as_bytes, digest
from torchrelay.train.runtime.ranks import local_of

_HEADER = struct.Struct("QQI")
_PAGE_BYTES = 4096


class _TensorEntry(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    sharding: str
    offset: int
    size: int
    digest: bytes


class SnapshotIndex(NamedTuple):
    checkpoint: CheckpointInfo
    rank: int
    pickles: dict[str, bytes]
    tensors: dict[str, _TensorEntry]


class SnapshotFile:
    """Raises OSError if the file cannot be opened, or another process has it."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "r+b", buffering=0)  # noqa: PTH123, SIM115
        fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def write(
        self, checkpoint: CheckpointInfo, rank: int, pickles: dict[str, bytes], tensors: Mapping[str, Any]
    ) -> None:
        self._write(bytes(_HEADER.size), 0)
        entries, offset = {}, _PAGE_BYTES
        for key, tensor in tensors.items():
            data = as_bytes(local_of(tensor).as_subclass(torch.Tensor))
            entries[key] = _TensorEntry(
                tensor.shape, tensor.dtype, _sharding_of(tensor), offset, len(data), digest(data)
            )
            on_host = data.cpu()
            self._write(_view(on_host), offset)
            offset += len(data)
        index = pickle.dumps(SnapshotIndex(checkpoint, rank, pickles, entries))
        self._write(index, offset)
        self._write(_HEADER.pack(offset, len(index), zlib.crc32(index)), 0)

    def index(self) -> SnapshotIndex | None:
        """Return the index, or None if the file holds no finished snapshot."""
        header = os.pread(self._file.fileno(), _HEADER.size, 0)
        if not any(header):
            return None
        offset, size, checksum = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        if not size or offset + size > self.size:
            raise CorruptCheckpoint("it is cut short")
        index = bytearray(size)
        self.read_into(memoryview(index), offset)
        if zlib.crc32(index) != checksum:
            raise CorruptCheckpoint("its index fails its checksum")
        found: SnapshotIndex = pickle.loads(index)
        return found

    def read_into(self, view: memoryview, offset: int) -> None:
        while view:
            if not (count := os.preadv(self._file.fileno(), [view], offset)):
                raise CorruptCheckpoint("it is cut short")
            view, offset = view[count:], offset + count

    def clear(self) -> None:
        self._file.truncate(0)

    def close(self) -> None:
        self._file.close()

    def _write(self, data: bytes | memoryview, offset: int) -> None:
        view = memoryview(data)
        while view:
            count = os.pwrite(self._file.fileno(), view, offset)
            view, offset = view[count:], offset + count


class SnapshotReader:
    """A `StateReader` over a snapshot. It cannot reshard."""

    def __init__(self, file: SnapshotFile, index: SnapshotIndex) -> None:
        self._file, self._index, self.stored = file, index, index.tensors.keys()
        largest = max((each.size for each in index.tensors.values()), default=0)
        self._buffer = torch.empty(largest, dtype=torch.uint8, device="cpu")

    def verify(self) -> None:
        for key, entry in self._index.tensors.items():
            if digest(self._read(entry)) != entry.digest:
                raise CorruptCheckpoint(f"{key} fails its checksum")

    def describe(self, key: str) -> tuple[torch.Size, torch.dtype]:
        entry = self._index.tensors[key]
        return entry.shape, entry.dtype

    def fill(self, tensors: dict[str, torch.Tensor]) -> None:
        for key, tensor in tensors.items():
            entry, local = self._index.tensors[key], local_of(tensor)
            if _sharding_of(tensor) != entry.sharding:
                raise ValueError(f"its {key} is sharded in another way")
            if entry.size:
                local.detach().copy_(self._read(entry).view(entry.dtype).view(local.shape))

    def read_bytes(self, key: str) -> bytes:
        return self._index.pickles[key]

    def _read(self, entry: _TensorEntry) -> torch.Tensor:
        data = self._buffer[: entry.size]
        self._file.read_into(_view(data), entry.offset)
        return data


def _sharding_of(tensor: Any) -> str:
    return f"{tuple(local_of(tensor).shape)} {getattr(tensor, 'placements', '')}"


def _view(data: torch.Tensor) -> memoryview:
    """Return a view of a byte tensor's memory, which the caller keeps alive. It needs no NumPy."""
    return memoryview((ctypes.c_char * len(data)).from_address(data.data_ptr())).cast("B")
