"""Keep one pod, and on a cluster one service, for each replica."""

from torchrelay.dialects.kubeflow.names import as_selector, replica_name_of, role_labels
from torchrelay.model import pod as phases
from torchrelay.model.indexes import format_indexes, parse_indexes
from torchrelay.model.job import Replica, replica_name
from torchrelay.model.pod import Pod
from torchrelay.model.status import RUNNING, WARNING, Event, ReplicaStatus
from torchrelay.plan.draft import Draft
from torchrelay.plan.types import CreatePod, CreateService


def is_active(pod: Pod) -> bool:
    return pod.phase == phases.RUNNING and not pod.metadata.deleting


def is_lost(pod: Pod) -> bool:
    """It failed, or someone is deleting it while it runs."""
    return pod.phase == phases.FAILED or (pod.phase == phases.RUNNING and pod.metadata.deleting)


def tally(draft: Draft) -> dict[str, ReplicaStatus]:
    pods = {replica_name_of(pod): pod for pod in draft.observed.pods}
    pods |= {replica.name: pod for replica, pod in draft.members}
    counts = {}
    for role in draft.job.roles.values():
        numbers = range(role.replicas)
        present = {
            n: pods[name] for n in numbers if (name := replica_name(draft.job.name, role.name, n)) in pods
        }
        members = {n: pod for n, pod in present.items() if not draft.is_dismissed(pod)}
        active = {n for n, pod in members.items() if is_active(pod)}
        succeeded = {n for n, pod in members.items() if pod.phase == phases.SUCCEEDED}
        succeeded |= _succeeded_indexes(draft, role.name) & set(numbers)
        counts[role.name] = ReplicaStatus(
            active=len(active),
            succeeded=len(succeeded),
            failed=sum(map(is_lost, present.values())),
            selector=as_selector(role_labels(draft.job.name, role.name)),
            active_indexes=format_indexes(active),
            succeeded_indexes=format_indexes(succeeded),
        )
    return counts


def vanished(draft: Draft) -> list[Replica]:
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


def _succeeded_indexes(draft: Draft, role_name: str) -> set[int]:
    return parse_indexes(draft.status.replica_statuses.get(role_name, ReplicaStatus()).succeeded_indexes)


def converge(draft: Draft) -> None:
    job, observed = draft.job, draft.observed
    replacing = False
    for pod in observed.pods:
        if pod.name not in draft.replicas:
            draft.dismiss(pod)
        if draft.is_dismissed(pod):
            draft.delete(pod)
            replacing |= pod.name in draft.replicas
    for service in observed.services:
        if service.name not in draft.replicas:
            draft.delete(service)

    pods = {pod.name for pod in observed.pods}
    services = {service.name for service in observed.services}
    succeeded = {role: _succeeded_indexes(draft, role) for role in job.roles}
    for name, replica in draft.replicas.items():
        if name not in services and not draft.site.local:
            draft.actions.append(CreateService(replica))
        if name not in pods and replica.number not in succeeded[replica.role.name]:
            draft.actions.append(CreatePod(replica, name))
    _warn_of_overwritten_policy(draft)

    if draft.status.replica_statuses[job.chief.role.name].active and not replacing:
        draft.enter(RUNNING, f"PyTorchJob {job.name} is running.")


def _warn_of_overwritten_policy(draft: Draft) -> None:
    for role in draft.job.roles.values():
        if "restartPolicy" in role.pod_spec:
            message = f"The restartPolicy in the {role.name}'s pod template is overwritten by the role's own."
            draft.events.append(Event(type=WARNING, reason="SetPodTemplateRestartPolicy", message=message))
