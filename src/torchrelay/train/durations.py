"""Durations as the command line writes them: `90s`, `10m`, `1h30m`."""

from __future__ import annotations

import re
from datetime import timedelta

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h|d)")


def seconds(duration: str | timedelta, argument: str) -> float:
    total = 0.0
    if isinstance(duration, timedelta):
        total = duration.total_seconds()
    elif isinstance(duration, str) and not _PART.sub("", duration):
        total = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(duration))
    if total <= 0:
        raise ValueError(f"{argument}={duration!r} is not a duration such as '90s', '10m' or '1h30m'")
    return total
