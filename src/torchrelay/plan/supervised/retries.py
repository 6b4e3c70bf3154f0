"""A supervised job's retry policy: what uses a retry, how long to back off, and when to fail."""

from datetime import timedelta

from torchrelay.model import supervision as kinds
from torchrelay.model.status import FAULT, RESTARTING, RETRIES_USED_UP, WARNING, JobFailure
from torchrelay.model.supervision import Cause, PendingFailure
from torchrelay.plan import completion
from torchrelay.plan.completion import backoff_seconds
from torchrelay.plan.supervised import causes, progress, snapshots
from torchrelay.plan.supervised.group import Group
from torchrelay.protocol import failures

_RESET_RETRIES_AFTER_SECONDS = 3600
_FREE_NODE_FAULTS = 5


def after_attempt(group: Group, cause: Cause) -> None:
    """Restart or fail the job after an attempt has ended for `cause`."""
    if group.state.pending_failure:
        fail_as_pending(group)
        return
    previous, advanced = group.state.last_cause, progress.has_advanced(group)
    if advanced:
        made = group.state.progress_seconds + int(progress.seconds_of_progress(group))
        group.update(progress_seconds=made, idle_restarts=0)
    elif cause.kind not in causes.PLANNED:
        group.update(idle_restarts=group.state.idle_restarts + 1)
    group.update(last_cause=cause, not_before=None)
    has_saved = progress.has_saved(group)
    if has_saved or (advanced and progress.seconds_of_progress(group) >= _RESET_RETRIES_AFTER_SECONDS):
        group.update(node_faults=0)
    has_recurred = bool(previous and _will_recur(group, previous, cause))
    group.update(discard_snapshots=snapshots.reason_to_discard(group, cause, has_recurred=has_recurred))
    group.update(snapshot_step=snapshots.unsaved_step(group))
    if has_recurred and not snapshots.resumed_from_one(group):  # A snapshot may hold the cause.
        _fail(group, f"{cause.message}, twice running at {cause.place}")
    elif cause.kind == kinds.DIVERGED:
        _after_divergence(group, cause)
    elif cause.kind not in causes.PLANNED:
        is_earned = (has_saved or snapshots.hold_new_steps(group)) and group.job.policy.backoff_limit is None
        _restart(group, cause, charged=may_cost_a_retry(group, cause) and not is_earned)
    elif not group.job.suspended:
        group.builder.update_condition(RESTARTING, restart_message(group, cause))


def after_failed_start(group: Group, cause: Cause, *, pause_at_least: float = 0) -> None:
    """Restart or fail the job after pods that it needs have failed before joining an attempt."""
    state = group.state
    group.update(pod_round=state.pod_round + 1, idle_restarts=state.idle_restarts + 1, last_cause=cause)
    _restart(group, cause, charged=may_cost_a_retry(group, cause), pause_at_least=pause_at_least)


def after_failed_spare(group: Group) -> None:
    """Back off before replacing a failed pod that an elastic job can train without."""
    state = group.state
    if state.refill_at is None or state.refill_at <= group.now:
        pause = timedelta(seconds=backoff_seconds(state.spare_failures + 2))
        group.update(spare_failures=state.spare_failures + 1, refill_at=group.now + pause)


def fail_as_pending(group: Group) -> None:
    """Fail the job for the reason that has waited for its final save."""
    pending = group.state.pending_failure
    assert pending
    group.update(pending_failure=None)
    completion.fail(group.builder, JobFailure(pending.reason, pending.message), WARNING)


def reset_after_progress(group: Group) -> None:
    """Reset the count of used retries after an hour of progress."""
    made = progress.seconds_of_progress(group) if progress.has_advanced(group) else 0
    if group.state.retries_used and group.state.progress_seconds + made >= _RESET_RETRIES_AFTER_SECONDS:
        group.update(retries_used=0)


def may_cost_a_retry(group: Group, cause: Cause) -> bool:
    if cause.kind in causes.NODE_FAULTS:
        # A local job has no other node to go to.
        return group.builder.config.local or group.state.node_faults >= _FREE_NODE_FAULTS
    return cause.kind not in causes.FREE


def restart_message(group: Group, cause: Cause) -> str:
    return f"{group.builder.dialect.KIND} {group.job.name} is restarting: {cause.message}."


def _after_divergence(group: Group, cause: Cause) -> None:
    """Allow one more try from each good checkpoint: a second divergence from it was no accident."""
    saved, before = group.state.saved_step or 0, group.state.diverged_after
    group.update(diverged_after=saved)
    if before is not None and saved <= before:
        origin = f"from the checkpoint of step {saved}" if saved else "before its first checkpoint"
        _fail(group, f"{cause.message}, for the second time {origin}")
    else:
        _restart(group, cause, charged=True)


def _restart(group: Group, cause: Cause, *, charged: bool, pause_at_least: float = 0) -> None:
    used, limit = group.state.retries_used, group.job.retry_limit
    if cause.kind in causes.NODE_FAULTS:
        group.update(node_faults=group.state.node_faults + 1)
    if charged and used >= limit:
        spent = f", and its retries are used up ({used} of {limit})" if limit else ""
        _fail(group, cause.message + spent, RETRIES_USED_UP if limit else FAULT)
        return
    if charged:
        group.update(retries_used=used + 1, progress_seconds=0)
    pause = max(pause_at_least, backoff_seconds(group.state.idle_restarts))
    group.update(not_before=group.now + timedelta(seconds=pause) if pause else None)
    if group.job.suspended:
        return
    cost = f"This uses retry {used + 1} of {limit}." if charged else "This uses no retry."
    message = f"{restart_message(group, cause)} {cost}"
    group.builder.update_condition(RESTARTING, message)
    subject = f"{cause.attempt}/{group.state.pod_round}"
    group.builder.record_event(WARNING, cause.kind, message, subject)


def _fail(group: Group, message: str, reason: str = FAULT) -> None:
    if deadline := snapshots.final_save_deadline(group):
        group.update(pending_failure=PendingFailure(reason, message, deadline), not_before=None)
    else:
        completion.fail(group.builder, JobFailure(reason, message), WARNING)


def _will_recur(group: Group, previous: Cause, cause: Cause) -> bool:
    """Return whether an exception that waiting cannot fix has come twice running at one line and step."""

    def mark(each: Cause) -> tuple[str, str, str]:
        return each.kind, each.error.partition(":")[0], each.place  # Its text may hold an address or a time.

    is_repeat = cause.kind == kinds.EXCEPTION and bool(cause.place) and mark(previous) == mark(cause)
    return is_repeat and failures.is_permanent(cause.error) and progress.ended_as_before(group)
