"""Run the runtime's initializers and other jobs, each until it succeeds, in `dependsOn` order."""

from datetime import timedelta

from msgspec.structs import replace

from torchrelay.dialects.trainer.dialect import DEFAULT_BACKOFF_LIMIT
from torchrelay.model import pod as phases
from torchrelay.model.job import WORKER, Replica, Role
from torchrelay.model.pod import Pod
from torchrelay.model.status import BACKOFF_LIMIT_EXCEEDED, NORMAL, WARNING
from torchrelay.model.trainer import AuxiliaryPodStatus
from torchrelay.plan import completion, node_bans, pod_status
from torchrelay.plan.builder import PlanBuilder, pod_key
from torchrelay.plan.lifecycle import is_overdue
from torchrelay.plan.trainer.render import features_of
from torchrelay.plan.types import Deferrals


def record_successes(builder: PlanBuilder) -> None:
    """Store which pods have succeeded, so that neither a suspension nor their deletion runs them again."""
    for pod in builder.unranked_pods:
        if pod.phase == phases.SUCCEEDED and not _was_stopped(pod):
            name = builder.dialect.replica_name_of(pod)
            _store(builder, name, replace(_state(builder, name), succeeded=True))


def sync(builder: PlanBuilder) -> Deferrals:
    """Create, retry or fail the auxiliary pods, and hold the trainers until their turn."""
    job, pods, wanted = builder.job, {pod.name: pod for pod in builder.unranked_pods}, []
    for each in pods.values():
        pod_status.report_pod(builder, each)
    for replica in job.auxiliary_replicas():
        state = _state(builder, replica.name)
        if state.succeeded:
            continue
        pod = pods.get(_pod_name(replica, state))
        # One that is deleted with no grace period goes at once, wherever it is.
        if pod and pod.metadata.deletion_grace_period_seconds and is_overdue(builder, pod):
            state, pod = replace(state, abandoned=state.abandoned + 1), None
            _store(builder, replica.name, state)
        if pod is None and may_start(builder, replica.role):
            wanted.append((replica, _pod_name(replica, state)))
        elif pod and pod.ended and not pod.metadata.deleting:
            _retry(builder, replica, pod)
    if builder.status.finished:
        return Deferrals.of_roles(job.roles)
    node_bans.create_pods(builder, wanted, Deferrals())
    if may_start(builder, job.roles[WORKER]):
        return Deferrals()
    awaited = features_of(job).jobs[job.roles[WORKER].key].depends_on
    builder.record_event(NORMAL, "WaitingForInitializers", f"The trainers wait for {', '.join(awaited)}.")
    return Deferrals.of_roles(job.roles)


def may_start(builder: PlanBuilder, role: Role) -> bool:
    """Return whether the jobs that a role depends on have come far enough."""
    roles = {each.key: each for each in builder.job.all_roles}
    return all(
        has_completed(builder, roles[name]) or (state == "Ready" and is_ready(builder, roles[name]))
        for name, state in features_of(builder.job).jobs[role.key].depends_on.items()
    )


def has_completed(builder: PlanBuilder, role: Role) -> bool:
    return replace(builder.job, status=builder.status).has_completed(role)


def has_failed(builder: PlanBuilder, role: Role) -> bool:
    """Return whether an auxiliary role has used up its tries."""
    replicas = (each for each in builder.job.auxiliary_replicas() if each.role is role)
    limit = features_of(builder.job).jobs[role.key].backoff_limit
    failures = sum(_state(builder, each.name).failures for each in replicas)
    return failures > (DEFAULT_BACKOFF_LIMIT if limit is None else limit)


def is_ready(builder: PlanBuilder, role: Role) -> bool:
    """Return whether as many of a role's pods as it needs are ready or have succeeded."""
    ready = {
        builder.dialect.replica_name_of(pod)
        for pod in pods_of(builder, role)
        if pod.phase == phases.SUCCEEDED
        or (pod.phase == phases.RUNNING and not pod.condition("Ready", "False"))
        if not pod.metadata.deleting
    }
    return len(ready) >= (builder.job.smallest_size if role.name == WORKER else role.replicas)


def pods_of(builder: PlanBuilder, role: Role) -> list[Pod]:
    label, pods = builder.dialect.ROLE_LABEL, (*builder.observed.pods, *builder.unranked_pods)
    return [pod for pod in pods if pod.metadata.labels.get(label) == role.name.lower()]


def _pod_name(replica: Replica, state: AuxiliaryPodStatus) -> str:
    return f"{replica.name}-{state.abandoned}" if state.abandoned else replica.name


def _retry(builder: PlanBuilder, replica: Replica, pod: Pod) -> None:
    """Count a pod's failure, and fail the job or else delete the pod after a back-off."""
    state = _state(builder, replica.name)
    if state.last_failed != pod_key(pod) and not _was_stopped(pod):
        state = replace(state, failures=state.failures + 1, last_failed=pod_key(pod))
        _store(builder, replica.name, state)
    if has_failed(builder, replica.role):
        failure = completion.pod_failure(pod)
        message = f"{replica.role.name} has used up its tries; {failure.message}"
        completion.fail(builder, replace(failure, reason=BACKOFF_LIMIT_EXCEEDED, message=message), WARNING)
        return
    ending = pod.exit_of(pod.main_name)
    pause = timedelta(seconds=completion.backoff_seconds(state.failures))
    if ending and ending.finished_at and builder.now < ending.finished_at + pause:
        builder.requeue_at(ending.finished_at + pause)
    else:
        builder.delete(pod)


def _was_stopped(pod: Pod) -> bool:
    """Return whether the pod was deleted or disrupted, so that its exit code says nothing of its work."""
    return pod.metadata.deleting or pod.condition("DisruptionTarget", "True") is not None


def _state(builder: PlanBuilder, name: str) -> AuxiliaryPodStatus:
    return builder.status.auxiliary_pods.get(name, AuxiliaryPodStatus())


def _store(builder: PlanBuilder, name: str, state: AuxiliaryPodStatus) -> None:
    builder.update_status(auxiliary_pods=builder.status.auxiliary_pods | {name: state})
