"""The policies of a supervised job, and the order in which they run.

Such a job is a series of attempts, each run by the agents of the pods that exist.
"""

from torchrelay.model import supervision as kinds
from torchrelay.model.supervision import Cause
from torchrelay.plan import completion
from torchrelay.plan.actions import CreateCredential
from torchrelay.plan.supervised import attempts, hangs, membership, nodes, pods
from torchrelay.plan.supervised.group import Group
from torchrelay.plan.types import Deferrals, WatchResult


def watch(group: Group) -> WatchResult:
    """Stop the live attempt for a resize or a fault, and end it once it has stopped."""
    if cause := membership.check_resize(group):
        attempts.stop(group, cause)
    return WatchResult(dump_stacks=attempts.watch(group))


def advance(group: Group, deferrals: Deferrals) -> bool:
    """Apply the policies of a job that is to run. Return whether the agents are to dump their stacks."""
    builder = group.builder
    may_succeed = group.is_training and not group.state.pending_failure
    if may_succeed and all(member.has_succeeded for member in group.members):
        attempts.succeed(group)
        return False
    if overrun := completion.deadline_exceeded(builder):
        attempts.stop(group, Cause(kind=kinds.DEADLINE, message=overrun.message))
        completion.fail(builder, overrun)
        return False
    watched = builder.hooks.watch(group)
    deferrals |= watched.deferrals
    if not builder.status.finished:
        hangs.report_stall(group)
        pods.replace_disrupted(group, deferrals)
    if not builder.status.finished:
        deferrals |= nodes.requeue_if_pinned_to_ban(group)
        membership.start_attempt(group, deferrals)
    attempts.record_members(group)
    if not builder.status.finished and _ensure_credential(group):
        pods.sync(group, deferrals)
    return watched.dump_stacks


def suspend(group: Group) -> None:
    """Stop the attempt of a suspended job, and mark all of its pods for deletion."""
    attempts.stop(group, Cause(kind=kinds.SUSPENDED, message="the job was suspended"))
    attempts.watch(group)
    for pod in group.pods:
        group.builder.mark_for_deletion(pod)
    attempts.record_members(group)
    group.update(waiting_since=None)
    if not group.live_attempt:
        group.update(snapshot_step=None)
    nodes.lift_bans_while_queued(group)


def _ensure_credential(group: Group) -> bool:
    """Create or record the agents' credential, and return whether it is recorded.

    The Secret is created first and recorded afterwards, so the status never names one that does not exist.
    """
    if not group.state.credential and group.builder.observed.credential:
        group.update(credential=group.builder.observed.credential, arguments_in_variables=True)
    if not group.state.credential:
        group.builder.actions.append(CreateCredential())
    return bool(group.state.credential)
