"""Read the launcher's variables, on use since a rank may be forked later, and check a script's arguments."""

from __future__ import annotations

import hashlib
import math
import os
import sys
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from torchrelay.protocol.launch import SAVE_GRACE_VARIABLE
from torchrelay.protocol.units import parse_duration
from torchrelay.protocol.variables import (
    ATTEMPT_VARIABLE,
    ELASTIC_VARIABLE,
    JOB_UID_VARIABLE,
    JOB_VARIABLE,
    OUTPUT_VARIABLE,
)
from torchrelay.train.errors import FolderRefused


class AttemptInfo(NamedTuple):
    """The job and attempt that this process belongs to."""

    job: str
    """Empty if nothing tells this job from another."""
    number: int
    supervised: bool
    name: str = ""
    """The job's NAMESPACE/NAME, if it has one."""
    run: str = ""
    """`job`, if no later job can have the same. A torchrun `--rdzv-id` may well be used again."""


def this_attempt() -> AttemptInfo:
    uid, supervised = os.environ.get(JOB_UID_VARIABLE, ""), save_grace() is not None
    job = uid or os.environ.get("TORCHELASTIC_RUN_ID", "none")
    job = "" if job == "none" else job
    restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT") or 0)
    number = int(os.environ.get(ATTEMPT_VARIABLE) or restarts + 1)
    return AttemptInfo(
        job, number, supervised, os.environ.get(JOB_VARIABLE, ""), job if uid or supervised else ""
    )


def is_elastic() -> bool:
    """Return whether the job may be resized without being asked to."""
    fewest, _, most = os.environ.get("PET_NNODES", "").partition(":")
    return bool(os.environ.get(ELASTIC_VARIABLE)) or most not in ("", fewest)


def arguments_digest() -> str:
    return hashlib.sha256(repr(sys.argv[1:]).encode(errors="replace")).hexdigest()[:16]


def save_grace() -> float | None:
    """Return the seconds from SIGTERM to SIGKILL, if known."""
    grace = os.environ.get(SAVE_GRACE_VARIABLE)
    return float(grace) if grace else None


def default_directory() -> str:
    if output := os.environ.get(OUTPUT_VARIABLE):
        return output
    raise FolderRefused(
        f"the checkpoints have no directory, and {OUTPUT_VARIABLE} is not set: "
        "give a path or URL, or run the job with --output"
    )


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


def share(argument: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value <= 1:
        raise ValueError(f"{argument}={value!r} is not a share from 0 to 1, such as 0.03")
    return value


def steps_and_seconds(save_every: str | timedelta | int | None) -> tuple[int | None, float]:
    """Return the interval between periodic saves. The one that does not apply is None, or infinite."""
    if isinstance(save_every, int):
        return positive("save_every", save_every), math.inf
    return None, math.inf if save_every is None else seconds(save_every, "save_every")
