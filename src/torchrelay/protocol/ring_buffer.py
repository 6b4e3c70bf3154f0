"""Ring buffers in mapped files, through which a rank passes records to its agent with no system call."""

from __future__ import annotations

import mmap
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torchrelay.protocol.series import MAX_NAME_BYTES
from torchrelay.protocol.shared_progress import PROGRESS_VARIABLE

_NUMBER = struct.Struct("q")
_COUNT, _RANK, _RECORDS = range(0, 24, 8)
_LEAST_FREE_BYTES = 8 << 20
_MARGIN = 16
"""The oldest records are not read, as the rank may be overwriting them."""


class RingFormat(NamedTuple):
    """A rank and its agent may be of different releases, so a changed format needs a new file name."""

    file_name: str
    record: struct.Struct
    capacity: int


class StepSplit(NamedTuple):
    """How a rank spent one step, in seconds."""

    data: float
    compute: float
    waiting: float
    gc: float
    between: float
    """The part of `compute` that came before the step's first batch or forward pass."""
    batches: float
    """How many it asked its DataLoaders for."""


STEP_SPLITS = RingFormat("step-splits", struct.Struct(f"{len(StepSplit._fields)}f"), 400)
LOGGED_VALUES = RingFormat("logged-values", struct.Struct(f"qd{MAX_NAME_BYTES}s"), 4096)
"""Each record is a step, a value and its name."""


class RingBuffer:
    """One process of one rank appends, and the agent reads."""

    def __init__(self, directory: Path, form: RingFormat) -> None:
        with (directory / form.file_name).open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), _RECORDS + form.record.size * form.capacity)
        self._record, self._capacity = form.record, form.capacity
        self._read_count = 0

    @classmethod
    def create(cls, directory: Path, form: RingFormat, rank: int) -> RingBuffer | None:
        """Return None if the disk is nearly full. The rank then trains unmeasured, and leaves the room."""
        with suppress(OSError):
            disk = os.statvfs(directory)
            if disk.f_bavail * disk.f_frsize >= _LEAST_FREE_BYTES:
                header = _NUMBER.pack(0) + _NUMBER.pack(rank)
                (directory / form.file_name).write_bytes(header + bytes(form.record.size * form.capacity))
                return cls(directory, form)
        return None

    @classmethod
    def of_rank(cls, form: RingFormat, rank: int) -> RingBuffer | None:
        """Open this process's buffer, if its agent has made one for that rank.

        The workers of a script's own launcher share a directory, and only one may write.
        """
        try:
            ring = cls(Path(os.environ[PROGRESS_VARIABLE]).parent, form)
        except (KeyError, OSError, ValueError):
            return None
        return ring if ring._number(_RANK) == rank else None

    def append(self, *fields: Any) -> None:
        count = self._number(_COUNT)
        self._record.pack_into(self._memory, self._offset(count), *fields)
        _NUMBER.pack_into(self._memory, _COUNT, count + 1)

    def read_new(self) -> list[tuple[Any, ...]]:
        """Return the records since the last call, less those that have been overwritten."""
        count = self._number(_COUNT)
        first, self._read_count = max(self._read_count, count - self._capacity + _MARGIN), count
        return [self._record.unpack_from(self._memory, self._offset(each)) for each in range(first, count)]

    def close(self) -> None:
        self._memory.close()

    def _offset(self, count: int) -> int:
        return _RECORDS + count % self._capacity * self._record.size

    def _number(self, offset: int) -> int:
        return int(_NUMBER.unpack_from(self._memory, offset)[0])
