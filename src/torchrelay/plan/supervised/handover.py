"""Let an evicted pod train on briefly, so that its replacement is warm by the time the attempt stops."""

from datetime import timedelta

from torchrelay.model import kueue
from torchrelay.model import supervision as kinds
from torchrelay.model.supervision import Attempt, Cause
from torchrelay.plan.builder import pod_key
from torchrelay.plan.supervised import progress
from torchrelay.plan.supervised.disruptions import has_exited
from torchrelay.plan.supervised.group import Group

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


def _can_go_on(group: Group) -> bool:
    has_short_grace = any(
        (pod := member.pod)
        and pod.metadata.deleting
        and pod.metadata.deletion_grace_period_seconds < group.job.save_grace
        for member in group.members
    )
    return (
        is_intact(group)
        and not kueue.is_admitted(group.job)
        and not has_short_grace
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
