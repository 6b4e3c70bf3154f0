"""A suspended job has no pods, and its deadline does not run."""

from collections.abc import Collection
from datetime import datetime, timedelta

from msgspec.structs import replace

from torchrelay.model.job import Job
from torchrelay.model.pod import PENDING, RUNNING, Pod
from torchrelay.model.status import FAILED, NORMAL, SUSPENDED, SUSPENDED_WITH
from torchrelay.plan import conditions, replicas
from torchrelay.plan.actions import DeleteJob, StopPod
from torchrelay.plan.builder import PlanBuilder

_MAX_TROUBLE = 400


def hold(draft: PlanBuilder) -> bool:
    """Whether the job must stay without pods."""
    job = draft.job
    moment = draft.now.isoformat()
    if job.suspended and not draft.status.holds(SUSPENDED):
        draft.announce(SUSPENDED, f"PyTorchJob {job.name} is suspended.{_trouble(draft)}", subject=moment)
    if not draft.status.holds(SUSPENDED):
        return False

    # Resuming waits for the old pods to go, so that their ends are never taken for failures.
    if job.suspended or not all(map(draft.is_dismissed, draft.observed.pods)):
        for child in draft.children:
            draft.delete(child)
        counts = draft.status.replica_statuses
        draft.update(
            replica_statuses={
                name: replace(each.idle(), active=_still_saving(draft, name)) for name, each in counts.items()
            }
        )
        return True

    message = f"PyTorchJob {job.name} is resumed."
    draft.status = conditions.leave_suspension(draft.status, draft.names.RESUMED_REASON, message, draft.now)
    draft.update(start_time=None, replica_statuses={})
    draft.tell(NORMAL, draft.names.RESUMED_REASON, message, moment)
    return False


def _trouble(draft: PlanBuilder) -> str:
    """Say why a pod has not started, since a queue evicts a job for that."""
    for _, pod in draft.members:
        for reason, message in pod.troubles() if pod.phase == PENDING else ():
            return f"{SUSPENDED_WITH}pod {pod.name}: {reason}: {' '.join(message.split())[:_MAX_TROUBLE]}"
    return ""


def _still_saving(draft: PlanBuilder, role_name: str) -> int:
    """A queue hands the quota on when no pod is active, and a supervised job may use its whole grace."""
    if not (draft.job.supervised and role_name in draft.job.roles):
        return 0
    labels = draft.names.role_labels(draft.job.name, role_name).items()
    return sum(
        pod.phase == RUNNING and labels <= pod.metadata.labels.items() and not is_overdue(draft, pod)
        for pod in draft.observed.pods
    )


def is_overdue(draft: PlanBuilder, pod: Pod) -> bool:
    """A pod on a dead node never ends. Its deletionTimestamp is the end of its grace."""
    return pod.metadata.deletion_timestamp is not None and draft.due(pod.metadata.deletion_timestamp)


def clean_up(draft: PlanBuilder, spared: Collection[str] = ()) -> None:
    """`spared` names pods that are about to end by themselves."""
    policy, observed = draft.job.policy.clean_pod_policy, draft.observed
    kept = {pod.name for pod in (*observed.pods, *draft.ai_masters) if _is_kept(draft.job, pod)}
    for child in draft.children:
        if policy != "None" and child.name not in kept and child.name not in spared:
            draft.delete(child)
    if draft.site.local and not draft.job.supervised:
        for pod in observed.pods:
            if pod.name in kept and not pod.ended:
                _stop_survivor(draft, pod)
    if draft.status.holds(FAILED):
        _recount_active(draft)
    elif draft.job.supervised or draft.job.ai_master:
        # Its pods are active until they end, so that no queue hands out hardware that is in use.
        draft.update(replica_statuses=replicas.tally(draft))
    expire(draft)


def expire(draft: PlanBuilder) -> None:
    if (expiry := expires_at(replace(draft.job, status=draft.status))) and draft.due(expiry):
        draft.actions.append(DeleteJob())


def expires_at(job: Job) -> datetime | None:
    ttl, finished_at = job.policy.ttl_seconds_after_finished, job.status.finished_at
    return None if ttl is None or finished_at is None else finished_at + timedelta(seconds=ttl)


def _is_kept(job: Job, pod: Pod) -> bool:
    policy = job.policy.clean_pod_policy
    return policy == "None" or (policy == "Running" and (pod.phase != RUNNING if job.kubedl else pod.ended))


def _stop_survivor(draft: PlanBuilder, pod: Pod) -> None:
    """A finished job leaves no process on this machine. After a success, one may finish its output first."""
    replica = draft.replicas.get(pod.name, draft.job.chief)
    grace = replica.role.grace_seconds
    if draft.status.holds(FAILED) or draft.due(
        (draft.status.completion_time or draft.now) + timedelta(seconds=grace)
    ):
        draft.actions.append(StopPod(pod, grace))


def _recount_active(draft: PlanBuilder) -> None:
    """The other counts stay as they were at the failure, but `active` tells who still holds hardware."""
    now = replicas.tally(draft)
    draft.update(
        replica_statuses={
            role: replace(counts.idle(), active=now[role].active if role in now else 0)
            for role, counts in draft.status.replica_statuses.items()
        }
    )
