"""How the ranks agree where to take snapshots, within a budget of training time and with no barrier.

They go in rounds, through the store. A round's `Turn` names a boundary. Each rank does its part there, adds
to a counter and trains on. The last to do so sees from the sum whether all have the same snapshot, and
publishes the next turn. So no rank overwrites the older of its two snapshots until all have the newer.
"""

from __future__ import annotations

import json
import math
import time
import zlib
from typing import Any, NamedTuple

_LONGEST_STRIDE, _LONGEST_STRIDE_SECONDS = 50, 0.1
"""The pace of steps may change, so turns are at most so many boundaries apart, or so many seconds."""
_LONGEST_LEAD = 1024
_CREDIT_SECONDS = 10
"""How much training time's budget may be saved up, to even out slow copies."""
_ADVANCE_SECONDS = 1
"""What an attempt may spend before it has earned any, so that its first steps are covered too."""
_RANK_BITS, _MARK_BITS = 20, 22


class Turn(NamedTuple):
    boundary: int = 0
    takes: bool = False
    """Whether to take a snapshot there. Otherwise the ranks only measure their pace."""
    slot: int = 0
    """The file to write. The other has the newest snapshot that all ranks have."""
    complete_step: int | None = None
    """That snapshot's step."""
    lead: int = 1
    """The shortest stride. It grows while ranks are so far apart that some hear of a turn too late."""
    stop: str = ""
    """Why there are no more turns."""


class Budget:
    """A token bucket of seconds, which fills at `share` of the time that passes."""

    def __init__(self, share: float, cost: float, now: float) -> None:
        self._share, self.cost, self._credit = share, cost, min(2 * cost, _ADVANCE_SECONDS)
        self._at, self._boundary = now, 0

    def plan(self, boundary: int, now: float, spent: float) -> tuple[int, bool]:
        """Book `spent` seconds. Return the stride to the next turn, and whether it can afford a snapshot."""
        elapsed, passed = now - self._at, boundary - self._boundary
        most = max(self._share * _CREDIT_SECONDS, 2 * self.cost)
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

    def __init__(self, store: Any, size: int, first: Turn, budget: Budget) -> None:
        self._store, self._size, self._budget = store, size, budget
        self._round = 0
        self._turn: Turn | None = first
        self.boundary = -1

    def reach(self) -> Turn | None:
        """Pass a boundary, and return the current turn if this rank has heard of it."""
        self.boundary += 1
        if self._turn is None and self._store.check([self._key("turn")]):
            self._turn = Turn(*json.loads(self._store.get(self._key("turn"))))
        return self._turn

    def finish_turn(self, step: int | None, spent: float) -> bool:
        """End this rank's turn, with a snapshot of `step` or with none. Return whether all now have that."""
        turn = self._turn
        assert turn
        if step is not None:
            self._budget.cost = spent
        stride, takes = self._budget.plan(self.boundary, time.monotonic(), spent)
        # The counter's low bits count ranks. Its high bits add up to a known sum only if all did the same.
        own = 1 + (zlib.crc32(f"{self.boundary} {step}".encode()) % (1 << _MARK_BITS) << _RANK_BITS)
        total = self._store.add(self._key("done"), own)
        self._round, self._turn = self._round + 1, None
        if total % (1 << _RANK_BITS) < self._size:
            return False
        is_alike = total == own * self._size
        is_complete = is_alike and step is not None
        lead = max(1, turn.lead * 7 // 8) if is_alike else min(2 * turn.lead, _LONGEST_LEAD)
        self._turn = turn._replace(boundary=self.boundary + max(stride, lead), takes=takes, lead=lead)
        if is_complete:
            self._turn = self._turn._replace(slot=1 - turn.slot, complete_step=step)
        self._store.set(self._key("turn"), json.dumps(self._turn))
        for name in ("turn", "done"):
            self._store.delete_key(self._key(name, -1))
        return is_complete

    def stop(self, reason: str) -> None:
        """End the rounds for all ranks, in place of finishing this turn."""
        self._store.set(self._key("turn", 1), json.dumps(Turn(stop=reason)))

    def claim(self, pool: str, size: int) -> int:
        """Add to the bytes that this turn's ranks want of a pool of memory. Return the sum so far."""
        return int(self._store.add(self._key(f"claims/{pool}"), size))

    def _key(self, name: str, rounds_ahead: int = 0) -> str:
        return f"snapshots/{self._round + rounds_ahead}/{name}"
