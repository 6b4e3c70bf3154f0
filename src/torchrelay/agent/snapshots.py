"""The memory in which a pod's ranks keep snapshots. The agent owns it, so it outlives the ranks."""

from __future__ import annotations

import fcntl
import os
import secrets
import shutil
from contextlib import suppress
from typing import Callable

from torchrelay.protocol import resources
from torchrelay.protocol.messages import Assignment
from torchrelay.protocol.variables import SNAPSHOTS_PER_RANK


class SnapshotMemory:
    """Anonymous files, which ranks open through /proc. They take none of /dev/shm, and none while empty."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._files: list[int] = []
        self._attempt = 0
        self._is_sealed = False
        self.directory = f"/dev/shm/torchrelay-{secrets.token_hex(8)}"
        """Ranks make it if they need it."""

    def begin(self, attempt: int, assignment: Assignment) -> None:
        """Keep the snapshots for an attempt, unless told not to, or the last one ran without this pod."""
        if assignment.discard_snapshots:
            self._discard(assignment.discard_snapshots)
        elif attempt != self._attempt + 1:
            self._discard("the job went on without this pod")
        if self._is_sealed:
            self.close()
        self._attempt = attempt

    def paths(self, processes: int) -> list[str]:
        """Return the files for so many training processes, or none if this system cannot make them."""
        with suppress(OSError, AttributeError):
            flags = os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
            while len(self._files) < processes * SNAPSHOTS_PER_RANK:
                self._files.append(os.memfd_create("torchrelay-snapshot", flags))
        return [f"/proc/{os.getpid()}/fd/{each}" for each in self._files]

    def remove_directory(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)

    def relieve_pressure(self) -> None:
        """Give the memory back if the training is running short of it."""
        if held := self._size():
            left = min(resources.memory_left(), resources.machine_memory_left())
            if left < max(held / 2, resources.SPARE_BYTES):
                self._discard("the training needs their memory")

    def close(self) -> None:
        """Close the files. Call it only between attempts: their paths may then come to mean other files."""
        while self._files:
            os.close(self._files.pop())
        self._is_sealed = False

    def _discard(self, reason: str) -> None:
        """Empty the files, and seal them so that a rank's further writes fail."""
        if self._size():
            self._say(f"discarding the snapshots in memory, because {reason}")
        for file in self._files:
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
            os.ftruncate(file, 0)
        self._is_sealed = True

    def _size(self) -> int:
        return sum(os.fstat(each).st_size for each in self._files)
