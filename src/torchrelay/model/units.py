"""Format durations, and parse and format resource quantities and sets of replica indexes."""

import math
import re
from collections.abc import Iterable
from fractions import Fraction
from itertools import groupby


def short_duration(seconds: float) -> str:
    """Format a duration in its largest whole unit only: 14s, 3m, 2h, 5d, 1y."""
    for unit, length in (("y", 365 * 86400), ("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{int(seconds // length)}{unit}"
    return f"{max(0, int(seconds))}s"


def precise_duration(seconds: float) -> str:
    """Format a duration to about three digits: 4ms, 0.21s, 12.3s, 4m12s, 9h58m, 3d04h."""
    if seconds <= 0:
        return "0s"
    if seconds < 0.0095:
        return f"{max(1, round(seconds * 1000))}ms"
    if seconds < 59.95:
        return f"{seconds:.{2 if seconds < 0.995 else 1}f}s"
    if (whole := round(seconds)) < 3600:
        return f"{whole // 60}m{whole % 60:02}s"
    if (minutes := round(seconds / 60)) < 48 * 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    hours = round(seconds / 3600)
    return f"{hours // 24}d{hours % 24:02}h"


def readable_rate(steps_per_second: float) -> str:
    """Format a speed to three digits: 12.3 steps/s, or below one a second 4.50 s/step."""
    is_slow = 0 < steps_per_second < 1
    number = 1 / steps_per_second if is_slow else steps_per_second
    decimals = 0 if number >= 99.95 or not number else 1 if number >= 9.995 else 2
    return f"{number:.{decimals}f} {'s/step' if is_slow else 'steps/s'}"


_DECIMAL = {"n": -3, "u": -2, "m": -1, "k": 1, "M": 2, "G": 3, "T": 4, "P": 5, "E": 6}
_BINARY = ("Ki", "Mi", "Gi", "Ti", "Pi", "Ei")
_UNITS = {
    "": Fraction(1),
    **{suffix: Fraction(1000) ** power for suffix, power in _DECIMAL.items()},
    **{suffix: Fraction(1024) ** power for power, suffix in enumerate(_BINARY, start=1)},
}
_MAX_EXPONENT = 30


def parse_quantity(quantity: str | float) -> Fraction:
    """Return the value of a Kubernetes quantity that the schema has accepted."""
    parts = re.fullmatch(r"([-+.\d]+)(?:[eE]([-+]?\d+)|(.*))", str(quantity))
    assert parts, quantity
    number, exponent, suffix = parts.groups()
    power = max(-_MAX_EXPONENT, min(_MAX_EXPONENT, float(exponent or 0)))
    return Fraction(number[:40]) * Fraction(10) ** int(power) * _UNITS[suffix or ""]


def format_quantity(amount: Fraction) -> str:
    if amount.denominator != 1:
        return f"{math.ceil(amount * 1000)}m"
    suffix = next((each for each in reversed(_BINARY[1:]) if amount and not amount % _UNITS[each]), "")
    return f"{amount / _UNITS[suffix]}{suffix}"


def readable_size(size: int) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def format_indexes(indexes: Iterable[int]) -> str:
    """Format indexes as a batch Job does, `0-3,7`, which stays short for thousands of pods."""
    runs = (
        [index for _, index in run]
        for _, run in groupby(enumerate(sorted(indexes)), lambda at: at[1] - at[0])
    )
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def parse_indexes(text: str) -> set[int]:
    runs = re.findall(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", text)
    return {index for first, last in runs for index in range(int(first), int(last or first) + 1)}
