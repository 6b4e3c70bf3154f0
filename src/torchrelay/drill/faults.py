"""The faults that a drill knows. The command line loads this file for its help."""

EVICT, RESIZE, KILL, HANG = "evict", "resize", "kill", "hang"

PLANNED = (EVICT, RESIZE)
"""The ranks get SIGTERM and the time to save."""

ALL = (*PLANNED, KILL, HANG)
"""Planned ones first: their saves spare the others the wait for a periodic one."""

HANG_SECONDS = 3
"""The job's `--hang-after`, for as long as a rank is frozen. At all other times it has none."""


def other_size(size: int, fewest: int, most: int | None) -> int | None:
    """What to resize to, and back from. Smaller if it can be, so that no more hardware is needed."""
    smaller = max(size // 2, fewest, 1)
    if smaller < size:
        return smaller
    return size + 1 if most is None or size < most else None
