"""A Session's snapshots. Between steps, each rank copies its share of the live tensors, with no barrier."""

from __future__ import annotations

import time
from contextlib import contextmanager
from functools import partial
from typing import Callable, Iterator, NamedTuple, Sequence

import torch

from torchrelay.protocol.checkpoints import CheckpointInfo
from torchrelay.train.errors import CheckpointFailed
from torchrelay.train.runtime.ranks import RankGroup, collectives_started, local_of
from torchrelay.train.runtime.reporting import phase, report_snapshot, say_on_rank0
from torchrelay.train.snapshots.background import BackgroundCopy, HeldTensors, late_keys
from torchrelay.train.snapshots.file import SnapshotIndex, TensorEntry, pickle_key
from torchrelay.train.snapshots.placement import Share, assign_shares
from torchrelay.train.snapshots.recovery import comparable
from torchrelay.train.snapshots.schedule import Budget, SnapshotSchedule, Turn
from torchrelay.train.snapshots.tier import MemoryTier

COLLECTIVE_STATE = "an object's state_dict runs a collective"

_BYTES_PER_SECOND = 3e9
_STATE_PER_PARAMETER = 3
"""As with Adam. The two estimate a snapshot's cost, until one has been measured."""
_QUICKLY_SAVED_BYTES = 16 << 20


class SnapshotContent(NamedTuple):
    checkpoint: CheckpointInfo
    pickles: dict[str, bytes]
    tensors: dict[str, torch.Tensor]
    trained: set[str]
    """The keys of the parameters and of the optimizers' state."""


class SessionSnapshots:
    """Takes snapshots within `budget`, a share of the training time. Create it after the resume."""

    def __init__(
        self, tier: MemoryTier, ranks: RankGroup, budget: float, parameters: Sequence[torch.Tensor]
    ) -> None:
        self._tier, self._ranks, self._has_lost_store = tier, ranks, False
        size = _STATE_PER_PARAMETER * sum(local_of(each).nbytes for each in parameters)
        self._is_large = size > _QUICKLY_SAVED_BYTES
        self._budget = Budget(budget, size / _BYTES_PER_SECOND, time.monotonic())
        first = Turn(1, takes=self._budget.can_afford, compares=ranks.size > 1)
        self._shares: dict[str, Share] | None = {}
        """None from a comparison until its answer has been read."""
        if found := tier.recovery:
            compares, step = found.shares is None and ranks.size > 1, found.snapshot.checkpoint.step
            first = Turn(1, takes=True, compares=compares, slot=1 - found.slot, complete_step=step)
            self._shares = found.shares or {}
        self._schedule = SnapshotSchedule(ranks.store, ranks.rank, ranks.size, first, self._budget)
        self._background, self._may_overlap = BackgroundCopy(), True
        self._has_just_overlapped = False

    @property
    def are_faster_than_a_save(self) -> bool:
        return self._is_large and self._tier.is_open

    def at_boundary(
        self,
        is_ready: Callable[[int], bool],
        content: Callable[[], SnapshotContent],
        device: torch.device | None,
    ) -> None:
        """Take a snapshot if it is due, and `is_ready` after a wait of so many boundaries."""
        self._background.wait()
        if self._has_lost_store or not self._tier.is_open:
            return
        schedule = self._schedule
        # Peers may be copying still, and would publish the turn for this boundary just too late.
        awaits_peers, self._has_just_overlapped = self._has_just_overlapped, False
        with self._noting_lost_store():
            if not (turn := schedule.reach(awaits_peers=awaits_peers)):
                return
            report_snapshot(turn.complete_step)
            if turn.stop:
                self._tier.stop(turn.stop)
            elif (waited := schedule.boundary - turn.boundary) >= 0 and not turn.takes:
                schedule.finish_turn(None, 0)
            elif waited >= 0 and is_ready(waited):
                if device and device.type == "cuda":  # The steps that are still queued are not its cost.
                    torch.cuda.synchronize(device)
                with phase("save"), self._giving_up_at_an_error():
                    self._take_turn(turn, content)

    def take_last(self, content: Callable[[], SnapshotContent]) -> bool:
        """Take a snapshot here, whatever the budget, and return whether it and all its backups are whole.

        It is a collective, and none may follow.
        """
        tier, ranks, schedule = self._tier, self._ranks, self._schedule

        def where() -> tuple[int, int]:
            if not tier.is_open:
                raise CheckpointFailed(f"rank {ranks.rank} takes none")
            turn = schedule.reach()  # Some rank knows it, and all that do know the same.
            return schedule.round, turn.slot if turn else 0

        def describe() -> tuple[CheckpointInfo, dict[str, TensorEntry], dict[str, torch.Tensor]]:
            tier.finish_round(last_round)
            tier.wait_for_backups()
            taken = content()
            tensors = _with_pickles(taken)
            return taken.checkpoint, HeldTensors(tensors, ()).entries(), tensors

        def write() -> None:
            try:
                self._write(last_round + 1, slot, checkpoint, entries, tensors)
            finally:
                tier.finish_round(last_round + 1)
            if not tier.wait_for_backups():
                raise CheckpointFailed(f"rank {ranks.rank} could not fetch its backups")

        try:
            ranks.run_on_all(self._background.wait)
            last_round, slot = ranks.gather_and_broadcast(where, lambda each: tuple(map(max, zip(*each))))
            checkpoint, entries, tensors = ranks.run_on_all(describe)
            self._shares = ranks.scatter(
                lambda: comparable(entries), partial(assign_shares, hosts=tier.hosts)
            )
            ranks.run_on_all(write)
        except CheckpointFailed as error:
            say_on_rank0(f"cannot leave the state in memory, so it is saved: {error}")
            return False
        report_snapshot(checkpoint.step)
        return True

    def close(self) -> None:
        self._background.close()

    def _take_turn(self, turn: Turn, content: Callable[[], SnapshotContent]) -> None:
        began, collectives, number = time.monotonic(), collectives_started(), self._schedule.round
        if self._tier.is_backing_up(self._budget.spare_seconds):
            self._schedule.finish_turn(None, time.monotonic() - began)
            self._tier.finish_round(number)
            return
        taken = content()
        if collectives_started() != collectives:
            self._give_up(COLLECTIVE_STATE)
            return
        tensors = _with_pickles(taken)
        late = late_keys(tensors, taken.trained) if self._may_overlap and not turn.compares else set()
        held, cost = HeldTensors(tensors, late), partial(self._background.seconds_of_training, began)

        def take() -> None:
            with self._noting_lost_store(), self._giving_up_at_an_error():
                self._compare_or_write(turn, taken.checkpoint, held, cost)
                self._tier.finish_round(number)

        if late:
            self._has_just_overlapped = True
            self._background.start(take)
        else:
            take()

    def _compare_or_write(
        self, turn: Turn, checkpoint: CheckpointInfo, held: HeldTensors, cost: Callable[[], float]
    ) -> None:
        """Compare this rank's tensors with the others', or write its shares of them."""
        schedule, tier, entries = self._schedule, self._tier, held.entries()
        if turn.compares:
            self._shares, decide = None, partial(assign_shares, hosts=tier.hosts)
            schedule.finish_comparison(comparable(entries), cost(), decide)
            return
        if self._shares is None:
            self._shares = {key: Share(*each) for key, each in schedule.answer().items()}
        elif self._ranks.size > 1 and _has_outgrown(self._shares, entries):
            schedule.finish_turn(checkpoint.step, cost(), balance=1)
            return
        balance, size, is_first_use = self._write(
            schedule.round, turn.slot, checkpoint, entries, held.tensors
        )
        if held.have_changed():  # The script changes them by hand, and will again.
            self._may_overlap = False
            schedule.finish_turn(None, cost())
            return
        spent = min(cost(), size / _BYTES_PER_SECOND) if is_first_use else cost()
        if schedule.finish_turn(checkpoint.step, spent + tier.backup_cost, balance):
            report_snapshot(checkpoint.step)

    def _write(
        self,
        number: int,
        slot: int,
        checkpoint: CheckpointInfo,
        entries: dict[str, TensorEntry],
        tensors: dict[str, torch.Tensor],
    ) -> tuple[int, int, bool]:
        """Write this rank's shares. Return their balance, their size, and whether that allocated the file."""
        assert self._shares is not None
        shares = {key: self._shares.get(key, Share()) for key in entries}
        balance = sum(share.weight * int(entries[key].digest, 16) for key, share in shares.items())
        index = SnapshotIndex(checkpoint, self._ranks.rank, entries, balance)
        size = sum(entries[key].size for key, share in shares.items() if share.is_written)
        return balance, size, self._tier.write(number, slot, index, tensors, shares)

    @contextmanager
    def _noting_lost_store(self) -> Iterator[None]:
        try:
            yield
        except torch.distributed.DistError:
            self._has_lost_store = True  # Rank 0 has died. The next attempt needs the files.

    @contextmanager
    def _giving_up_at_an_error(self) -> Iterator[None]:
        try:
            yield
        except torch.distributed.DistError:
            raise
        except Exception as error:  # The training can do without. A fault of its own will show again.
            self._give_up(self._tier.describe_failure(error))

    def _give_up(self, reason: str) -> None:
        self._schedule.stop(reason)
        self._tier.stop(reason)


def _with_pickles(content: SnapshotContent) -> dict[str, torch.Tensor]:
    pickles = {
        pickle_key(name): torch.frombuffer(bytearray(each), dtype=torch.uint8)
        for name, each in content.pickles.items()
    }
    return {**content.tensors, **pickles}


def _has_outgrown(shares: dict[str, Share], entries: dict[str, TensorEntry]) -> bool:
    """Return whether much of the state is new since the comparison, as after an optimizer's first step."""
    sizes = {key: size for key, (_, size) in comparable(entries).items()}
    return 8 * sum(sizes[key] for key in sizes.keys() - shares.keys()) > sum(sizes.values())
