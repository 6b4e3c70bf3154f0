"""Detect a full disk, and keep some of it in reserve so that a job's state can still be written."""

import errno
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

RESERVE_BYTES = 2 << 20
LOW_BYTES = 1 << 20
"""With less than this free, a disk counts as full. Logs leave it to the small files that a restart needs."""

_BLOCK_BYTES = 1 << 16
"""At least one block of any common file system."""


def is_no_space(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def ignore_no_space() -> Iterator[None]:
    """Like `suppress`, for the errors of a full disk."""
    try:
        yield
    except OSError as error:
        if not is_no_space(error):
            raise


def free_bytes(directory: Path) -> float:
    """Return how much this user may still write, quotas aside. Infinite if the file system does not say."""
    try:
        usage = os.statvfs(directory)
    except OSError:
        return math.inf
    blocks = usage.f_bavail if os.geteuid() else usage.f_bfree
    return blocks * usage.f_frsize if usage.f_blocks else math.inf


def is_full(directory: Path) -> bool:
    """Return whether the disk is full. Only a write shows a used-up quota, or a lack of inodes."""
    try:
        with tempfile.TemporaryFile(dir=directory) as probe:
            probe.write(os.urandom(_BLOCK_BYTES))
    except OSError as error:
        return is_no_space(error)
    return free_bytes(directory) < LOW_BYTES + _BLOCK_BYTES


class BallastFile:
    """A file that only takes up space, and shrinks when the disk is full."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def create(self) -> None:
        self._path.write_bytes(os.urandom(RESERVE_BYTES))  # Zeroes may be compressed away.

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    def refill(self) -> None:
        """Take back what was released, if the disk has room again."""
        if self._size() < RESERVE_BYTES and free_bytes(self._path.parent) > RESERVE_BYTES + 2 * LOW_BYTES:
            self._grow_to(RESERVE_BYTES)

    def release(self, size: int) -> None:
        """Free up to `size` bytes for other processes. Half of the reserve always stays."""
        self._shrink_to(max(self._size() - size, RESERVE_BYTES // 2))

    @contextmanager
    def borrowed(self, size: int) -> Iterator[None]:
        """Free `size` bytes for one write, then take back what is free before another program does."""
        before = self._size()
        self._shrink_to(max(before - size - _BLOCK_BYTES, 0))
        try:
            yield
        finally:
            self._grow_to(before)

    def _size(self) -> int:
        with suppress(OSError):
            return self._path.stat().st_size
        return 0

    def _shrink_to(self, size: int) -> None:
        if size < self._size():
            with suppress(OSError):
                os.truncate(self._path, size)

    def _grow_to(self, size: int) -> None:
        if (missing := size - self._size()) > 0:
            with suppress(OSError), self._path.open("ab") as file:
                file.write(os.urandom(missing))
