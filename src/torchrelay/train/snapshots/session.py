"""A Session's snapshots. Between steps, each rank copies its share of the live tensors, with no barrier."""

from __future__ import annotations

import time
from contextlib import contextmanager
from functools import partial
from typing import Callable, Iterator, NamedTuple, Sequence

import torch

from torchrelay.protocol.checkpoints import CheckpointInfo
from torchrelay.train.runtime.ranks import RankGroup, collectives_started, local_of
from torchrelay.train.runtime.reporting import phase, report_snapshot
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
        bucket = Budget(budget, size / _BYTES_PER_SECOND, time.monotonic())
        first = Turn(1, takes=bucket.can_afford, compares=ranks.size > 1)
        self._shares: dict[str, Share] | None = {}
        """None from a comparison until its answer has been read."""
        if found := tier.recovery:
            compares, step = found.shares is None and ranks.size > 1, found.snapshot.checkpoint.step
            first = Turn(1, takes=True, compares=compares, slot=1 - found.slot, complete_step=step)
            self._shares = found.shares or {}
        self._schedule = SnapshotSchedule(ranks.store, ranks.rank, ranks.size, first, bucket)
        self._background, self._may_overlap = BackgroundCopy(), True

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
        with self._noting_lost_store():
            if not (turn := schedule.reach()):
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

    def close(self) -> None:
        self._background.close()

    def _take_turn(self, turn: Turn, content: Callable[[], SnapshotContent]) -> None:
        began, collectives, number = time.monotonic(), collectives_started(), self._schedule.round
        if self._tier.is_backing_up():
            self._schedule.finish_turn(None, time.monotonic() - began)
            self._tier.finish_round(number)
            return
        checkpoint, pickles, tensors, trained = content()
        if collectives_started() != collectives:
            self._give_up(COLLECTIVE_STATE)
            return
        for name, pickled in pickles.items():
            tensors[pickle_key(name)] = torch.frombuffer(bytearray(pickled), dtype=torch.uint8)
        late = late_keys(tensors, trained) if self._may_overlap and not turn.compares else set()
        held, cost = HeldTensors(tensors, late), partial(self._background.seconds_of_training, began)

        def take() -> None:
            with self._noting_lost_store(), self._giving_up_at_an_error():
                self._compare_or_write(turn, checkpoint, held, cost)
                self._tier.finish_round(number)

        if late:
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
        shares = {key: self._shares.get(key, Share()) for key in entries}
        balance = sum(share.weight * int(entries[key].digest, 16) for key, share in shares.items())
        index = SnapshotIndex(checkpoint, self._ranks.rank, entries, balance)
        is_first_use = tier.write(schedule.round, turn.slot, index, held.tensors, shares)
        if held.have_changed():  # The script changes them by hand, and will again.
            self._may_overlap = False
            schedule.finish_turn(None, cost())
            return
        size = sum(entries[key].size for key, share in shares.items() if share.is_written)
        spent = min(cost(), size / _BYTES_PER_SECOND) if is_first_use else cost()
        if schedule.finish_turn(checkpoint.step, spent + tier.backup_cost, balance):
            report_snapshot(checkpoint.step)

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


def _has_outgrown(shares: dict[str, Share], entries: dict[str, TensorEntry]) -> bool:
    """Return whether much of the state is new since the comparison, as after an optimizer's first step."""
    sizes = {key: size for key, (_, size) in comparable(entries).items()}
    return 8 * sum(sizes[key] for key in sizes.keys() - shares.keys()) > sum(sizes.values())
