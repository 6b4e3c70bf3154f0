"""Keep the pause of a planned stop short.

An evicted pod trains on briefly, so that its replacement is warm by the time the attempt stops. The state
then passes to the next attempt in memory, if that is safe.
"""

from datetime import timedelta

from torchrelay.model import kueue
from torchrelay.model import supervision as kinds
from torchrelay.model.supervision import Attempt, Cause
from torchrelay.plan.builder import pod_key
from torchrelay.plan.supervised import causes, membership, progress, snapshots
from torchrelay.plan.supervised.disruptions import find_disruption, has_exited
from torchrelay.plan.supervised.group import Group, Member

_SHARE_OF_GRACE = 1 / 8
_MAX_SECONDS = 30


def allowance(group: Group) -> float:
    """Return the most seconds that a handover may take."""
    return min(group.job.save_grace * _SHARE_OF_GRACE, _MAX_SECONDS)


def postpone_stop(group: Group, faults: list[Cause]) -> bool:
    """Begin or continue a handover if these faults allow one, and return whether the attempt trains on.

    There is none for a preemption, where another pod waits for that node, nor for a script that reports no
    steps, which is promised the whole grace period, nor under Kueue, whose quota has no room for both pods.
    """
    attempt = group.live_attempt
    assert attempt
    if any(each.kind not in (kinds.EVICTED, kinds.DELETED) for each in faults) or not _can_go_on(group):
        return False
    until = attempt.handover_until or group.now + timedelta(seconds=allowance(group))
    group.update_attempt(handover_until=until, cause=attempt.cause or faults[0])
    group.builder.requeue_at(until)
    return group.now < until and _awaits_replacement(group, attempt)


def is_intact(group: Group) -> bool:
    """Return whether every rank still runs, and none has been told to stop."""
    return all(
        pod and report and report.running and not (report.stopped or report.endings or has_exited(pod))
        for pod, report in ((member.pod, member.report) for member in group.members)
    )


def snapshot_suffices(group: Group) -> bool:
    """Return whether the stopping attempt may end on a snapshot, and not on a save.

    The next must be able to start at once. A snapshot's backups outlast the loss of one pod, or of one node
    among several, so no more may be leaving.
    """
    builder, attempt = group.builder, group.live_attempt
    kind = attempt.cause.kind if attempt and attempt.cause else None
    if kind not in causes.SAVED_FOR or kind in snapshots.MEMORY_FAULTS or not snapshots.are_allowed(group):
        return False
    if group.job.suspended or builder.status.finished:
        return False
    if builder.hooks.requires_save_at_stop(group) or _has_short_grace(group):
        return False
    wanted = {pod_key(pod) for _, pod in builder.members}
    # After a shrink, the members beyond the new size may stay on as spares, whose memory no rank reads.
    chosen = group.members[: group.job.training_size] if group.options.spares else group.members
    staying = {pod_key(each.pod) for each in chosen if each.pod and _can_stay(group, each)} & wanted
    if not 0 < len(staying) <= group.job.training_size:
        return False
    nodes = [each.pod and each.pod.spec.node_name for each in group.members]
    leaving = [
        node
        for node, each in zip(nodes, group.members, strict=True)
        if not (each.pod and pod_key(each.pod) in staying)
    ]
    is_one_node = len(set(leaving)) == 1 and None not in nodes and len(set(nodes)) > 1
    has_enough = len(staying | membership.ready_pods(group).keys()) >= group.job.smallest_size
    return has_enough and (len(leaving) <= 1 or is_one_node)


def _can_stay(group: Group, member: Member) -> bool:
    if not (member.pod and member.report) or member.report.leaving:
        return False
    return find_disruption(group, member.pod, is_member=True) is None


def _has_short_grace(group: Group) -> bool:
    return any(
        (pod := member.pod)
        and pod.metadata.deleting
        and pod.metadata.deletion_grace_period_seconds < group.job.save_grace
        for member in group.members
    )


def _can_go_on(group: Group) -> bool:
    return (
        is_intact(group)
        and not kueue.is_admitted(group.job)
        and not _has_short_grace(group)
        and any(each.step is not None for each in progress.of_members(group))
    )


def _awaits_replacement(group: Group, attempt: Attempt) -> bool:
    """Return whether a replacement is yet to be ready. One with a problem is not waited for.

    It may need the very GPUs that the old pod holds.
    """
    members = attempt.ranks_by_member
    pods = [pod for _, pod in group.builder.members if not pod.metadata.deleting]
    newcomers = [pod for pod in pods if pod_key(pod) not in members]
    if any(any(pod.problems()) for pod in newcomers):
        return False
    ready = sum(bool((contact := group.contact(pod)) and contact.report.ready) for pod in newcomers)
    return ready < len(members) - (len(pods) - len(newcomers))
