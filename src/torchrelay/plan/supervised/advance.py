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
    draft = group.draft
    if suspended:
        attempts.stop(group, Cause(kind=kinds.SUSPENDED, message="the job was suspended"))
        attempts.watch(group)
        for pod in group.pods:
            draft.dismiss(pod)
        attempts.remember_members(group)
        group.update(waiting_since=None)
        topology.lift_bans_while_queued(group)
        return
    if attempts.has_succeeded(group):
        progress.record(group, final=True)
        saves.record(group, final=True)
        ledger.close_record(group, None)
        group.update_attempt(ended_at=group.now)
        group.update(cut_off_since=None)
        draft.announce(SUCCEEDED, f"PyTorchJob {group.job.name} has succeeded.")
        return
    if overrun := failure.overrun(draft):
        attempts.stop(group, Cause(kind=kinds.DEADLINE, message=overrun.message))
        failure.fail(draft, overrun)
        return
    for policy in (
        watch,
        hangs.notice,
        pods.dismiss_unfit,
        topology.requeue_if_pinned_to_ban,
        membership.assemble,
    ):
        if not draft.status.finished:
            policy(group)
    attempts.remember_members(group)
    if not draft.status.finished and _has_credential(group):
        pods.converge(group)


def _has_credential(group: Group) -> bool:
    """The Secret is made first and recorded afterwards, so status never names one that does not exist."""
    if not group.state.credential and group.draft.observed.credential:
        group.update(credential=group.draft.observed.credential, arguments_in_variables=True)
    if not group.state.credential:
        group.draft.actions.append(CreateCredential())
    return bool(group.state.credential)
