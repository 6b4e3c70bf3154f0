"""Count a job's pods, and keep a pod and a Service for each replica of a plain job."""

from collections.abc import Iterable

from msgspec.structs import replace

from torchrelay.model import pod as phases
from torchrelay.model.job import Replica
from torchrelay.model.meta import as_selector
from torchrelay.model.pod import Pod
from torchrelay.model.status import RUNNING, WARNING, ReplicaStatus
from torchrelay.model.units import format_indexes, parse_indexes
from torchrelay.plan import node_bans
from torchrelay.plan.actions import CreateService
from torchrelay.plan.builder import PlanBuilder, pod_key
from torchrelay.plan.types import Deferrals


def is_active(pod: Pod) -> bool:
    return pod.status.phase == phases.RUNNING and not pod.metadata.deleting


def is_lost(builder: PlanBuilder, pod: Pod) -> bool:
    """Return whether the pod failed, or was deleted or disrupted before it was seen to succeed.

    Nothing on a deleted pod tells which came first: the kubelet clears its grace period once it has ended.
    """
    if pod.phase == phases.SUCCEEDED:
        replica = builder.replicas.get(builder.dialect.replica_name_of(pod))
        if replica is None:  # Status keeps no index for it.
            return pod.metadata.deleting and pod.metadata.deletion_grace_period_seconds > 0
        is_disrupted = pod.condition("DisruptionTarget", "True") is not None
        return (pod.metadata.deleting or is_disrupted) and (
            replica.number not in builder.job.status.succeeded_indexes(replica.role.name)
        )
    return pod.phase == phases.FAILED or (pod.phase == phases.RUNNING and pod.metadata.deleting)


def _has_succeeded(builder: PlanBuilder, pod: Pod) -> bool:
    """Return whether the pod has succeeded.

    A plain script's exit code 0 after an unplanned SIGTERM does not count.
    """
    return pod.phase == phases.SUCCEEDED and (
        builder.job.supervised or builder.status.finished or not is_lost(builder, pod)
    )


def count(builder: PlanBuilder) -> dict[str, ReplicaStatus]:
    """Return `status.replicaStatuses`."""
    job, name_of = builder.job, builder.dialect.replica_name_of
    members: dict[str, dict[int, Pod]] = {name: {} for name in job.roles}
    for replica, pod in builder.members:
        members[replica.role.name][replica.number] = pod
    leaving = {
        (owner.role.name, owner.number): pod
        for pod in filter(builder.is_marked, builder.observed.pods)
        if (owner := builder.replicas.get(name_of(pod))) and owner.number not in members[owner.role.name]
    }
    counts = {}
    for name, pods in members.items():
        active = {number for number, pod in pods.items() if is_active(pod)}
        succeeded = {number for number, pod in pods.items() if _has_succeeded(builder, pod)}
        succeeded |= {
            number for number in builder.status.succeeded_indexes(name) if number < job.roles[name].replicas
        }
        present = (*pods.values(), *(pod for (role, _), pod in leaving.items() if role == name))
        counts[name] = ReplicaStatus(
            active=len(active) + sum(map(builder.hooks.is_active_while_pending, pods.values())),
            succeeded=len(succeeded),
            failed=_count_failed(builder, present),
            selector=as_selector(builder.dialect.role_labels(job.name, name)),
            active_indexes=format_indexes(active),
            succeeded_indexes=format_indexes(succeeded),
        )
    if unranked := builder.hooks.unranked_role(job):
        counts[unranked.name] = ReplicaStatus(
            active=sum(
                is_active(pod) or builder.hooks.is_active_while_pending(pod) for pod in builder.unranked_pods
            ),
            succeeded=sum(_has_succeeded(builder, pod) for pod in builder.unranked_pods),
            failed=_count_failed(builder, builder.unranked_pods),
        )
    return counts


def _count_failed(builder: PlanBuilder, pods: Iterable[Pod]) -> int:
    return sum(is_lost(builder, pod) and not _has_succeeded(builder, pod) for pod in pods)


def find_vanished(builder: PlanBuilder) -> list[Replica]:
    """Return the replicas that were active in the stored status and now have no pod."""
    were_active = {
        role: parse_indexes(each.active_indexes) for role, each in builder.status.replica_statuses.items()
    }
    pods = {pod.name for pod in builder.observed.pods}
    return [
        replica
        for name, replica in builder.replicas.items()
        if name not in pods and replica.number in were_active.get(replica.role.name, ())
    ]


def rerun(builder: PlanBuilder, replica: Replica, pod: Pod) -> None:
    """Give the replica a new pod, even if it has succeeded."""
    builder.mark_for_deletion(pod)
    counts, role = builder.status.replica_statuses, replica.role.name
    if role in counts:
        others = format_indexes(builder.status.succeeded_indexes(role) - {replica.number})
        builder.update_status(
            replica_statuses=counts | {role: replace(counts[role], succeeded_indexes=others)}
        )


def sync(builder: PlanBuilder, deferrals: Deferrals) -> None:
    """Create a plain job's missing pods and Services, delete the surplus ones, and mark it as running."""
    job, observed = builder.job, builder.observed
    replacing = False
    for pod in observed.pods:
        if pod.name not in builder.replicas and pod_key(pod) not in deferrals.pods:
            builder.mark_for_deletion(pod)
        if builder.is_marked(pod):
            builder.delete(pod)
        replacing |= (builder.is_marked(pod) or pod.phase == phases.FAILED) and pod.name in builder.replicas

    pods = {pod.name for pod in observed.pods}
    succeeded = {role: builder.status.succeeded_indexes(role) for role in job.roles}
    services = () if builder.config.local else builder.hooks.service_names(builder)
    unserved, wanted = set(services) - {service.name for service in observed.services}, []
    for name, replica in builder.replicas.items():
        if name in unserved:
            builder.actions.append(CreateService(replica))
        if name not in pods and replica.number not in succeeded[replica.role.name]:
            wanted.append((replica, name))
    node_bans.create_pods(builder, wanted, deferrals)
    for service in observed.services:
        if service.name not in services:
            builder.delete(service)
    _warn_of_overwritten_policy(builder)

    if builder.hooks.is_running(builder, deferrals) and not replacing:
        builder.set_condition(RUNNING, f"{builder.dialect.KIND} {job.name} is running.")


def _warn_of_overwritten_policy(builder: PlanBuilder) -> None:
    for role in builder.job.roles.values():
        if "restartPolicy" in role.pod_spec:
            message = f"The restartPolicy in the {role.name}'s pod template is overwritten by the role's own."
            builder.record_event(WARNING, builder.dialect.OVERWRITTEN_POLICY_REASON, message)
