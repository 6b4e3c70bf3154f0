"""When an attempt starts, with whom, and when one makes way for another size."""

from datetime import timedelta
from typing import NamedTuple

from torchrelay.model import supervision as kinds
from torchrelay.model.job import MAIN_CONTAINER
from torchrelay.model.pod import Pod
from torchrelay.model.status import NORMAL, RUNNING
from torchrelay.model.supervision import Attempt, Cause
from torchrelay.plan.builder import pod_key
from torchrelay.plan.history import ledger
from torchrelay.plan.supervised import attempts, causes, retries
from torchrelay.plan.supervised.group import Group
from torchrelay.protocol.messages import Report

_WARM_UP_TIMEOUT = timedelta(seconds=30)
"""How long a new pod that shows no trouble is waited for, so that pods which start together join together."""
_MAX_REQUEUE_SECONDS = 60


class _Ready(NamedTuple):
    pod: Pod
    report: Report


def resize(group: Group) -> None:
    if cause := new_size(group):
        attempts.stop(group, cause)


def new_size(group: Group) -> Cause | None:
    """Why the running attempt should make way. A larger group is warm before the running one is stopped."""
    attempt = group.live_attempt
    if attempt is None or attempt.cause:
        return None
    members = attempt.ranks_by_member
    wanted = {pod_key(pod) for _, pod in group.builder.members}
    surplus = any(
        each.pod and not each.has_succeeded and pod_key(each.pod) not in wanted for each in group.members
    )
    is_ending = any(member.is_idle for member in group.members)
    newcomers = set() if is_ending or wanted <= members.keys() else _ready(group).keys() - members.keys()
    size = len(wanted & members.keys()) + len(newcomers)
    if surplus or (newcomers and size >= group.job.smallest_size and not _expects_more(group, members)):
        message = f"it is resized from {len(members)} to {size} pod{'s' * (size != 1)}"
        return Cause(kind=kinds.RESIZED, message=message)
    return None


def start_attempt(group: Group) -> None:
    state = group.state
    if group.live_attempt or (state.not_before and not group.builder.due(state.not_before)):
        return
    ready = _ready(group)
    # After a setback, no time is lost waiting for a replacement that the job can do without.
    is_fresh = state.attempt is None or (state.last_cause and state.last_cause.kind == kinds.SUSPENDED)
    if (
        group.may_start
        and len(ready) >= group.job.smallest_size
        and not (is_fresh and _expects_more(group, {}))
    ):
        _start(group, ready)
        return
    group.update(waiting_since=state.waiting_since or group.now)
    deadline = group.options.start_deadline
    if (
        deadline
        and len(ready) < group.job.smallest_size
        and group.has_waited(deadline, group.state.waiting_since)
    ):
        _fail_start(group, ready, deadline)


def _ready(group: Group) -> dict[str, _Ready]:
    """By their keys, in rank order."""
    found = {}
    for _, pod in group.builder.members:
        contact = group.contact(pod)
        if not (contact and contact.connected and pod.status.pod_ip) or pod.metadata.deleting:
            continue
        report = contact.report
        if report.ready and not (report.leaving or report.running or pod.exit_of(MAIN_CONTAINER)):
            found[pod_key(pod)] = _Ready(pod, report)
    return found


def _expects_more(group: Group, members: dict[str, int]) -> bool:
    present = _ready(group).keys() | members.keys()
    return any(
        not group.builder.due(pod.metadata.creation_timestamp + _WARM_UP_TIMEOUT)
        for _, pod in group.builder.members
        if pod.metadata.creation_timestamp and pod_key(pod) not in present
        if not (pod.metadata.deleting or any(pod.troubles()))
    )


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
    ledger.open_record(group, attempt)
    if len(ready) == group.job.size:
        group.update(spare_failures=0, refill_at=None)
    group.builder.set_condition(RUNNING, f"PyTorchJob {group.job.name} is running.")
    cold = f", cold: {attempt.cold_reason}" if attempt.cold_reason else ""
    message = f"Attempt {attempt.number} starts with world size {sum(counts)}{cold}."
    group.builder.record_event(NORMAL, "AttemptStarted", message)


def _fail_start(group: Group, ready: dict[str, _Ready], deadline: float) -> None:
    """The pods go, and stay away for a while, so that another job can have their nodes."""
    troubles = (
        f"; pod {pod.name}: {reason}: {causes.one_line(message)}"
        for _, pod in group.builder.members
        for reason, message in pod.troubles()
    )
    message = f"only {len(ready)} of {group.job.smallest_size} pods were ready after {deadline:g} s"
    cause = Cause(kind=kinds.START_DEADLINE, message=message + next(troubles, ""))
    group.update(waiting_since=None)
    retries.after_failed_start(group, cause, pause_at_least=min(deadline, _MAX_REQUEUE_SECONDS))
    for pod in () if group.builder.status.finished else group.pods:
        group.builder.mark_for_deletion(pod)
