"""The memory tier: snapshots that outlive a rank, so that a fault does not go back to the last save.

Between steps, each rank copies its share of the state into one of two files that its agent owns. A thread
then adds backups of other nodes' shares. The next attempt resumes from the newest snapshot that the ranks
still have whole. Any doubt falls back to storage, and says why.
"""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Callable, NamedTuple, Sequence

import torch

from torchrelay.protocol import resources
from torchrelay.protocol.checkpoints import CheckpointInfo
from torchrelay.protocol.variables import NODE_VARIABLE, SNAPSHOT_FILES_VARIABLE, SNAPSHOTS_PER_RANK
from torchrelay.train.errors import CheckpointFailed
from torchrelay.train.runtime.ranks import RankGroup, collectives_started, local_of
from torchrelay.train.runtime.reporting import (
    phase,
    report_resume_from_snapshot,
    report_snapshot,
    say_on_rank0,
)
from torchrelay.train.snapshots.file import SnapshotFile, SnapshotIndex, TensorEntry
from torchrelay.train.snapshots.placement import Host, Share, assign_shares, backed_up_by
from torchrelay.train.snapshots.recovery import SnapshotReader, comparable, find_snapshot, pickle_key
from torchrelay.train.snapshots.schedule import Budget, SnapshotSchedule, Turn
from torchrelay.train.snapshots.transport import SnapshotTransport

_BYTES_PER_SECOND = 3e9
_STATE_PER_PARAMETER = 3
"""As with Adam. The two estimate a snapshot's cost, until one has been measured."""
_BACKUP_SLOWDOWN = 0.1
"""The share of a backup's time that counts against the budget, as it competes for the network."""
_BACKUP_WAIT_SECONDS = 0.1
_COLLECTIVE_STATE = "an object's state_dict runs a collective"


class SnapshotContent(NamedTuple):
    checkpoint: CheckpointInfo
    pickles: dict[str, bytes]
    tensors: dict[str, torch.Tensor]


class MemoryTier:
    """One Session's snapshots. `budget` is the share of training time that they may take."""

    def __init__(self, ranks: RankGroup, budget: float, *, has_collective_state: bool) -> None:
        self._ranks, self._budget = ranks, budget
        self._files: list[SnapshotFile] = []
        self._schedule: SnapshotSchedule | None = None
        self._first_turn = Turn(compares=ranks.size > 1)
        self._reader: SnapshotReader | None = None
        self._transport: SnapshotTransport | None = None
        self._shares: dict[str, Share] | None = {}
        """None from a comparison until its answer has been read."""
        self._backup: threading.Thread | None = None
        self._backup_seconds = 0.0
        self._reserved = 0
        self._has_written = False
        self._paths = os.environ.get(SNAPSHOT_FILES_VARIABLE, "") if budget else ""
        host = Host(os.environ.get(NODE_VARIABLE, ""), os.environ.get("GROUP_RANK", ""))
        problem, self._hosts = ranks.gather_and_broadcast(
            lambda: (_COLLECTIVE_STATE if self._paths and has_collective_state else self._open(), host),
            lambda parts: (next((each for each, _ in parts if each != ""), ""), [each for _, each in parts]),
        )
        self._backed_up = backed_up_by(self._hosts, ranks.rank)
        if problem == "" and ranks.size > 1:
            problem = self._connect()
        if problem != "":
            self._stop(problem)

    def find(self, is_wanted: Callable[[CheckpointInfo], bool]) -> CheckpointInfo | None:
        """Return the newest snapshot that the ranks have whole. It is a collective."""
        found = find_snapshot(self._ranks, self._files, self._hosts, is_wanted) if self._files else ""
        if isinstance(found, str):
            if found:
                say_on_rank0(f"cannot resume from a snapshot in memory: {found}")
            return None
        checkpoint = found.snapshot.checkpoint
        self._first_turn = Turn(1, takes=True, slot=1 - found.slot, complete_step=checkpoint.step)
        self._reader, self._shares = SnapshotReader(found, self._files, self._transport), found.shares
        report_resume_from_snapshot()
        return checkpoint

    def take_reader(self) -> SnapshotReader | None:
        """Return the reader of the snapshot that `find` returned, if any."""
        reader, self._reader = self._reader, None
        return reader

    def start(self, parameters: Sequence[torch.Tensor]) -> None:
        if self._files:
            ranks = self._ranks
            size = _STATE_PER_PARAMETER * sum(local_of(each).nbytes for each in parameters)
            budget = Budget(self._budget, size / _BYTES_PER_SECOND, time.monotonic())
            self._schedule = SnapshotSchedule(ranks.store, ranks.rank, ranks.size, self._first_turn, budget)

    def at_boundary(
        self,
        is_ready: Callable[[int], bool],
        content: Callable[[], SnapshotContent],
        device: torch.device | None,
    ) -> None:
        """Take a snapshot if it is due, and `is_ready` after a wait of so many boundaries."""
        if not (schedule := self._schedule):
            return
        try:
            if not (turn := schedule.reach()):
                return
            report_snapshot(turn.complete_step)
            if turn.stop:
                self._stop(turn.stop)
            elif (waited := schedule.boundary - turn.boundary) >= 0 and not turn.takes:
                schedule.finish_turn(None, 0)
            elif waited >= 0 and is_ready(waited):
                if device and device.type == "cuda":  # The steps that are still queued are not its cost.
                    torch.cuda.synchronize(device)
                with phase("save"):
                    self._take_turn(schedule, turn, content)
        except torch.distributed.DistError:
            # Rank 0 has died, and the store with it. The next attempt needs the files.
            self._schedule = None

    def close(self, *, is_saved: bool) -> None:
        """Close the files, and free their memory if storage has all that they have."""
        if self._transport:
            self._transport.close()
        while self._files:
            file = self._files.pop()
            if is_saved and (self._has_written or self._first_turn.takes):
                file.clear()
            file.close()
        self._schedule = self._transport = None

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

    def _take_turn(
        self, schedule: SnapshotSchedule, turn: Turn, content: Callable[[], SnapshotContent]
    ) -> None:
        began, collectives, number = time.monotonic(), collectives_started(), schedule.round
        try:
            if self._is_backing_up():
                schedule.finish_turn(None, time.monotonic() - began)
            else:
                snapshot = content()
                if collectives_started() != collectives:
                    self._give_up(schedule, _COLLECTIVE_STATE)
                else:
                    self._take(schedule, turn, snapshot, began)
        except torch.distributed.DistError:
            raise
        except PermissionError:  # The agent has sealed the file.
            self._give_up(schedule, f"rank {self._ranks.rank}'s pod is short of memory")
        except Exception as error:  # The training can do without. A fault of its own will show again.
            self._give_up(schedule, " ".join(f"rank {self._ranks.rank} cannot take one: {error}".split()))
        if self._transport:
            self._transport.finish_round(number)

    def _take(self, schedule: SnapshotSchedule, turn: Turn, content: SnapshotContent, began: float) -> None:
        """Compare this rank's tensors with the others', or write its shares of them."""
        checkpoint, pickles, tensors = content
        for name, pickled in pickles.items():
            tensors[pickle_key(name)] = torch.frombuffer(bytearray(pickled), dtype=torch.uint8)
        entries = {key: TensorEntry.of(each) for key, each in tensors.items()}
        if turn.compares:
            self._shares, decide = None, partial(assign_shares, hosts=self._hosts)
            schedule.finish_comparison(comparable(entries), time.monotonic() - began, decide)
            return
        if self._shares is None:
            self._shares = {key: Share(*each) for key, each in schedule.answer().items()}
        elif self._transport and _has_outgrown(self._shares, entries):
            schedule.finish_turn(checkpoint.step, time.monotonic() - began, balance=1)
            return
        shares = {key: self._shares.get(key, Share()) for key in entries}
        balance = sum(share.weight * int(entries[key].digest, 16) for key, share in shares.items())
        size = sum(entries[key].size for key, share in shares.items() if share.is_written)
        backup_size = sum(entries[key].size for key, share in shares.items() if share.needs_backup)
        self._reserve(schedule, size + len(self._backed_up) * backup_size)
        self._has_written, is_first_use = True, not self._files[turn.slot].size
        index = SnapshotIndex(checkpoint, self._ranks.rank, entries, balance)
        self._files[turn.slot].write(index, tensors, shares)
        if self._transport and self._backed_up:
            self._backup = self._transport.start_thread(
                self._back_up, self._transport, turn.slot, schedule.round
            )
        # A file's first copy also allocates it, which takes many times as long and happens once.
        spent = size / _BYTES_PER_SECOND if is_first_use else time.monotonic() - began
        if schedule.finish_turn(checkpoint.step, spent + _BACKUP_SLOWDOWN * self._backup_seconds, balance):
            report_snapshot(checkpoint.step)

    def _back_up(self, transport: SnapshotTransport, slot: int, number: int) -> None:
        began = time.monotonic()
        for rank in self._backed_up:
            self._files[slot].append_backup(
                partial(transport.read_into, rank=rank, slot=slot, after_round=number)
            )
        self._backup_seconds = time.monotonic() - began

    def _is_backing_up(self) -> bool:
        """Return whether the last backup is still under way after a short wait. It holds the snapshots up."""
        if self._backup:
            self._backup.join(_BACKUP_WAIT_SECONDS)
        return bool(self._backup and self._backup.is_alive())

    def _give_up(self, schedule: SnapshotSchedule, reason: str) -> None:
        schedule.stop(reason)
        self._stop(reason)

    def _reserve(self, schedule: SnapshotSchedule, size: int) -> None:
        """Raise MemoryError unless the pod and the machine have room for snapshots of `size` bytes."""
        if size <= self._reserved:
            return
        self._reserved = size + size // 8
        growth = sum(max(0, self._reserved - each.size) for each in self._files)
        # As much again must stay free, beside the copy that a save makes and what a step has needed at most.
        needed = 2 * growth + size + resources.bytes_below_peak()
        machine = resources.machine_id()
        pools = {
            machine: resources.machine_memory_left(),
            f"{machine}/{os.environ.get('GROUP_RANK')}": resources.memory_left(),
        }
        for pool, free in pools.items():
            if growth and (wanted := schedule.claim(pool, needed) + resources.SPARE_BYTES) > free:
                raise MemoryError(
                    f"that needs {wanted / 2**20:,.0f} MiB of free memory, and {free / 2**20:,.0f} is left"
                )

    def _stop(self, reason: str | None) -> None:
        """Take no more snapshots, and free those of this Session."""
        if reason:
            say_on_rank0(f"no snapshots in memory, so a crash goes back to the last save: {reason}")
        self._has_written |= bool(self._schedule)
        with suppress(OSError):
            self.close(is_saved=True)
        report_snapshot(None)


def _has_outgrown(shares: dict[str, Share], entries: dict[str, TensorEntry]) -> bool:
    """Return whether much of the state is new since the comparison, as after an optimizer's first step."""
    sizes = {key: size for key, (_, size) in comparable(entries).items()}
    return 8 * sum(sizes[key] for key in sizes.keys() - shares.keys()) > sum(sizes.values())
