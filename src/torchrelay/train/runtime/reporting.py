"""Report this rank's steps, saves and phases to the agent, and print messages for the user."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Iterator

import torch.distributed as dist

from torchrelay.protocol.shared_progress import SharedProgress
from torchrelay.train.runtime.config import seconds

_STORAGE_PHASES = ("load", "save")
_SECONDS_FOR_A_TRY = 600.0

_open_phases: list[tuple[str, float]] = []
_storage_is_down = threading.Event()
_has_given_total = False
_reported_step = 0


@lru_cache(maxsize=1)
def _shared_progress(process: int) -> SharedProgress | None:
    """Open this rank's shared progress. It is cached by pid, so that a fork opens its own."""
    return SharedProgress.of_this_rank()


def progress(step: int, total_steps: int | None = None) -> None:
    """Report that `step` steps are done, of `total_steps`. Does nothing in a job that is not supervised."""
    global _has_given_total, _reported_step
    if shared := _shared_progress(os.getpid()):
        shared.set_step(_reported_step := int(step))
    if total_steps is not None:
        _has_given_total = True
        _report_total(total_steps)


def advance_to(step: int) -> None:
    """Report a logged step, unless `progress` has reported a later one. It may be an epoch's number."""
    if shared := _shared_progress(os.getpid()):
        shared.set_step(max(int(step), _reported_step))


def estimate_total(total_steps: float) -> None:
    """Report the step at which the training should end, unless the script has said so itself."""
    if not _has_given_total:
        _report_total(total_steps)


def _report_total(total_steps: float) -> None:
    if shared := _shared_progress(os.getpid()):
        shared.set_total_steps(int(total_steps) if 0 < total_steps < 2**63 else 0)


def current_step() -> int:
    """Return the step that was last reported, or else the count of this attempt's optimizer steps."""
    shared = _shared_progress(os.getpid())
    return shared.current_step() if shared else 0


def optimizer_steps() -> int:
    shared = _shared_progress(os.getpid())
    return shared.optimizer_steps if shared else 0


def own_rank() -> int:
    return int(dist.get_rank() if dist.is_initialized() else os.environ.get("RANK") or 0)


def report_saved(step: int, location: str) -> None:
    """Report a complete checkpoint. `location` ends up in the job's status, so it must hold no secret."""
    if shared := _shared_progress(os.getpid()):
        shared.set_saved_step(step, location)


def report_snapshot(step: int | None) -> None:
    """Report the step of the newest snapshot that all ranks have, or that they have none."""
    if shared := _shared_progress(os.getpid()):
        shared.set_snapshot_step(step)


def report_resume_from_snapshot() -> None:
    if shared := _shared_progress(os.getpid()):
        shared.set_from_snapshot()


def snapshot_suffices() -> bool:
    """Return whether the agent has stopped this rank for an attempt that can start from a snapshot."""
    shared = _shared_progress(os.getpid())
    return bool(shared and shared.snapshot_suffices)


def report_save_failure(step: int, reason: str) -> None:
    if shared := _shared_progress(os.getpid()):
        shared.set_save_failure(step, reason)


@contextmanager
def phase(name: str, hang_after: str | float | timedelta | None = None) -> Iterator[None]:
    """Declare work that takes no steps, so that it counts as a hang only after `hang_after`.

    Phases nest, and a rank may have one that the others do not. A bare number is in seconds.
    """
    if isinstance(hang_after, (int, float)):
        hang_after = timedelta(seconds=hang_after)
    _open_phases.append((name, 0 if hang_after is None else seconds(hang_after, "hang_after")))
    _report_phase()
    try:
        yield
    finally:
        _open_phases.pop()
        _report_phase()


@contextmanager
def waiting_for_storage() -> Iterator[None]:
    """Mark a storage retry, from any thread. It extends the hang timeout of a load or a save only."""

    def show() -> None:
        if _current_phase()[0].partition(":")[0] in _STORAGE_PHASES:
            _report_phase()

    _storage_is_down.set()
    show()
    try:
        yield
    finally:
        _storage_is_down.clear()
        show()


def _current_phase() -> tuple[str, float]:
    name, limit = next(iter(_open_phases[-1:]), ("", 0))
    if _storage_is_down.is_set() and name in _STORAGE_PHASES:
        return f"{name}: waiting for storage", max(limit, _SECONDS_FOR_A_TRY)
    return name, limit


def _report_phase() -> None:
    """Write the current phase, and repeat until it is stable, since two threads may race."""
    shown = None
    while (shared := _shared_progress(os.getpid())) and (current := _current_phase()) != shown:
        shared.set_phase(*current)
        shown = current


def say_on_rank0(line: str) -> None:
    if own_rank() == 0:
        say(line)


def say(line: str) -> None:
    """Print a line in one write, so that ranks that share a pipe never split each other's lines."""
    sys.stderr.write(f"torchrelay: {line}\n")
    sys.stderr.flush()
