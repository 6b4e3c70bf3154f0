"""Lets the code that a resume runs again draw the random numbers that it drew the first time.

It may split the data, or choose something for an epoch. So the random state is saved as it was at the entry,
at the epoch's start and after the last few loops.
"""

from __future__ import annotations

from typing import Any

from torchrelay.train.runtime.digests import digest
from torchrelay.train.runtime.rng import RandomState

ENTRY, EPOCH = "entry", "epoch"
_LOOPS_KEPT = 8


class RandomMarks:
    def __init__(self, random: RandomState) -> None:
        self._random = random
        self.states: dict[str, dict[str, Any]] = {}

    def load(self, own: dict[str, Any], other: dict[str, Any] | None) -> None:
        """After a resize, `other` is another old rank's: only generators that were equal are replayed."""
        self.states = (
            own
            if other is None
            else {place: _common(each, other.get(place, {})) for place, each in own.items()}
        )

    def record(self, place: str) -> None:
        self.states[place] = self._random.state_dict()
        for old in [each for each in self.states if each not in (ENTRY, EPOCH)][:-_LOOPS_KEPT]:
            del self.states[old]

    def replay(self, place: str) -> None:
        self._random.load_state_dict(self.states.get(place, {}))


def _common(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    return {stream: each for stream, each in one.items() if digest(each) == digest(other.get(stream))}
