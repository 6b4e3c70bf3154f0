"""GPU times, shares and ticks in a few characters. What is not nothing never reads as nothing."""

import math

from torchrelay.model.units import precise_duration

_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
_ROUND_STEPS = (
    *(milliseconds / 1000 for milliseconds in (1, 2, 5, 10, 20, 50, 100, 200, 500)),
    *(amount * size for size in (1, 60) for amount in (1, 2, 5, 10, 15, 30)),
    *(hours * 3600 for hours in (1, 2, 3, 6, 12)),
)


def gpu_time(seconds: float, total: float) -> str:
    """In hours, as GPUs are billed, unless all of it is less than one."""
    if total < 3600:
        return precise_duration(seconds)
    return "<0.1 h" if 0 < seconds < 180 else f"{seconds / 3600:,.1f} h"


def percent(share: float) -> str:
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 - 1e-9 else f"{share:.1%}"


def ticks(start: float, end: float, most: int) -> list[tuple[float, str]]:
    """Round moments in that stretch, with their labels. No more than `most` steps lie between its ends."""
    least = (end - start) / most
    step = next((each for each in _ROUND_STEPS if each >= least), math.ceil(least / 86400) * 86400)
    moments = (index * step for index in range(math.ceil(start / step), math.floor(end / step) + 1))
    return [(moment, _exactly(moment)) for moment in moments]


def _exactly(seconds: float) -> str:
    rest, parts = round(seconds, 3), []
    for unit, size in _UNITS:
        amount = rest // size if size > 1 else round(rest, 3)
        rest -= amount * size
        parts += [f"{amount:g}{unit}"] if amount else []
    return "".join(parts) or "0"
