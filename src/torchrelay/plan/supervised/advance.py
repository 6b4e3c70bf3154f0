"""The order in which a supervised job's policies get their say."""

from collections.abc import Callable

from torchrelay.model import supervision as kinds
from torchrelay.model.status import SUCCEEDED
from torchrelay.model.supervision import Cause
from torchrelay.plan import failure
from torchrelay.plan.actions import CreateCredential
from torchrelay.plan.history import ledger
from torchrelay.plan.supervised import attempts, hangs, membership, pods, progress, saves, topology
from torchrelay.plan.supervised.group import Group


def watch(group: Group) -> None:
    membership.resize(group)
    attempts.watch(group)


def advance(group: Group, *, suspended: bool, watch: Callable[[Group], None] = watch) -> None:
    """`watch` decides when the running attempt stops."""
    builder = group.builder
    if suspended:
        attempts.stop(group, Cause(kind=kinds.SUSPENDED, message="the job was suspended"))
        attempts.watch(group)
        for pod in group.pods:
            builder.mark_for_deletion(pod)
        attempts.record_members(group)
        group.update(waiting_since=None)
        topology.lift_bans_while_queued(group)
        return
    if attempts.has_succeeded(group):
        progress.record(group, final=True)
        saves.record(group, final=True)
        ledger.close_record(group, None)
        group.update_attempt(ended_at=group.now)
        group.update(cut_off_since=None)
        builder.transition(SUCCEEDED, f"PyTorchJob {group.job.name} has succeeded.")
        return
    if deadline_exceeded := failure.deadline_exceeded(builder):
        attempts.stop(group, Cause(kind=kinds.DEADLINE, message=deadline_exceeded.message))
        failure.fail(builder, deadline_exceeded)
        return
    for policy in (
        watch,
        hangs.report_stall,
        pods.replace_unfit,
        topology.requeue_if_pinned_to_ban,
        membership.start_attempt,
    ):
        if not builder.status.finished:
            policy(group)
    attempts.record_members(group)
    if not builder.status.finished and _ensure_credential(group):
        pods.sync(group)


def _ensure_credential(group: Group) -> bool:
    """The Secret is made first and recorded afterwards, so status never names one that does not exist."""
    if not group.state.credential and group.builder.observed.credential:
        group.update(credential=group.builder.observed.credential, arguments_in_variables=True)
    if not group.state.credential:
        group.builder.actions.append(CreateCredential())
    return bool(group.state.credential)
