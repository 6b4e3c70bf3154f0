"""Record the named shared memory that ranks create, so that what a killed rank leaves can be removed.

/dev/shm may be shared with other programs, so only a file that a rank is known to have created is removed.
Python's own resource tracker cannot be left to do it: it also removes what a rank has only attached to.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator

_SHM = Path("/dev/shm")
_EXCLUSIVE = os.O_CREAT | os.O_EXCL


class SharedMemoryTracker:
    """A pod's records. Each is a symlink to the file, named by its inode, since a path may be reused."""

    def __init__(self, scratch: Path) -> None:
        self._records = scratch / "shared-memory"

    def record_creations(self) -> None:
        """From now on, record each `SharedMemory` and named semaphore of this process and its forks."""
        if sys.platform != "linux":
            return
        with suppress(ImportError, AttributeError):  # A Python may be built without them.
            self._wrap_shm_open(__import__("_posixshmem"))
            self._wrap_semaphore(__import__("_multiprocessing"))

    def remove_all(self) -> None:
        """Remove the recorded files. Call it once the ranks are dead."""
        for record, file in self._recorded():
            with suppress(OSError):
                if file:
                    file.unlink()
                record.unlink()

    def forget_removed(self) -> None:
        """Drop the records of files that are gone, of which a script may leave one for each batch."""
        for record, file in self._recorded():
            if not file:
                with suppress(OSError):
                    record.unlink()

    def _recorded(self) -> Iterator[tuple[Path, Path | None]]:
        """Yield each record, with its file if that still exists."""
        records: list[Path] = []
        with suppress(OSError):
            records = list(self._records.iterdir())
        for record in records:
            found = None
            with suppress(OSError):
                file = _SHM / Path(os.readlink(record)).name
                found = file if str(file.lstat().st_ino) == record.name else None
            yield record, found

    def _record(self, name: str) -> None:
        file = _SHM / name
        with suppress(OSError):
            self._records.mkdir(exist_ok=True)
            (self._records / str(file.lstat().st_ino)).symlink_to(file)

    def _wrap_shm_open(self, module: Any) -> None:
        shm_open = module.shm_open

        def recording_shm_open(path: str, flags: int, mode: int = 0o777) -> Any:
            descriptor = shm_open(path, flags, mode)
            if flags & _EXCLUSIVE == _EXCLUSIVE:
                self._record(path.lstrip("/"))
            return descriptor

        module.shm_open = recording_shm_open

    def _wrap_semaphore(self, module: Any) -> None:
        record, original = self._record, module.SemLock

        # It makes no instance of its own, which would corrupt memory in older Pythons (cpython#94736).
        class SemLock(module.SemLock):  # type: ignore[misc]
            _rebuild = original._rebuild

            def __new__(cls, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> Any:
                semaphore = original(kind, value, maxvalue, name, unlink)
                if not unlink:
                    record(f"sem.{name.lstrip('/')}")
                return semaphore

        module.SemLock = SemLock
