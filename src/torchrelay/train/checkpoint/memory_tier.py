"""The memory tier: snapshots that outlive a rank, so that a crash does not go back to the last save.

Each rank copies its whole state, between steps, into one of two files that its agent owns. The next attempt
resumes from the newest snapshot that every rank has. Any doubt falls back to storage, and says why.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Callable, NamedTuple, Sequence

import torch

from torchrelay.protocol import resources
from torchrelay.protocol.checkpoints import CheckpointInfo, CheckpointName, CorruptCheckpoint
from torchrelay.protocol.variables import SNAPSHOT_FILES_VARIABLE, SNAPSHOTS_PER_RANK
from torchrelay.train.checkpoint.snapshot_file import SnapshotFile, SnapshotIndex, SnapshotReader
from torchrelay.train.checkpoint.snapshot_schedule import Budget, SnapshotSchedule, Turn
from torchrelay.train.runtime.ranks import RankGroup, collectives_started, local_of
from torchrelay.train.runtime.reporting import (
    phase,
    report_resume_from_snapshot,
    report_snapshot,
    say_on_rank0,
)

_BYTES_PER_SECOND = 3e9
_STATE_PER_PARAMETER = 3
"""As with Adam. The two estimate a snapshot's cost, until one has been measured."""
_COLLECTIVE_STATE = "an object's state_dict runs a collective"


class _Offer(NamedTuple):
    names: list[CheckpointName]
    problem: str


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
        self._first_turn = Turn()
        self._reader: SnapshotReader | None = None
        self._reserved = 0
        self._has_written = False
        self._paths = os.environ.get(SNAPSHOT_FILES_VARIABLE, "") if budget else ""
        problem = ranks.gather_and_broadcast(
            lambda: _COLLECTIVE_STATE if self._paths and has_collective_state else self._open(),
            lambda problems: next((each for each in problems if each != ""), ""),
        )
        if problem != "":
            self._stop(problem)

    def find(self, is_wanted: Callable[[CheckpointInfo], bool]) -> CheckpointInfo | None:
        """Return the newest snapshot that all ranks have whole. It is a collective."""
        if not self._files:
            return None
        ranks = self._ranks
        found: dict[CheckpointName, tuple[int, SnapshotIndex]] = {}

        def offer() -> _Offer:
            problem = ""
            for slot, file in enumerate(self._files):
                try:
                    index = file.index()
                except CorruptCheckpoint as damage:
                    index, problem = None, f"rank {ranks.rank}'s is damaged: {damage}"
                if index and is_wanted(index.checkpoint):
                    if (index.rank, index.checkpoint.manifest.world_size) == (ranks.rank, ranks.size):
                        found[index.checkpoint.name] = slot, index
                    else:
                        problem = "the ranks have changed since it was taken"
            return _Offer(list(found), problem)

        common, problem = ranks.gather_and_broadcast(offer, _common_snapshots)
        for name in common:
            slot, index = found[name]
            reader = SnapshotReader(self._files[slot], index)
            if not (problem := self._damage_of(reader)):
                self._first_turn = Turn(1, takes=True, slot=1 - slot, complete_step=name.step)
                self._reader = reader
                report_resume_from_snapshot()
                return index.checkpoint
        if problem:
            say_on_rank0(f"cannot resume from a snapshot in memory: {problem}")
        return None

    def take_reader(self) -> SnapshotReader | None:
        """Return the reader of the snapshot that `find` returned, if any."""
        reader, self._reader = self._reader, None
        return reader

    def start(self, parameters: Sequence[torch.Tensor]) -> None:
        if self._files:
            size = _STATE_PER_PARAMETER * sum(local_of(each).nbytes for each in parameters)
            budget = Budget(self._budget, size / _BYTES_PER_SECOND, time.monotonic())
            self._schedule = SnapshotSchedule(self._ranks.store, self._ranks.size, self._first_turn, budget)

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
                    self._take(schedule, self._files[turn.slot], content)
        except torch.distributed.DistError:
            # Rank 0 has died, and the store with it. The next attempt needs the files.
            self._schedule = None

    def close(self, *, is_saved: bool) -> None:
        """Close the files, and free their memory if storage has all that they have."""
        while self._files:
            file = self._files.pop()
            if is_saved and (self._has_written or self._first_turn.takes):
                file.clear()
            file.close()
        self._schedule = None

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

    def _damage_of(self, reader: SnapshotReader) -> str:
        def verify() -> str:
            try:
                reader.verify()
            except CorruptCheckpoint as damage:
                return f"rank {self._ranks.rank}'s is damaged: {damage}"
            return ""

        return self._ranks.gather_and_broadcast(verify, lambda found: next(filter(None, found), ""))

    def _take(
        self, schedule: SnapshotSchedule, file: SnapshotFile, content: Callable[[], SnapshotContent]
    ) -> None:
        began, collectives, rank = time.monotonic(), collectives_started(), self._ranks.rank
        is_first_use = not file.size
        try:
            checkpoint, pickles, tensors = content()
            size = sum(local_of(each).nbytes for each in tensors.values()) + sum(map(len, pickles.values()))
            self._reserve(schedule, size)
            self._has_written = True
            file.write(checkpoint, rank, pickles, tensors)
            problem = _COLLECTIVE_STATE if collectives_started() != collectives else ""
        except PermissionError:  # The agent has sealed the file.
            problem = f"rank {rank}'s pod is short of memory"
        except Exception as error:  # The training can do without. A fault of its own will show again.
            problem = " ".join(f"rank {rank} cannot take one: {error}".split())
        if problem:
            schedule.stop(problem)
            self._stop(problem)
            return
        # A file's first copy also allocates it, which takes many times as long and happens once.
        spent = size / _BYTES_PER_SECOND if is_first_use else time.monotonic() - began
        if schedule.finish_turn(checkpoint.step, spent):
            report_snapshot(checkpoint.step)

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


def _common_snapshots(offers: list[_Offer]) -> tuple[list[CheckpointName], str]:
    """Return the snapshots that all ranks offer, newest first, and why there may be none."""
    common = sorted(set(offers[0].names).intersection(*(each.names for each in offers)), reverse=True)
    problem = next((each.problem for each in offers if each.problem), "")
    if newest := max((name for each in offers for name in each.names), default=None):
        lacking = (
            f"rank {rank} has none of step {newest.step}"
            for rank, each in enumerate(offers)
            if newest not in each.names
        )
        problem = problem or next(lacking, "")
    return common, problem
