"""Read the launcher's environment variables. They are read on use, since a rank may be forked later."""

from __future__ import annotations

import hashlib
import os
import sys
from pathlib import Path
from typing import NamedTuple

from torchrelay.protocol.launch import DURABLE_VARIABLE, SAVE_GRACE_VARIABLE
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


def require_durable(directory: Path) -> None:
    """Refuse a directory that is on no volume which outlives the pod."""
    mounts = os.environ.get(DURABLE_VARIABLE)
    if mounts is None:
        return
    real = directory.resolve()
    volumes = [Path(mount).resolve() for mount in mounts.split(os.pathsep) if mount]
    if not any(volume == real or volume in real.parents for volume in volumes):
        choice = f"use a directory under {' or '.join(map(str, volumes))}, or " if volumes else ""
        raise FolderRefused(
            f"checkpoints in {real} would die with the pod: {choice}mount a volume with --data PVC:/path"
        )
