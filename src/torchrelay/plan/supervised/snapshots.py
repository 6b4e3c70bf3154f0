"""Decide whether an attempt may use the snapshots in its pods' memory, and when one is saved at the end."""

from datetime import datetime, timedelta

from torchrelay.model import supervision as kinds
from torchrelay.model.supervision import Cause
from torchrelay.plan.supervised import progress
from torchrelay.plan.supervised.disruptions import has_exited
from torchrelay.plan.supervised.group import Group
from torchrelay.protocol import failures

MEMORY_FAULTS = (kinds.OUT_OF_MEMORY, kinds.NODE_PRESSURE)
_FAILURES_FROM_A_SNAPSHOT = 2

FINAL_SAVE = Cause(kind=kinds.FINAL_SAVE, message="it only saves the last snapshot, before the job fails")


def are_allowed(group: Group) -> bool:
    """Return False once the job has run out of memory, since it might have fitted without snapshots."""
    history = group.history
    causes = {*history.earlier.causes, *(each.cause.kind for each in history.attempts if each.cause)}
    return causes.isdisjoint(MEMORY_FAULTS)


def resumed_from_one(group: Group) -> bool:
    return any(each.from_snapshot for each in progress.of_members(group))


def hold_new_steps(group: Group) -> bool:
    """Return whether the attempt has a snapshot beyond the highest step of all earlier attempts."""
    attempt = group.state.attempt
    step = min((each.snapshot_step or 0 for each in progress.of_members(group)), default=0)
    return bool(attempt and step > (attempt.step_to_beat or 0))


def unsaved_step(group: Group) -> int | None:
    """Return the step of the newest snapshot that the ended attempt leaves, unless storage has that."""
    reports, state = progress.of_members(group), group.state
    if state.discard_snapshots or group.job.suspended:
        return None
    if all(each.step is None for each in reports):  # It ended before it had resumed.
        return state.snapshot_step
    # A rank hears of a complete snapshot only at its next step, and one that began from it may not at all.
    newest = max(each.snapshot_step or (each.from_snapshot and each.first_step) or 0 for each in reports)
    return newest if newest > max(each.saved_step or 0 for each in reports) else None


def final_save_deadline(group: Group) -> datetime | None:
    """Return until when one more attempt may save the last snapshot, or None if a failing job needs none.

    It needs all of the last attempt's pods, and is given twice that attempt's start-up and a save's time.
    """
    if not (group.state.snapshot_step and group.members):
        return None
    for member in group.members:
        pod = member.pod
        if not (pod and member.report) or pod.metadata.deleting or has_exited(pod) or group.is_silent(pod):
            return None
    start_up = max(each.began_at or each.elapsed for each in progress.of_members(group))
    return group.now + timedelta(seconds=2 * start_up + group.job.save_grace)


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
