"""What a setback costs: a retry, a pause, or the job."""

from datetime import timedelta

from torchrelay.model import supervision as kinds
from torchrelay.model.status import RESTARTING, WARNING
from torchrelay.model.supervision import Cause
from torchrelay.plan import failure
from torchrelay.plan.restarts import pause_before_start
from torchrelay.plan.supervised import causes, progress
from torchrelay.plan.supervised.group import Group

_FORGIVING_SECONDS = 3600
_AVOID_FOR = timedelta(minutes=2)
"""By then Kubernetes has marked a dead node itself."""
_MAX_AVOIDED = 64


def after_attempt(group: Group, cause: Cause) -> None:
    previous, advanced = group.state.last_cause, progress.has_advanced(group)
    if advanced:
        made = group.state.progress_seconds + int(progress.seconds_made(group))
        group.update(progress_seconds=made, idle_restarts=0)
    elif cause.kind not in causes.PLANNED:
        group.update(idle_restarts=group.state.idle_restarts + 1)
    group.update(last_cause=cause, not_before=None)
    if not advanced and previous and _is_same_exception(previous, cause):
        failure.fail(group.draft, f"{cause.message}, twice running at {cause.place}", WARNING)
    elif cause.kind == kinds.DIVERGED:
        _after_divergence(group, cause)
    elif cause.kind not in causes.PLANNED:
        _restart(group, cause, charged=cause.kind not in causes.FREE)
    elif not group.job.suspended:
        group.draft.restate(RESTARTING, restart_message(group, cause))


def after_failed_start(group: Group, cause: Cause, *, pause_at_least: float = 0) -> None:
    """For pods that were in no attempt, and that the job needs."""
    state = group.state
    group.update(pod_round=state.pod_round + 1, idle_restarts=state.idle_restarts + 1, last_cause=cause)
    _restart(group, cause, charged=cause.kind not in causes.FREE, pause_at_least=pause_at_least)


def after_failed_spare(group: Group) -> None:
    state = group.state
    if state.refill_at is None or state.refill_at <= group.now:
        pause = timedelta(seconds=pause_before_start(state.spare_failures + 2))
        group.update(spare_failures=state.spare_failures + 1, refill_at=group.now + pause)


def forgive(group: Group) -> None:
    made = progress.seconds_made(group) if progress.has_advanced(group) else 0
    if group.state.retries_used and group.state.progress_seconds + made >= _FORGIVING_SECONDS:
        group.update(retries_used=0)


def avoid_node(group: Group, node: str) -> None:
    avoided = group.state.avoided_nodes
    if node and not group.draft.site.local and len(avoided) < _MAX_AVOIDED:
        group.update(avoided_nodes=avoided | {node: group.now + _AVOID_FOR})


def restart_message(group: Group, cause: Cause) -> str:
    return f"PyTorchJob {group.job.name} is restarting: {cause.message}."


def _after_divergence(group: Group, cause: Cause) -> None:
    """Allow one more try from each good checkpoint: a second divergence from it was no accident."""
    saved, before = group.state.saved_step or 0, group.state.diverged_after
    group.update(diverged_after=saved)
    if before is not None and saved <= before:
        origin = f"from the checkpoint of step {saved}" if saved else "before its first checkpoint"
        failure.fail(group.draft, f"{cause.message}, for the second time {origin}", WARNING)
    else:
        _restart(group, cause, charged=True)


def _restart(group: Group, cause: Cause, *, charged: bool, pause_at_least: float = 0) -> None:
    used, limit = group.state.retries_used, group.job.retry_limit
    if charged and used >= limit:
        spent = f", and its retries are used up ({used} of {limit})" if limit else ""
        failure.fail(group.draft, cause.message + spent, WARNING)
        return
    if charged:
        group.update(retries_used=used + 1, progress_seconds=0)
    pause = max(pause_at_least, pause_before_start(group.state.idle_restarts))
    group.update(not_before=group.now + timedelta(seconds=pause) if pause else None)
    if group.job.suspended:
        return
    cost = f"This uses retry {used + 1} of {limit}." if charged else "This uses no retry."
    message = f"{restart_message(group, cause)} {cost}"
    group.draft.restate(RESTARTING, message)
    subject = f"{cause.attempt}/{group.state.pod_round}"
    group.draft.tell(WARNING, cause.kind, message, subject)


def _is_same_exception(one: Cause, other: Cause) -> bool:
    """By type and place: its text may hold an address or a time."""

    def mark(cause: Cause) -> tuple[str, str, str]:
        return cause.kind, cause.error.partition(":")[0], cause.place

    return other.kind == kinds.EXCEPTION and bool(other.place) and mark(one) == mark(other)
