"""A file, in memory, with one rank's part of a snapshot and then the backups that it keeps for others.

    record | record | ... | an empty header
    record = header | index | tensors that need a backup | other tensors

A backup is the start of a record. The header has the index's checksum, and the index those of the tensors. A
header is written last, so a record is whole or absent. The file is never mapped: that would turn lack of
memory into SIGBUS.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import pickle
import struct
import zlib
from itertools import chain
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple

import torch

from torchrelay.protocol.checkpoints import CheckpointInfo, CorruptCheckpoint
from torchrelay.train.checkpoint.tensor_files import Sharding, sharding_of
from torchrelay.train.runtime.digests import as_bytes, tensor_digest
from torchrelay.train.runtime.ranks import local_of
from torchrelay.train.snapshots.placement import Share

_HEADER = struct.Struct("QQQI")
_CHUNK_BYTES = 4 << 20

Read = Callable[[memoryview, int], None]
"""Fills a view with a file's bytes from an offset."""


class _Header(NamedTuple):
    """Its sizes count from its own end."""

    index_size: int = 0
    backup_size: int = 0
    size: int = 0
    checksum: int = 0


class TensorEntry(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    sharding: Sharding
    size: int
    digest: str

    @classmethod
    def of(cls, tensor: torch.Tensor, row_sums: torch.Tensor | None = None) -> TensorEntry:
        data = bytes_of(tensor)
        digest = tensor_digest(data, row_sums).hex()
        return cls(tensor.shape, tensor.dtype, sharding_of(tensor), len(data), digest)


class SnapshotIndex(NamedTuple):
    """Describes all of a rank's state, with the tensors that other ranks have written for it."""

    checkpoint: CheckpointInfo
    rank: int
    tensors: dict[str, TensorEntry]
    balance: int
    """The sum of the weighted digests. Those of all ranks add up to 0 if their replicas agree."""


class Record(NamedTuple):
    snapshot: SnapshotIndex
    offsets: dict[str, int]
    """The places in the file of the tensors that the record has."""


class SnapshotFile:
    """Raises OSError if the file cannot be opened, or another process has it."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "r+b", buffering=0)  # noqa: PTH123, SIM115
        fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._end = 0

    def fileno(self) -> int:
        return self._file.fileno()

    @property
    def size(self) -> int:
        return os.fstat(self.fileno()).st_size

    def write(self, index: SnapshotIndex, tensors: Mapping[str, Any], shares: Mapping[str, Share]) -> None:
        """Replace the file's records with one that has this rank's shares."""
        self._write(_HEADER.pack(*_Header()), 0)
        self._end = 0
        backed_up = [key for key, share in shares.items() if share.needs_backup]
        others = [key for key, share in shares.items() if share.is_written and not share.needs_backup]
        pickled = pickle.dumps((index, backed_up + others))
        backup_size = len(pickled) + sum(index.tensors[key].size for key in backed_up)
        size = backup_size + sum(index.tensors[key].size for key in others)

        def data() -> Iterator[memoryview]:
            for key in backed_up + others:
                on_host = bytes_of(tensors[key]).cpu()
                yield view_of(on_host)

        self._append(_Header(len(pickled), backup_size, size, zlib.crc32(pickled)), chain([pickled], data()))

    def append_backup(self, read: Read) -> None:
        """Add a backup of the first record of another rank's file."""
        header = _read_header(read, 0)

        def data() -> Iterator[memoryview]:
            buffer = memoryview(bytearray(min(header.backup_size, _CHUNK_BYTES)))
            for offset in range(0, header.backup_size, _CHUNK_BYTES):
                chunk = buffer[: header.backup_size - offset]
                read(chunk, _HEADER.size + offset)
                yield chunk

        if header.size:
            self._append(header._replace(size=header.backup_size), data())

    def records(self) -> Iterator[Record]:
        """Yield the finished records. Their tensors are not checked."""
        end, size = 0, self.size
        while size and any(header := _read_header(self.read_into, end)):
            start = end + _HEADER.size
            end = start + header.size
            if not header.index_size <= header.size <= size - start:
                raise CorruptCheckpoint("it is cut short")
            pickled = bytearray(header.index_size)
            self.read_into(memoryview(pickled), start)
            if not pickled or zlib.crc32(pickled) != header.checksum:
                raise CorruptCheckpoint("its index fails its checksum")
            index, keys = pickle.loads(pickled)
            offsets, offset = {}, start + header.index_size
            for key in keys:
                if offset + index.tensors[key].size <= end:
                    offsets[key] = offset
                offset += index.tensors[key].size
            yield Record(index, offsets)

    def read_into(self, view: memoryview, offset: int) -> None:
        while view:
            if not (count := os.preadv(self.fileno(), [view], offset)):
                raise CorruptCheckpoint("it is cut short")
            view, offset = view[count:], offset + count

    def clear(self) -> None:
        self._file.truncate(0)

    def close(self) -> None:
        self._file.close()

    def _append(self, header: _Header, pieces: Iterable[bytes | memoryview]) -> None:
        offset = self._end + _HEADER.size
        for piece in pieces:
            self._write(piece, offset)
            offset += len(piece)
        self._write(_HEADER.pack(*_Header()), offset)
        self._write(_HEADER.pack(*header), self._end)
        self._end = offset

    def _write(self, data: bytes | memoryview, offset: int) -> None:
        view = memoryview(data)
        while view:
            count = os.pwrite(self.fileno(), view, offset)
            view, offset = view[count:], offset + count


def _read_header(read: Read, offset: int) -> _Header:
    data = bytearray(_HEADER.size)
    read(memoryview(data), offset)
    return _Header(*_HEADER.unpack(data))


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a tensor as flat bytes, on its device."""
    return as_bytes(local_of(tensor).as_subclass(torch.Tensor))


def pickle_key(name: str) -> str:
    """Return the key of the byte tensor that holds a pickle."""
    return f"{name}@pickle"


def view_of(data: torch.Tensor) -> memoryview:
    """Return a view of a byte tensor's memory, which the caller keeps alive. It needs no NumPy."""
    return memoryview((ctypes.c_char * len(data)).from_address(data.data_ptr())).cast("B")
