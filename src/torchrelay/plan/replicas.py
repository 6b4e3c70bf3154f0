"""Count a job's pods, and keep one for each replica of a plain job."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from torchrelay.dialects.kubeflow.names import as_selector
from torchrelay.model import pod as phases
from torchrelay.model.job import Replica
from torchrelay.model.pod import Pod
from torchrelay.model.status import RUNNING, WARNING, ReplicaStatus
from torchrelay.model.units import format_indexes, parse_indexes
from torchrelay.plan import node_bans
from torchrelay.plan.actions import CreateService
from torchrelay.plan.builder import PlanBuilder, pod_key


def is_active(pod: Pod) -> bool:
    return pod.status.phase == phases.RUNNING and not pod.metadata.deleting


def is_lost(draft: PlanBuilder, pod: Pod) -> bool:
    """Return whether the pod failed, or was deleted or disrupted before it was seen to succeed.

    Nothing on a deleted pod tells which came first: the kubelet clears its grace period once it has ended.
    """
    if pod.phase == phases.SUCCEEDED:
        replica = draft.replicas.get(draft.names.replica_name_of(pod))
        if replica is None:  # Status keeps no index for it.
            return pod.metadata.deleting and pod.metadata.deletion_grace_period_seconds > 0
        is_disrupted = any(
            (each.type, each.status) == ("DisruptionTarget", "True") for each in pod.status.conditions
        )
        return (pod.metadata.deleting or is_disrupted) and (
            replica.number not in draft.job.status.succeeded_indexes(replica.role.name)
        )
    return pod.phase == phases.FAILED or (pod.phase == phases.RUNNING and pod.metadata.deleting)


def _has_succeeded(draft: PlanBuilder, pod: Pod) -> bool:
    """A script may answer SIGTERM with code 0. An agent does not, and a finished job's pods are to end."""
    return pod.phase == phases.SUCCEEDED and (
        draft.job.supervised or draft.status.finished or not is_lost(draft, pod)
    )


def tally(draft: PlanBuilder) -> dict[str, ReplicaStatus]:
    job, name_of = draft.job, draft.names.replica_name_of
    members: dict[str, dict[int, Pod]] = {name: {} for name in job.roles}
    for replica, pod in draft.members:
        members[replica.role.name][replica.number] = pod
    leaving = {
        (place.role.name, place.number): pod
        for pod in filter(draft.is_dismissed, draft.observed.pods)
        if (place := draft.replicas.get(name_of(pod))) and place.number not in members[place.role.name]
    }
    counts = {}
    for name, pods in members.items():
        active = {number for number, pod in pods.items() if is_active(pod)}
        succeeded = {number for number, pod in pods.items() if _has_succeeded(draft, pod)}
        succeeded |= {
            number for number in draft.status.succeeded_indexes(name) if number < job.roles[name].replicas
        }
        present = (*pods.values(), *(pod for (role, _), pod in leaving.items() if role == name))
        counts[name] = ReplicaStatus(
            active=len(active) + (sum(map(_is_starting, pods.values())) if job.kubedl else 0),
            succeeded=len(succeeded),
            failed=_count_failed(draft, present),
            selector=as_selector(draft.names.role_labels(job.name, name)),
            active_indexes=format_indexes(active),
            succeeded_indexes=format_indexes(succeeded),
        )
    if job.ai_master:
        counts[job.ai_master.name] = ReplicaStatus(
            active=sum(is_active(pod) or _is_starting(pod) for pod in draft.ai_masters),
            succeeded=sum(_has_succeeded(draft, pod) for pod in draft.ai_masters),
            failed=_count_failed(draft, draft.ai_masters),
        )
    return counts


def _count_failed(draft: PlanBuilder, pods: Iterable[Pod]) -> int:
    return sum(is_lost(draft, pod) and not _has_succeeded(draft, pod) for pod in pods)


def _is_starting(pod: Pod) -> bool:
    """KubeDL counts such a pod as active."""
    if pod.phase != phases.PENDING or not pod.spec.node_name or pod.metadata.deleting:
        return False
    return not any(each.state.waiting for each in pod.status.init_container_statuses)


def vanished(draft: PlanBuilder) -> list[Replica]:
    """Those that ran when status was last written and have no pod now: forced out, or lost unobserved."""
    were_active = {
        role: parse_indexes(each.active_indexes) for role, each in draft.status.replica_statuses.items()
    }
    pods = {pod.name for pod in draft.observed.pods}
    return [
        replica
        for name, replica in draft.replicas.items()
        if name not in pods and replica.number in were_active.get(replica.role.name, ())
    ]


def run_again(draft: PlanBuilder, replica: Replica, pod: Pod) -> None:
    """Give the replica a new pod, even if it has succeeded."""
    draft.dismiss(pod)
    counts, role = draft.status.replica_statuses, replica.role.name
    if role in counts:
        others = format_indexes(draft.status.succeeded_indexes(role) - {replica.number})
        draft.update(replica_statuses=counts | {role: replace(counts[role], succeeded_indexes=others)})


def converge(draft: PlanBuilder) -> None:
    job, observed = draft.job, draft.observed
    replacing = False
    for pod in observed.pods:
        if pod.name not in draft.replicas and pod_key(pod) not in draft.retained:
            draft.dismiss(pod)
        if draft.is_dismissed(pod):
            draft.delete(pod)
        replacing |= (draft.is_dismissed(pod) or pod.phase == phases.FAILED) and pod.name in draft.replicas

    pods = {pod.name for pod in observed.pods}
    succeeded = {role: draft.status.succeeded_indexes(role) for role in job.roles}
    unserved, wanted = missing(draft), []
    for name, replica in draft.replicas.items():
        if name in unserved:
            draft.actions.append(CreateService(replica))
        if name not in pods and replica.number not in succeeded[replica.role.name]:
            wanted.append((replica, name))
    node_bans.create_pods(draft, wanted)
    remove_surplus(draft)
    _warn_of_overwritten_policy(draft)

    counts = draft.status.replica_statuses
    is_overseen = (
        job.ai_master and counts[job.ai_master.name].active and job.chief.role.name not in draft.held_roles
    )
    if (counts[job.chief.role.name].active or is_overseen) and not replacing:
        draft.enter(RUNNING, f"PyTorchJob {job.name} is running.")


def _warn_of_overwritten_policy(draft: PlanBuilder) -> None:
    for role in draft.job.roles.values():
        if "restartPolicy" in role.pod_spec:
            message = f"The restartPolicy in the {role.name}'s pod template is overwritten by the role's own."
            draft.tell(WARNING, draft.names.OVERWRITTEN_POLICY_REASON, message)


def missing(draft: PlanBuilder) -> set[str]:
    return set(_wanted(draft)) - {service.name for service in draft.observed.services}


def remove_surplus(draft: PlanBuilder) -> None:
    wanted = _wanted(draft)
    for service in draft.observed.services:
        if service.name not in wanted:
            draft.delete(service)


def _wanted(draft: PlanBuilder) -> Collection[str]:
    """Supervised ranks meet by address, unless an AIMaster keeps them to KubeDL's ways."""
    job = draft.job
    if draft.site.local or (job.supervised and not job.ai_master):
        return ()
    return [job.chief.name] if job.kubedl else draft.replicas
