"""The memory tier: snapshots that outlive a rank, so that a fault does not go back to the last save.

Each rank copies its share of the state into one of two files that its agent owns. A thread then adds backups
of other nodes' shares. The next attempt resumes from the newest snapshot that the ranks still have whole. Any
doubt falls back to storage, and says why.
"""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Callable, Mapping

import torch

from torchrelay.protocol import resources
from torchrelay.protocol.checkpoints import CheckpointInfo
from torchrelay.protocol.variables import (
    NODE_VARIABLE,
    SNAPSHOT_FILES_VARIABLE,
    SNAPSHOTS_PER_RANK,
    UNSAVED_VARIABLE,
)
from torchrelay.train.errors import CheckpointFailed
from torchrelay.train.runtime.ranks import RankGroup
from torchrelay.train.runtime.reporting import report_resume_from_snapshot, report_snapshot, say_on_rank0
from torchrelay.train.snapshots.file import SnapshotFile, SnapshotIndex
from torchrelay.train.snapshots.placement import Host, Share, backed_up_by
from torchrelay.train.snapshots.recovery import Recovery, SnapshotReader, find_snapshot
from torchrelay.train.snapshots.transport import SnapshotTransport

UNSAVED_SECONDS = "unsaved_seconds"
"""A snapshot's note of the training time since the last save. Crashes must not put the next one off."""

_BACKUP_SLOWDOWN = 0.1
"""The share of a backup's time that counts against the budget, as it competes for the network."""
_BACKUP_WAIT_SECONDS = 0.1


class MemoryTier:
    """This rank's two snapshot files, and its connections to other ranks'. Creating it is a collective.

    It stays closed unless it `is_wanted`. An `obstacle` is the caller's reason why there can be no snapshots.
    """

    def __init__(self, ranks: RankGroup, *, is_wanted: bool, obstacle: str = "") -> None:
        self._ranks = ranks
        self._files: list[SnapshotFile] = []
        self._transport: SnapshotTransport | None = None
        self._backup: threading.Thread | None = None
        self._backup_seconds = 0.0
        self._lacks_backups = False
        self._reserved = 0
        self._is_ours = False
        """Whether the files hold this training's snapshots, and not those of another in the same script."""
        self.recovery: Recovery | None = None
        """How to resume from the snapshot that `find` has returned."""
        self._paths = os.environ.get(SNAPSHOT_FILES_VARIABLE, "") if is_wanted else ""
        host = Host(os.environ.get(NODE_VARIABLE, ""), os.environ.get("GROUP_RANK", ""))
        problem, self.hosts = ranks.gather_and_broadcast(
            lambda: (obstacle if self._paths and obstacle else self._open(), host),
            lambda parts: (next((each for each, _ in parts if each != ""), ""), [each for _, each in parts]),
        )
        self._backed_up = backed_up_by(self.hosts, ranks.rank)
        if problem == "" and ranks.size > 1:
            problem = self._connect()
        if problem != "":
            self._close_and_say(problem)

    @property
    def is_open(self) -> bool:
        return bool(self._files)

    @property
    def backup_cost(self) -> float:
        """The seconds that the last backup counts for against the budget."""
        return _BACKUP_SLOWDOWN * self._backup_seconds

    def find(self, is_wanted: Callable[[CheckpointInfo], bool]) -> CheckpointInfo | None:
        """Return the newest snapshot that the ranks have whole. It is a collective."""
        found = find_snapshot(self._ranks, self._files, self.hosts, is_wanted) if self._files else ""
        if found == "" and self._files and os.environ.get(UNSAVED_VARIABLE):
            has_any = self._ranks.gather_and_broadcast(lambda: any(each.size for each in self._files), any)
            found = "" if has_any else "it was lost with its pods"
        if isinstance(found, str):
            if found:
                say_on_rank0(f"cannot resume from a snapshot in memory: {found}")
            return None
        self.recovery, self._is_ours = found, True
        report_resume_from_snapshot()
        return found.snapshot.checkpoint

    def reader(self) -> SnapshotReader | None:
        """Return a reader of the snapshot that `find` has returned, if any."""
        return self.recovery and SnapshotReader(self.recovery, self._ranks.rank, self._files, self._transport)

    def reserve(self, number: int, size: int, transient: int) -> None:
        """Raise MemoryError unless the pod and the machine have room for snapshots of `size` bytes.

        The ranks' claims add up within round `number`. `transient` bytes are needed while one is taken.
        """
        if size <= self._reserved:
            return
        self._reserved = size + size // 8
        growth = sum(max(0, self._reserved - each.size) for each in self._files)
        # As much again must stay free, beside the copy that a save makes and what a step has needed at most.
        needed = 2 * growth + size + transient + resources.bytes_below_peak()
        machine = resources.machine_id()
        pools = {
            machine: resources.machine_memory_left(),
            f"{machine}/{os.environ.get('GROUP_RANK')}": resources.memory_left(),
        }
        for pool, free in pools.items() if growth else ():
            claimed = self._ranks.store.add(f"snapshots/{number}/claims/{pool}", needed)
            if (wanted := claimed + resources.SPARE_BYTES) > free:
                raise MemoryError(
                    f"that needs {wanted / 2**20:,.0f} MiB of free memory, and {free / 2**20:,.0f} is left"
                )

    def write(
        self,
        number: int,
        slot: int,
        index: SnapshotIndex,
        tensors: Mapping[str, torch.Tensor],
        shares: Mapping[str, Share],
    ) -> bool:
        """Write this rank's shares in round `number`, and begin to fetch the backups that it keeps.

        Return whether that allocated the file, which takes many times as long as a copy and happens once.
        """
        size = sum(index.tensors[key].size for key, share in shares.items() if share.is_written)
        backup_size = sum(index.tensors[key].size for key, share in shares.items() if share.needs_backup)
        self.reserve(number, size + len(self._backed_up) * backup_size, 0)
        self._is_ours, is_first_use = True, not self._files[slot].size
        self._files[slot].write(index, tensors, shares)
        if self._transport and self._backed_up:
            self._lacks_backups = True
            self._backup = self._transport.start_thread(self._back_up, self._transport, slot, number)
        return is_first_use

    def finish_round(self, number: int) -> None:
        """Let the other ranks fetch their backups of what this one has written, if anything."""
        if self._transport:
            self._transport.finish_round(number)

    def is_backing_up(self, wait: float = 0) -> bool:
        """Return whether the last backup is still under way after a wait. It holds the snapshots up."""
        if self._backup:
            self._backup.join(max(wait, _BACKUP_WAIT_SECONDS))
        return bool(self._backup and self._backup.is_alive())

    def wait_for_backups(self) -> bool:
        """Wait for the last backup, and return whether it is whole. All ranks must finish its round."""
        if self._backup:
            self._backup.join()
        return not self._lacks_backups

    def describe_failure(self, error: Exception) -> str:
        """Return an error in taking a snapshot as a reason for `stop`."""
        if isinstance(error, PermissionError):  # The agent has sealed the file.
            return f"rank {self._ranks.rank}'s pod is short of memory"
        return " ".join(f"rank {self._ranks.rank} cannot take one: {error}".split())

    def stop(self, reason: str) -> None:
        """Take no more snapshots, and free their memory."""
        self._is_ours = True
        self._close_and_say(reason)

    def close(self, *, is_saved: bool) -> None:
        """Close the files, and free their memory if storage has all that they have."""
        if self._transport:
            self._transport.close()
        self._transport = None
        while self._files:
            file = self._files.pop()
            if is_saved and self._is_ours:
                file.clear()
            file.close()

    def _close_and_say(self, reason: str | None) -> None:
        if reason:
            say_on_rank0(f"no snapshots in memory, so a crash goes back to the last save: {reason}")
        with suppress(OSError):
            self.close(is_saved=True)
        report_snapshot(None)

    def _open(self) -> str | None:
        """Return why this rank can have no snapshots, None if it is not meant to, or else nothing."""
        first = SNAPSHOTS_PER_RANK * int(os.environ.get("LOCAL_RANK") or 0)
        paths = self._paths.split(os.pathsep)[first : first + SNAPSHOTS_PER_RANK]
        if len(paths) < SNAPSHOTS_PER_RANK:
            return f"the agent did not start rank {self._ranks.rank}" if self._paths else None
        try:
            self._files.extend(map(SnapshotFile, paths))
        except OSError as error:
            return f"rank {self._ranks.rank} cannot open its agent's memory: {error.strerror}"
        return ""

    def _connect(self) -> str:
        """Reach the ranks whose backups this one keeps. Return why some rank could not, or else nothing."""
        try:
            transport = self._transport = SnapshotTransport(self._ranks, self._files)
            self._ranks.run_on_all(lambda: [transport.connect(rank) for rank in self._backed_up])
        except CheckpointFailed as error:
            return f"the ranks cannot reach each other: {error}"
        return ""

    def _back_up(self, transport: SnapshotTransport, slot: int, number: int) -> None:
        began = time.monotonic()
        for rank in self._backed_up:
            self._files[slot].append_backup(
                partial(transport.read_into, rank=rank, slot=slot, after_round=number)
            )
        self._backup_seconds, self._lacks_backups = time.monotonic() - began, False
