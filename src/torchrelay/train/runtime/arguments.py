"""Checks of the arguments that a Session and the callbacks have in common."""

from __future__ import annotations

import math
from contextlib import suppress
from datetime import timedelta

from torchrelay.protocol.units import parse_duration


def seconds(duration: str | timedelta, argument: str) -> float:
    """Parse a duration as the command line writes it: `90s`, `10m`, `1h30m`."""
    total = 0.0
    if isinstance(duration, timedelta):
        total = duration.total_seconds()
    elif isinstance(duration, str):
        with suppress(ValueError):
            total = parse_duration(duration)
    if total <= 0:
        raise ValueError(f"{argument}={duration!r} is not a duration such as '90s', '10m' or '1h30m'")
    return total


def positive(argument: str, count: object) -> int:
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise ValueError(f"{argument}={count!r} is not a positive whole number")
    return count


def steps_and_seconds(save_every: str | timedelta | int | None) -> tuple[int | None, float]:
    """Return the interval between periodic saves. The one that does not apply is None, or infinite."""
    if isinstance(save_every, int):
        return positive("save_every", save_every), math.inf
    return None, math.inf if save_every is None else seconds(save_every, "save_every")
