"""Keep one pod, and on a cluster one service, for each replica."""

from collections import Counter

from torchrelay.dialects.kubeflow.names import as_selector, role_labels
from torchrelay.model import pod as phases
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
    active, succeeded, failed = Counter[str](), Counter[str](), Counter[str]()
    for pod in draft.observed.pods:
        if replica := draft.replicas.get(pod.name):
            active[replica.role.name] += is_active(pod)
            succeeded[replica.role.name] += pod.phase == phases.SUCCEEDED and not draft.is_dismissed(pod)
            failed[replica.role.name] += is_lost(pod)
    return {
        role: ReplicaStatus(
            active=active[role],
            succeeded=succeeded[role],
            failed=failed[role],
            selector=as_selector(role_labels(draft.job.name, role)),
        )
        for role in draft.job.roles
    }


def count(draft: Draft) -> None:
    draft.update(replica_statuses=tally(draft))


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
    for name, replica in draft.replicas.items():
        if name not in services and not draft.site.local:
            draft.actions.append(CreateService(replica))
        if name not in pods:
            draft.actions.append(CreatePod(replica))
    _warn_of_overwritten_policy(draft)

    leading_roles = job.roles if job.supervised else [job.chief.role.name]
    if any(draft.status.replica_statuses[role].active for role in leading_roles) and not replacing:
        draft.enter(RUNNING, f"PyTorchJob {job.name} is running.")


def _warn_of_overwritten_policy(draft: Draft) -> None:
    for role in draft.job.roles.values():
        if "restartPolicy" in role.pod_spec:
            message = f"The restartPolicy in the {role.name}'s pod template is overwritten by the role's own."
            draft.events.append(Event(type=WARNING, reason="SetPodTemplateRestartPolicy", message=message))
