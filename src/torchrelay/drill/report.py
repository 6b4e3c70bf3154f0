"""What a drill found. Its times are the ranks' own, and owe nothing to the job's history."""

from msgspec import Struct

RESUMED, FAILED, UNKNOWN, SKIPPED, REFUSED = "resumed", "failed", "unknown", "skipped", "refused"
CONTINUES, RESTARTS, REPEATS, SKIPS = "continues", "restarts", "repeats", "skips"
"""What the data does after a fault, unless that is UNKNOWN."""


class Trial(Struct, frozen=True, kw_only=True, rename="camel"):
    """One fault. Steps are optimizer steps."""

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


class Report(Struct, frozen=True, kw_only=True, rename="camel"):
    job: str
    passed: bool
    problem: str
    """Why it did not pass, and what to do."""
    trials: tuple[Trial, ...]
    notes: tuple[str, ...]
    log: tuple[str, ...]
    """The end of the script's output, if it did not pass."""
