"""The log lines by which a rank reports to a drill. They outlive the rank, even after SIGKILL."""

from __future__ import annotations

import heapq
import json
from typing import Iterable, NamedTuple, Sequence, Union

PLANNED, SUDDEN, UNDISTURBED = "planned", "sudden", "undisturbed"
"""The values of DRILL_VARIABLE: how the first fault comes, or that none does."""
SKETCH_SIZE = 48
"""Small enough for a mark to pass through a pipe in one atomic write."""

_PREFIX = b"torchrelay-drill "


class Step(NamedTuple):
    """One optimizer step of one rank."""

    attempt: int
    rank: int
    number: int
    """Within the attempt, from 1."""
    at: float
    """The Unix time of its end."""
    before: int
    after: int
    """Fingerprints of the optimizer's parameters."""
    layout: int = 0
    """A fingerprint of their shapes on this rank."""
    reported: int | None = None
    """The step that the script had last reported."""


class Sketch(NamedTuple):
    """A rank's weights and inputs at one step, as MinHash sketches.

    Merging those of all ranks gives the same sketch however the weights are sharded or the batch is dealt.
    """

    attempt: int
    rank: int
    number: int
    world_size: int
    shapes: Sequence[int] = ()
    """A sketch of the global shapes of the optimizer's parameters."""
    before: Sequence[int] | None = None
    """A sketch of the elements at fixed global positions. None if it is the previous step's `after`."""
    after: Sequence[int] = ()
    samples: Sequence[int] = ()
    """A sketch of the rows of the inputs that the step trained on."""
    begins_epoch: bool = False
    """A DataLoader gave its first batch."""
    is_synthetic: bool = False
    """At every step so far, the inputs came from torch's random generator."""


class Start(NamedTuple):
    """What rank 0 found at an attempt's first optimizer step."""

    attempt: int
    saves_on_request: bool = False
    is_grouped: bool = False
    lacks_optimizer_state: bool = False
    is_rounded: bool = False
    """The parameters would fit in 16 bits, though they have more."""


class Save(NamedTuple):
    """A rank's first checkpoint of an attempt is complete."""

    attempt: int
    place: str = ""
    is_outside_output: bool = False


Mark = Union[Step, Sketch, Start, Save]
_KINDS = {kind.__name__: kind for kind in (Step, Sketch, Start, Save)}


def min_hash(hashes: Iterable[int]) -> tuple[int, ...]:
    """Return the bottom-k sketch of a set of hashes. That of several sketches is that of their union."""
    return tuple(heapq.nsmallest(SKETCH_SIZE, set(hashes)))


def write_mark(mark: Mark) -> bytes:
    return _PREFIX + json.dumps([type(mark).__name__, *mark], separators=(",", ":")).encode() + b"\n"


def read_mark(line: bytes) -> tuple[bytes, Mark | None]:
    """Split a line into the script's own text, such as a progress bar, and the marker after it."""
    own, prefix, rest = line.rpartition(_PREFIX)
    if not prefix:
        return line, None
    try:
        kind, *fields = json.loads(rest)
        mark: Mark = _KINDS[kind](*fields)
    except (ValueError, TypeError, KeyError):
        return line, None
    return own, mark
