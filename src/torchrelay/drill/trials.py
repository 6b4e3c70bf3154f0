"""The faults that a drill injects, and its results. Times come from the ranks, not from the job's history."""

from msgspec import Struct

EVICT, RESIZE, KILL, HANG = "evict", "resize", "kill", "hang"

PLANNED_FAULTS = (EVICT, RESIZE)
"""The ranks get SIGTERM and the time to save."""

FAULTS = (*PLANNED_FAULTS, KILL, HANG)
"""Planned ones first: their saves spare the others the wait for a periodic one."""

HANG_SECONDS = 3
"""The job's `--hang-after`, for as long as a rank is frozen. At all other times it has none."""

RESUMED, FAILED, UNKNOWN, SKIPPED, REFUSED = "resumed", "failed", "unknown", "skipped", "refused"
CONTINUES, RESTARTS, REPEATS, SKIPS = "continues", "restarts", "repeats", "skips"
"""What the data does after a fault, unless that is UNKNOWN."""


def other_size(size: int, fewest: int, most: int | None) -> int | None:
    """Return the size to resize to, if any. It is smaller if possible, so that no more hardware is needed."""
    smaller = max(size // 2, fewest, 1)
    if smaller < size:
        return smaller
    return size + 1 if most is None or size < most else None


class Trial(Struct, frozen=True, kw_only=True, rename="camel"):
    """The result of one fault. Steps are optimizer steps."""

    fault: str
    target: str = ""
    """Such as `rank 1`."""
    outcome: str = UNKNOWN
    reason: str = ""
    """Why it did not resume, and what to do."""
    attempt: int | None = None
    """The one that the fault ended."""
    last_step: int | None = None
    resumed_step: int | None = None
    resumed_from: str = ""
    """`memory` or `storage`."""
    steps_lost: int | None = None
    pause_seconds: float | None = None
    """From the last step before it to the first step after."""
    stepping_seconds: float | None = None
    """From the first step of the attempt that it ended to the last."""
    redone_seconds: float | None = None
    """The part of that which went on steps that had been taken before."""
    judged_by: str = ""
    data: str = ""
    """Empty unless the weights came back."""
    notes: tuple[str, ...] = ()


class DrillReport(Struct, frozen=True, kw_only=True, rename="camel"):
    """The result of a whole drill."""

    job: str
    passed: bool
    problem: str
    """Why it did not pass, and what to do."""
    trials: tuple[Trial, ...]
    notes: tuple[str, ...]
    log: tuple[str, ...]
    """The end of the script's output, if it did not pass."""
