"""A callback's snapshots: the files of a framework's own checkpoint, kept in the memory tier.

The framework writes and reads them in a directory in /dev/shm, which exists only meanwhile.
Its save is a collective, so unlike a Session's ranks, these take a snapshot together.
"""

from __future__ import annotations

import os
import shutil
import time
from pathlib import Path
from typing import Callable, Iterable

import torch
import torch.distributed as dist

from torchrelay.protocol.checkpoints import CheckpointInfo
from torchrelay.protocol.variables import SNAPSHOT_DIRECTORY_VARIABLE
from torchrelay.train.errors import CheckpointFailed, SessionError
from torchrelay.train.runtime.patching import replaced
from torchrelay.train.runtime.ranks import RankGroup, is_sharded
from torchrelay.train.runtime.reporting import report_snapshot, say_on_rank0
from torchrelay.train.snapshots.file import SnapshotIndex, TensorEntry
from torchrelay.train.snapshots.placement import Share, assign_files
from torchrelay.train.snapshots.schedule import DEFAULT_BUDGET, Budget
from torchrelay.train.snapshots.tier import MemoryTier

_BYTES_PER_SECOND = 5e8
_STATE_BYTES_PER_ELEMENT = 8
"""As with Adam. The two estimate a snapshot's cost, until one has been measured."""
SHARDED = "the callbacks take none of a sharded model"
"""Its save gathers tensors, so an error on one rank would leave the others waiting."""


class FrameworkSnapshots:
    """Takes snapshots within `budget`, a share of the training time. All its calls are collectives.

    With no `budget` it has the default, and takes none if the framework's save runs the script's own code.
    """

    def __init__(self, ranks: RankGroup, budget: float | None) -> None:
        self._ranks, self._is_asked_for = ranks, budget is not None
        self._share = DEFAULT_BUDGET if budget is None else budget
        home = os.environ.get(SNAPSHOT_DIRECTORY_VARIABLE, "")
        self._home = Path(home)
        self._tier = MemoryTier(ranks, is_wanted=bool(self._share and home))
        self._leads_pod = self._tier.hosts.index(self._tier.hosts[ranks.rank]) == ranks.rank
        self._budget: Budget | None = None
        self._boundary = self._next_turn = self._taken = self._slot = self._size = 0
        self._takes = False
        self.unpacked: Path | None = None
        """Where `find` has put a snapshot's files. They stay until the first step is over."""

    def find(self, is_wanted: Callable[[CheckpointInfo], bool]) -> CheckpointInfo | None:
        """Return the newest snapshot that the ranks have whole, and give each pod its files."""
        if not (found := self._tier.find(is_wanted)):
            return None
        assert self._tier.recovery
        directory = self._home / f"checkpoint-{found.step}"
        try:
            self._ranks.run_on_all(lambda: self._unpack(directory))
        except CheckpointFailed as error:
            say_on_rank0(f"cannot resume from a snapshot in memory: {error}")
            self._remove_files()
            return None
        self.unpacked, self._slot = directory, 1 - self._tier.recovery.slot
        report_snapshot(found.step)
        return found

    def start(self, parameters: Iterable[torch.Tensor], *, obstacle: str, own_code: str) -> None:
        """Begin to count the budget, unless there is an `obstacle`.

        `parameters` are those that a checkpoint holds, and `own_code` is the script's part in saving one.
        """
        if not self._tier.is_open:
            return
        parameters = list(parameters)
        if any(map(is_sharded, parameters)):
            obstacle = SHARDED
        elif own_code and not (obstacle or self._is_asked_for):
            obstacle = (
                f"each would run {own_code}; if that leaves the training as it is and saves all of it, give "
                f"RelayCallback snapshot_budget={DEFAULT_BUDGET}"
            )
        if reason := max(self._ranks.gather_and_broadcast(lambda: obstacle, list)):
            self._tier.stop(reason)
            return
        self._size = sum(
            each.numel() * (each.element_size() + _STATE_BYTES_PER_ELEMENT * each.requires_grad)
            for each in parameters
        )
        self._budget = Budget(self._share, self._size / _BYTES_PER_SECOND, time.monotonic())

    def is_due(self) -> bool:
        """Pass a place where a checkpoint could be saved. Once it is true, it stays so until `take`."""
        if self.unpacked:
            self._ranks.run_on_all(lambda: None)
            self._remove_files()
            self.unpacked = None
        if not ((budget := self._budget) and self._tier.is_open):
            return False
        self._boundary += 1
        if self._boundary >= self._next_turn and not self._takes:
            self._plan(budget, 0)
            return False
        return self._boundary >= self._next_turn

    def take(self, checkpoint: CheckpointInfo, write: Callable[[Path], None]) -> None:
        """Keep what `write` writes. After an error on any rank, the training goes on without snapshots."""
        assert self._budget
        began, ranks, draft = time.monotonic(), self._ranks, self._home / f"checkpoint-{checkpoint.step}"
        spent = 0.0
        try:
            if not ranks.gather_and_broadcast(lambda: self._prepare(draft), any):
                # A rank whose write fails meets the others at their next barrier, and tells them.
                with replaced(dist, barrier=lambda *_, **__: ranks.run_on_all(lambda: None)):
                    ranks.run_collective(lambda: write(draft))
                is_first_use = self._keep(checkpoint, draft)
                report_snapshot(checkpoint.step)
                self._slot, self._taken = 1 - self._slot, self._taken + 1
                is_typical = self._taken > 1 and not is_first_use  # The first also imports what a save needs.
                took = time.monotonic() - began + self._tier.backup_cost
                spent = took if is_typical else self._size / _BYTES_PER_SECOND
                self._budget.record(spent)
        except SessionError as error:
            self._tier.stop(str(error))
        self._remove_files()
        self._plan(self._budget, spent)

    def close(self, *, is_saved: bool) -> None:
        """Close the tier. It is no collective."""
        self._tier.close(is_saved=is_saved)
        if is_saved and self.unpacked:
            self._remove_files()

    def _plan(self, budget: Budget, spent: float) -> None:
        stride, self._takes = self._ranks.run_on_rank0(
            lambda: budget.plan(self._boundary, time.monotonic(), spent)
        )
        self._next_turn = self._boundary + stride

    def _prepare(self, draft: Path) -> bool:
        """Check for room, and return whether the last backup is still under way."""
        if self._leads_pod:
            self._make_directory(draft, self._size)
            self._tier.reserve(self._taken, self._size, transient=2 * self._size)
        return self._tier.is_backing_up()

    def _keep(self, checkpoint: CheckpointInfo, draft: Path) -> bool:
        """Copy this rank's share of the files. Its index has all of them, as a resume needs them all."""
        ranks, tier = self._ranks, self._tier
        tensors: dict[str, torch.Tensor] = {}

        def describe() -> dict[str, TensorEntry]:
            for file in own:
                size = (draft / file).stat().st_size
                tensors[file] = torch.from_file(str(draft / file), size=size, dtype=torch.uint8, device="cpu")
            return {file: TensorEntry.of(each) for file, each in tensors.items()}

        def copy() -> bool:
            index = SnapshotIndex(checkpoint, ranks.rank, entries, 0)
            try:
                return tier.write(self._taken, self._slot, index, tensors, dict.fromkeys(own, Share()))
            except Exception as error:
                raise CheckpointFailed(tier.describe_failure(error)) from error
            finally:
                tier.finish_round(self._taken)

        own = ranks.scatter(lambda: files_in(draft), assign_files)
        entries = ranks.gather_and_broadcast(
            describe, lambda parts: {file: entry for each in parts for file, entry in each.items()}
        )
        self._size = sum(each.size for each in entries.values())
        return ranks.gather_and_broadcast(copy, any)

    def _unpack(self, directory: Path) -> None:
        if not (self._leads_pod and (reader := self._tier.reader())):
            return
        self._make_directory(directory, sum(reader.describe(file)[0].numel() for file in reader.stored))
        for file in reader.stored:
            (directory / file).parent.mkdir(parents=True, exist_ok=True)
            (directory / file).write_bytes(reader.view(file))

    def _make_directory(self, directory: Path, size: int) -> None:
        """Make it, if that leaves the DataLoaders at least as much of /dev/shm as `size` takes."""
        self._home.mkdir(mode=0o700, exist_ok=True)
        if self._home.lstat().st_uid != os.getuid():  # A snapshot holds pickles.
            raise CheckpointFailed(f"{self._home} is another user's")
        if (free := shutil.disk_usage(self._home).free) < 2 * size:
            raise CheckpointFailed(
                f"that needs {2 * size / 2**20:,.0f} MiB of /dev/shm, and {free / 2**20:,.0f} is left: "
                "raise --share-memory"
            )
        directory.mkdir(exist_ok=True)

    def _remove_files(self) -> None:
        if self._leads_pod:
            shutil.rmtree(self._home, ignore_errors=True)


def own_method(methods: Iterable[tuple[object, str]], libraries: tuple[str, ...]) -> str:
    """Return the first of these objects' methods that none of the libraries defines, or else nothing."""
    for owner, name in methods:
        method = getattr(owner, name, None)
        if method and str(getattr(method, "__module__", "")).partition(".")[0] not in libraries:
            return f"{type(owner).__name__}.{name}"
    return ""


def files_in(directory: Path) -> set[str]:
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}
