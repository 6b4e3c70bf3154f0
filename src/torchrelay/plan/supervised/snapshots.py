"""Decide whether an attempt may resume from the snapshots in its pods' memory, and may take new ones."""

from torchrelay.model import supervision as kinds
from torchrelay.model.supervision import Cause
from torchrelay.plan.supervised import progress
from torchrelay.plan.supervised.group import Group
from torchrelay.protocol import failures

_MEMORY_FAULTS = (kinds.OUT_OF_MEMORY, kinds.NODE_PRESSURE)
_FAILURES_FROM_A_SNAPSHOT = 2


def are_allowed(group: Group) -> bool:
    """Return False once the job has run out of memory, since it might have fitted without snapshots."""
    history = group.history
    causes = {*history.earlier.causes, *(each.cause.kind for each in history.attempts if each.cause)}
    return causes.isdisjoint(_MEMORY_FAULTS)


def resumed_from_one(group: Group) -> bool:
    return any(each.from_snapshot for each in progress.of_members(group))


def hold_new_steps(group: Group) -> bool:
    """Return whether the attempt has a snapshot beyond the highest step of all earlier attempts."""
    attempt = group.state.attempt
    step = min((each.snapshot_step or 0 for each in progress.of_members(group)), default=0)
    return bool(attempt and step > (attempt.step_to_beat or 0))


def reason_to_discard(group: Group, cause: Cause, *, has_recurred: bool) -> str:
    """Return why the attempt that has just ended may have left bad snapshots, or else nothing."""
    # Another fault at the same moment, such as an eviction, may have taken the blame.
    reasons = {
        failures.classified(each).reason for last in group.last_contacts for each in last.report.endings
    }
    if not are_allowed(group):
        return "the job has run short of memory"
    if cause.kind == kinds.DIVERGED or failures.DIVERGED in reasons:
        return "the training diverged"
    # NCCL's abort lets the work that is queued on a GPU run on, with garbage.
    is_aborted = reasons & {failures.DEVICE_FAULT, failures.COLLECTIVE_TIMEOUT}
    if is_aborted or cause.kind in (kinds.DEVICE_FAULT, kinds.CONNECTION_LOST):
        return "a failed collective or device may have damaged them"
    if resumed_from_one(group) and (has_recurred or group.state.idle_restarts >= _FAILURES_FROM_A_SNAPSHOT):
        return "the job has failed again after resuming from them"
    return ""
