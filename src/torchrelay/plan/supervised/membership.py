"""Decide when an attempt starts, with which pods, and when it is stopped for a resize.

The pods beyond the job's training size are spares: they are warm, and in no attempt.
"""

from datetime import datetime, timedelta
from typing import NamedTuple

from torchrelay.model import supervision as kinds
from torchrelay.model.job import Replica
from torchrelay.model.pod import Pod
from torchrelay.model.status import NORMAL, RUNNING
from torchrelay.model.supervision import Attempt, Cause
from torchrelay.plan.builder import pod_key
from torchrelay.plan.history import accounting
from torchrelay.plan.supervised import causes, retries
from torchrelay.plan.supervised.group import Group, Phase
from torchrelay.plan.types import Deferrals
from torchrelay.protocol.messages import Report

_WARM_UP_TIMEOUT = timedelta(seconds=30)
"""How long a new pod that has no problem is waited for, so that pods which start together join together."""
_MAX_REQUEUE_SECONDS = 60


class _Ready(NamedTuple):
    pod: Pod
    report: Report


def check_resize(group: Group) -> Cause | None:
    """Return the cause if the running attempt should stop for a resize.

    A job grows only once its new pods are warm. A timer ends the wait for the slower ones.
    """
    attempt = group.live_attempt
    if attempt is None or group.phase is not Phase.RUNNING:
        return None
    members = attempt.ranks_by_member
    wanted = {pod_key(pod) for _, pod in group.builder.members}
    surplus = any(
        each.pod and not each.has_succeeded and pod_key(each.pod) not in wanted for each in group.members
    )
    staying, most = len(wanted & members.keys()), group.job.training_size
    is_ending = any(member.is_idle for member in group.members)
    has_room = staying < min(most, len(wanted)) and not is_ending
    size = min(most, staying + (len(ready_pods(group).keys() - members.keys()) if has_room else 0))
    if not surplus and staying <= most:
        if size == staying or size < group.job.smallest_size:
            return None
        if size < most and (deadline := _warm_up_deadline(group, group.builder.members, members)):
            group.builder.requeue_at(deadline)
            return None
    message = f"it is resized from {len(members)} to {size} pod{'s' * (size != 1)}"
    return Cause(kind=kinds.RESIZED, message=message)


def start_attempt(group: Group, deferrals: Deferrals) -> None:
    """Start the next attempt if enough pods are ready, or fail the start at `--start-deadline`."""
    builder, state = group.builder, group.state
    if group.phase is not Phase.ASSEMBLING:
        return
    if state.not_before and group.now < state.not_before:
        builder.requeue_at(state.not_before)
        return
    ready = ready_pods(group)
    if state.pending_failure:
        _start_final_save(group, {} if deferrals.next_attempt else ready)
        return
    has_enough = len(ready) >= group.job.smallest_size
    if has_enough and not deferrals.next_attempt:
        # After a fault, no time is lost waiting for a replacement that the job can do without.
        is_fresh = state.attempt is None or (state.last_cause and state.last_cause.kind == kinds.SUSPENDED)
        lowest = group.builder.members[: group.job.training_size]
        warm_up_deadline = _warm_up_deadline(group, lowest, {}) if is_fresh else None
        if warm_up_deadline is None:
            if len(ready) == group.job.size:
                group.update(spare_failures=0, refill_at=None)
            _start(group, _choose_members(group, ready))
            return
        builder.requeue_at(warm_up_deadline)
    if builder.hooks.is_initializing(builder):
        return
    group.update(waiting_since=state.waiting_since or group.now)
    if (timeout := group.options.start_deadline) and not has_enough:
        deadline = group.deadline(timeout, group.state.waiting_since)
        builder.requeue_at(deadline)
        if builder.has_passed(deadline):
            _fail_start(group, ready, timeout)


def ready_pods(group: Group) -> dict[str, _Ready]:
    """Return the pods whose agents can start an attempt, by key, in rank order."""
    found = {}
    for _, pod in group.builder.members:
        contact = group.contact(pod)
        if not (contact and contact.connected and pod.status.pod_ip) or pod.metadata.deleting:
            continue
        report = contact.report
        if report.ready and not (report.leaving or report.running or pod.exit_of(pod.main_name)):
            found[pod_key(pod)] = _Ready(pod, report)
    return found


def _choose_members(group: Group, ready: dict[str, _Ready]) -> dict[str, _Ready]:
    """Return the pods that are to train, in rank order.

    With spares, the last attempt's members keep their ranks, as they have those ranks' snapshots. The
    lowest indexes fill the gaps.
    """
    size, last = group.job.training_size, group.state.attempt
    if size == group.job.size:
        return ready
    before = last.ranks_by_member if last else {}
    others = iter([key for key in ready if key not in before])
    keys = [key if key in ready else next(others, "") for key in before]
    return {key: ready[key] for key in [*filter(None, keys), *others][:size]}


def _warm_up_deadline(
    group: Group, pods: list[tuple[Replica, Pod]], members: dict[str, int]
) -> datetime | None:
    """Return until when to wait for a new pod that is not ready yet, or None if no pod is worth the wait."""
    present = ready_pods(group).keys() | members.keys()
    deadlines = (
        pod.metadata.creation_timestamp + _WARM_UP_TIMEOUT
        for _, pod in pods
        if pod.metadata.creation_timestamp and pod_key(pod) not in present
        if not (pod.metadata.deleting or any(pod.problems()))
    )
    return next((each for each in deadlines if each > group.now), None)


def _start(group: Group, ready: dict[str, _Ready]) -> None:
    state, chief = group.state, next(iter(ready.values()))
    counts = tuple(each.report.ranks for each in ready.values())
    attempt = Attempt(
        number=state.attempt.number + 1 if state.attempt else 1,
        members=",".join(ready),
        ranks_per_pod=counts if len(set(counts)) > 1 else counts[:1],
        master_host=chief.pod.status.pod_ip,
        master_port=chief.report.port,
        started_at=group.now,
        cold_reason=causes.one_line(max(each.report.cold_reason for each in ready.values())),
        step_to_beat=state.step,
        saved_before=state.saved_step,
    )
    group.update(attempt=attempt, waiting_since=None, not_before=None, save_failure=None)
    accounting.open_record(group, attempt)
    group.builder.set_condition(RUNNING, f"{group.builder.dialect.KIND} {group.job.name} is running.")
    cold = f", cold: {attempt.cold_reason}" if attempt.cold_reason else ""
    message = f"Attempt {attempt.number} starts with world size {sum(counts)}{cold}."
    group.builder.record_event(NORMAL, "AttemptStarted", message)


def _start_final_save(group: Group, ready: dict[str, _Ready]) -> None:
    """Start it in the pods that have the snapshot. Do without it, rather than wait or resize."""
    assert group.state.attempt
    members = group.state.attempt.ranks_by_member
    if members.keys() <= ready.keys() and group.job.smallest_size <= len(members) <= group.job.training_size:
        _start(group, {key: ready[key] for key in members})
    else:
        retries.fail_as_pending(group)


def _fail_start(group: Group, ready: dict[str, _Ready], deadline: float) -> None:
    """Count a failed start and delete the pods.

    They stay away for a while, so another job can have the nodes.
    """
    problems = (
        f"; pod {pod.name}: {reason}: {causes.one_line(message)}"
        for _, pod in group.builder.members
        for reason, message in pod.problems()
    )
    message = f"only {len(ready)} of {group.job.smallest_size} pods were ready after {deadline:g} s"
    cause = Cause(kind=kinds.START_DEADLINE, message=message + next(problems, ""))
    group.update(waiting_since=None)
    retries.after_failed_start(group, cause, pause_at_least=min(deadline, _MAX_REQUEUE_SECONDS))
    for pod in () if group.builder.status.finished else group.pods:
        group.builder.mark_for_deletion(pod)
