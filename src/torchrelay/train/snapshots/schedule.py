"""How the ranks agree where to take snapshots, within a budget of training time and with no barrier.

They go in rounds, through the store. A round's `Turn` names a boundary. Each rank does its part there, adds
to a counter and trains on. The last to do so sees from the sum whether all have the same snapshot, and
publishes the next turn. So no rank overwrites the older of its two snapshots until all have the newer.

Before the first snapshot, and whenever their replicas have come to differ, they spend a turn on comparing
their tensors, from which the last rank works out each one's shares.
"""

from __future__ import annotations

import json
import math
import time
import zlib
from typing import Any, Callable, NamedTuple

DEFAULT_BUDGET = 0.03

_LONGEST_STRIDE, _LONGEST_STRIDE_SECONDS = 50, 0.1
"""The pace of steps may change, so turns are at most so many boundaries apart, or so many seconds."""
_LONGEST_LEAD = 1024
_POLL_SECONDS = 0.002
_CREDIT_SECONDS = 10
"""How much training time's budget may be saved up, to even out slow copies."""
_ADVANCE_SECONDS = 1
"""What an attempt may spend on its first snapshot before it has earned any, to cover its first steps."""
_RANK_BITS, _MARK_BITS = 20, 22
_BALANCE_MODULUS = 1 << 62 - _RANK_BITS


class Turn(NamedTuple):
    boundary: int = 0
    takes: bool = False
    """Whether to take a snapshot there. Otherwise the ranks only measure their pace."""
    compares: bool = False
    """Whether the ranks lack their shares, so that a turn that `takes` goes to a comparison."""
    slot: int = 0
    """The file to write. The other has the newest snapshot that all ranks have."""
    complete_step: int | None = None
    """That snapshot's step."""
    lead: int = 1
    """The shortest stride. It grows while ranks are so far apart that some hear of a turn too late."""
    stop: str = ""
    """Why there are no more turns."""


def is_balanced(balance: int) -> bool:
    """Return whether a sum of all ranks' weighted digests shows that their replicas agree."""
    return balance % _BALANCE_MODULUS == 0


class Budget:
    """A token bucket of seconds, which fills at `share` of the time that passes."""

    def __init__(self, share: float, cost: float, now: float) -> None:
        self._share, self.cost, self._credit = share, cost, float(_ADVANCE_SECONDS)
        self._at, self._boundary, self._has_advance = now, 0, True
        self._unused_advance = 0.0

    @property
    def can_afford(self) -> bool:
        return self.cost <= self._credit

    @property
    def spare_seconds(self) -> float:
        """How long a rank may wait for others, and still afford its snapshot."""
        return max(0, self._credit - self.cost)

    def spend(self, seconds: float) -> None:
        self._credit -= seconds

    def record(self, cost: float) -> None:
        """Note what a snapshot has cost, before `plan` books it. The first one ends the advance."""
        self.cost = cost
        if self._has_advance:
            self._unused_advance = max(0, self._credit - 2 * cost)
            self._credit, self._has_advance = self._credit - self._unused_advance, False

    def restore_advance(self) -> None:
        """Give back what was left of the advance, as the snapshot that ended it has come to nothing."""
        self._credit, self._unused_advance, self._has_advance = self._credit + self._unused_advance, 0, True

    def plan(self, boundary: int, now: float, spent: float) -> tuple[int, bool]:
        """Book `spent` seconds. Return the stride to the next turn, and whether it can afford a snapshot."""
        elapsed, passed = now - self._at, boundary - self._boundary
        most = max(self._share * _CREDIT_SECONDS, 2 * self.cost, _ADVANCE_SECONDS * self._has_advance)
        self._credit = min(self._credit + self._share * elapsed, most) - spent
        self._at, self._boundary = now, boundary
        if not (passed and elapsed):
            return 1, False
        pace = elapsed / passed
        stride = max(1, math.ceil((self.cost - self._credit) / (self._share * pace)))
        # The first steps tell little of the pace.
        longest = min(max(_LONGEST_STRIDE, int(_LONGEST_STRIDE_SECONDS / pace)), 2 * boundary)
        return min(stride, longest), stride <= longest


class SnapshotSchedule:
    """This rank's part in the rounds. `store` is the ranks' own, and its errors are passed on."""

    def __init__(self, store: Any, rank: int, size: int, first: Turn, budget: Budget) -> None:
        self._store, self._rank, self._size, self._budget = store, rank, size, budget
        self.round = 0
        self._turn: Turn | None = first
        self._resumed_step = first.complete_step
        self.boundary = -1

    def reach(self, *, awaits_peers: bool = False) -> Turn | None:
        """Pass a boundary, and return the current turn if this rank has heard of it.

        With `awaits_peers` it waits for that, as far as the budget has room.
        """
        self.boundary += 1
        began, waited = time.monotonic(), 0.0
        while self._turn is None:
            if self._store.check([self._key("turn")]):
                self._turn = Turn(*json.loads(self._store.get(self._key("turn"))))
            elif awaits_peers and waited < self._budget.spare_seconds:
                time.sleep(_POLL_SECONDS)
                waited = time.monotonic() - began
            else:
                break
        self._budget.spend(waited)
        return self._turn

    def finish_turn(self, step: int | None, spent: float, balance: int = 0) -> bool:
        """End this rank's turn, with a snapshot of `step` or with none. Return whether all now have that."""
        if step is not None:
            self._budget.record(spent)
        if not is_balanced(balance):
            self._store.add(self._key("balance"), balance % _BALANCE_MODULUS)
        is_complete = False

        def conclude(turn: Turn) -> Turn:
            nonlocal is_complete
            if step is None:
                return turn
            is_complete = is_balanced(self._store.add(self._key("balance", -1), 0))
            if is_complete:
                return turn._replace(slot=1 - turn.slot, complete_step=step)
            return turn._replace(compares=True)

        self._finish(step, spent, conclude)
        return is_complete

    def finish_comparison(self, offer: Any, spent: float, decide: Callable[[list[Any]], list[Any]]) -> None:
        """End this rank's turn with an offer. The last rank turns all offers into an answer for each."""

        def conclude(turn: Turn) -> Turn:
            offers = [json.loads(self._store.get(f"snapshots/offer/{rank}")) for rank in range(self._size)]
            for rank, answer in enumerate(decide(offers)):
                self._store.set(f"snapshots/answer/{rank}", json.dumps(answer))
            return turn._replace(compares=False)

        if self._turn and self._turn.complete_step == self._resumed_step:
            self._budget.restore_advance()
        self._store.set(f"snapshots/offer/{self._rank}", json.dumps(offer))
        self._finish("comparison", spent, conclude)

    def answer(self) -> Any:
        """Return this rank's answer from the last comparison."""
        return json.loads(self._store.get(f"snapshots/answer/{self._rank}"))

    def stop(self, reason: str) -> None:
        """End the rounds for all ranks, in place of finishing this turn."""
        self._store.set(self._key("turn", 1), json.dumps(Turn(stop=reason)))

    def _finish(self, work: object, spent: float, conclude: Callable[[Turn], Turn]) -> None:
        """Count this rank. The last one publishes the next turn, after `conclude` if all did alike."""
        turn = self._turn
        assert turn
        stride, takes = self._budget.plan(self.boundary, time.monotonic(), spent)
        # The counter's low bits count ranks. Its high bits add up to a known sum only if all did the same.
        own = 1 + (zlib.crc32(f"{self.boundary} {work}".encode()) % (1 << _MARK_BITS) << _RANK_BITS)
        total = self._store.add(self._key("done"), own)
        self.round, self._turn = self.round + 1, None
        if total % (1 << _RANK_BITS) < self._size:
            return
        is_alike = total == own * self._size
        lead = max(1, turn.lead * 7 // 8) if is_alike else min(2 * turn.lead, _LONGEST_LEAD)
        turn = turn._replace(boundary=self.boundary + max(stride, lead), takes=takes, lead=lead)
        self._turn = conclude(turn) if is_alike else turn
        self._store.set(self._key("turn"), json.dumps(self._turn))
        for name in ("turn", "done", "balance"):
            self._store.delete_key(self._key(name, -1))

    def _key(self, name: str, rounds_ahead: int = 0) -> str:
        return f"snapshots/{self.round + rounds_ahead}/{name}"
