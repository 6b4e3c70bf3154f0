"""What becomes of a finished job and its children."""

from collections.abc import Collection
from datetime import datetime, timedelta

from msgspec.structs import replace

from torchrelay.model.job import Job
from torchrelay.model.pod import RUNNING, Pod
from torchrelay.model.status import FAILED
from torchrelay.plan import replicas
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.types import DeleteJob, StopPod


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
