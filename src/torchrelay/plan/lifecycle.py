"""Suspend and resume a job, and clean up after it has finished."""

from collections.abc import Callable, Collection
from datetime import datetime, timedelta

from msgspec.structs import replace

from torchrelay.model.job import Job
from torchrelay.model.pod import PENDING, RUNNING, Pod
from torchrelay.model.status import FAILED, NORMAL, SUSPENDED, SUSPENDED_WITH
from torchrelay.plan import conditions, replicas
from torchrelay.plan.actions import DeleteJob, StopPod
from torchrelay.plan.builder import PlanBuilder

_MAX_PROBLEM_LENGTH = 400


def sync_suspension(builder: PlanBuilder) -> bool:
    """Suspend or resume the job, and return whether it is suspended.

    A suspended job has no pods, and its active deadline does not run.
    """
    job = builder.job
    moment = builder.now.isoformat()
    if job.suspended and not builder.status.holds(SUSPENDED):
        builder.transition(
            SUSPENDED,
            f"{builder.dialect.KIND} {job.name} is suspended.{_startup_problem(builder)}",
            subject=moment,
        )
    if not builder.status.holds(SUSPENDED):
        return False

    # Resuming waits for the old pods to go, so that their ends are never taken for failures.
    if job.suspended or not all(map(builder.is_marked, builder.observed.pods)):
        spared = [pod for pod in builder.unranked_pods if builder.hooks.stays_while_suspended(pod)]
        for child in builder.children:
            if child not in spared:
                builder.delete(child)
        _set_active(builder, lambda role: _count_saving(builder, role))
        return True

    message = f"{builder.dialect.KIND} {job.name} is resumed."
    builder.status = conditions.leave_suspension(
        builder.status, builder.dialect.RESUMED_REASON, message, builder.now
    )
    builder.update_status(start_time=None, replica_statuses={})
    builder.record_event(NORMAL, builder.dialect.RESUMED_REASON, message, moment)
    return False


def _startup_problem(builder: PlanBuilder) -> str:
    """Return why a pod has not started, if one has not. A queue may have evicted the job for that."""
    for _, pod in builder.members:
        for reason, message in pod.problems() if pod.phase == PENDING else ():
            detail = " ".join(message.split())[:_MAX_PROBLEM_LENGTH]
            return f"{SUSPENDED_WITH}pod {pod.name}: {reason}: {detail}"
    return ""


def _count_saving(builder: PlanBuilder, role_name: str) -> int:
    """Return how many of a supervised role's pods still run, and may be saving.

    They stay active in the status, since a queue releases the quota once no pod is.
    """
    if not (builder.job.supervised and role_name in builder.job.roles):
        return 0
    labels = builder.dialect.role_labels(builder.job.name, role_name).items()
    return sum(
        pod.phase == RUNNING and labels <= pod.metadata.labels.items() and not is_overdue(builder, pod)
        for pod in builder.observed.pods
    )


def is_overdue(builder: PlanBuilder, pod: Pod) -> bool:
    """Return whether a deleted pod is past its grace period. On a dead node, it would never end."""
    return builder.has_passed(pod.metadata.deletion_timestamp)


def clean_up(builder: PlanBuilder, spared: Collection[str] = ()) -> None:
    """Apply a finished job's `cleanPodPolicy` and TTL. `spared` names pods that are about to exit anyway."""
    policy, observed = builder.job.policy.clean_pod_policy, builder.observed
    kept = {
        pod.name
        for pod in (*observed.pods, *builder.unranked_pods)
        if policy == "None" or (policy == "Running" and not builder.hooks.counts_as_running(pod))
    }
    for child in builder.children:
        if policy != "None" and child.name not in kept and child.name not in spared:
            builder.delete(child)
    if builder.config.local and not builder.job.supervised:
        for pod in observed.pods:
            if pod.name in kept and not pod.ended:
                _stop_local_pod(builder, pod)
    if builder.status.holds(FAILED):
        # The `active` counts show the hardware in use. The other counts are final.
        now = replicas.count(builder)
        _set_active(builder, lambda role: now[role].active if role in now else 0)
    elif builder.job.supervised or builder.hooks.unranked_role(builder.job):
        # Its pods are active until they end, so that no queue hands out hardware that is in use.
        builder.update_status(replica_statuses=replicas.count(builder))
    expire(builder)


def expire(builder: PlanBuilder) -> None:
    """Delete the job once its `ttlSecondsAfterFinished` has run out."""
    expiry = expires_at(replace(builder.job, status=builder.status))
    builder.requeue_at(expiry)
    if builder.has_passed(expiry):
        builder.actions.append(DeleteJob())


def expires_at(job: Job) -> datetime | None:
    ttl, finished_at = job.policy.ttl_seconds_after_finished, job.status.finished_at
    return None if ttl is None or finished_at is None else finished_at + timedelta(seconds=ttl)


def _stop_local_pod(builder: PlanBuilder, pod: Pod) -> None:
    """Stop a finished local job's pod. After a success, it first gets its grace period to finish."""
    replica = builder.replicas.get(pod.name, builder.job.chief)
    grace = replica.role.grace_seconds
    deadline = (builder.status.completion_time or builder.now) + timedelta(seconds=grace)
    if builder.status.holds(FAILED) or builder.has_passed(deadline):
        builder.actions.append(StopPod(pod, grace))
    else:
        builder.requeue_at(deadline)


def _set_active(builder: PlanBuilder, active_of: Callable[[str], int]) -> None:
    """Set each role's `active` count, and list none of its replicas as running."""
    counts = builder.status.replica_statuses
    counts = {role: replace(each.idle(), active=active_of(role)) for role, each in counts.items()}
    builder.update_status(replica_statuses=counts)
