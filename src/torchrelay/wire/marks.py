"""What a rank tells a drill, as lines of its log. Those that it wrote outlive it, even after SIGKILL."""

from __future__ import annotations

import json
from typing import NamedTuple

PLANNED, SUDDEN = "planned", "sudden"
"""The values of DRILL_VARIABLE: how the first fault comes."""

_PREFIX = b"torchrelay-drill "


class Step(NamedTuple):
    """One optimizer step. Rank 0 tells of each, and the other ranks of their first."""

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


_KINDS = {kind.__name__: kind for kind in (Step, Start, Save)}


def write_mark(mark: Step | Start | Save) -> bytes:
    return _PREFIX + json.dumps([type(mark).__name__, *mark], separators=(",", ":")).encode() + b"\n"


def read_mark(line: bytes) -> tuple[bytes, Step | Start | Save | None]:
    """The script's own part of a line, such as a progress bar, and the mark that follows it."""
    own, prefix, rest = line.rpartition(_PREFIX)
    if not prefix:
        return line, None
    try:
        kind, *fields = json.loads(rest)
        mark: Step | Start | Save = _KINDS[kind](*fields)
    except (ValueError, TypeError, KeyError):
        return line, None
    return own, mark
