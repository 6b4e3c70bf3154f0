"""A NetworkPolicy for each job: torch's store and its collectives take any caller's word."""

from collections.abc import Iterator

from torchrelay.dialects.kubedl.names import ROLE_LABEL
from torchrelay.dialects.kubeflow.environment import port_of
from torchrelay.model.job import Role
from torchrelay.model.meta import Manifest
from torchrelay.model.status import WARNING
from torchrelay.plan import companions
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.render.owned import owned_object

_KIND = "NetworkPolicy"
_NO_PERMISSION = (
    "The job has no NetworkPolicy, as the operator may not list networkpolicies.networking.k8s.io; "
    "give it the permissions that 'torchrelay install' does"
)


def converge(draft: PlanBuilder) -> None:
    """No pod starts before it is there. It stays as long as the job, since pods may outlast the training."""
    job = draft.job
    if draft.status.finished or job.suspended or not _is_wanted(draft):
        return
    companions.converge(
        draft, _KIND, [owned_object(job, "networking.k8s.io/v1", _KIND, job.name, _spec(draft))]
    )
    if job.name not in companions.existing(draft, _KIND):
        draft.held_roles.update(job.roles)


def _is_wanted(draft: PlanBuilder) -> bool:
    """Return whether the job gets one. The default gives way where it would stop the job."""
    job, site = draft.job, draft.site
    if site.network_policies or not (site.supervised_network_policies and job.supervised):
        return site.network_policies
    # A pod on the host's network calls from its node's address, which no pod selector matches.
    roles = [*job.roles.values(), *filter(None, [job.ai_master])]
    if (job.kubedl and job.kubedl.host_network) or any(role.pod_spec.get("hostNetwork") for role in roles):
        return False
    if _KIND in draft.observed.unavailable_kinds:
        draft.tell(WARNING, "NoNetworkPolicy", _NO_PERMISSION)
        return False
    return True


def _declared_ports(role: Role) -> Iterator[tuple[int, str]]:
    """Yield the ports of the role's containers and sidecars, and the one that Prometheus scrapes."""
    for container in (*role.pod_spec.get("initContainers", ()), *role.pod_spec["containers"]):
        for port in container.get("ports", ()):
            yield port["containerPort"], port.get("protocol", "TCP")
    scraped = role.template.get("metadata", {}).get("annotations", {}).get("prometheus.io/port", "")
    if scraped.isdecimal() and 0 < int(scraped[:6]) < 65536:
        yield int(scraped[:6]), "TCP"


def _spec(draft: PlanBuilder) -> Manifest:
    job = draft.job
    own = {"matchLabels": draft.names.job_labels(job.name)}
    rules: list[Manifest] = [{"from": [{"podSelector": own}]}]
    closed = {*map(port_of, job.roles.values()), job.elastic and job.elastic.rdzv_port}
    # Any other port that a container declares is there to be reached, as for metrics.
    declared = {
        port for role in job.roles.values() for port in _declared_ports(role) if port[0] not in closed
    }
    # Policies add up, so opening one would undo a namespace's default deny. That takes the administrator.
    if declared and draft.site.network_policies:
        rules.append(
            {"ports": [{"port": number, "protocol": protocol} for number, protocol in sorted(declared)]}
        )
    trainers = {"key": ROLE_LABEL, "operator": "NotIn", "values": ["aimaster", "tensorboard"]}
    selector = own | {"matchExpressions": [trainers]} if job.kubedl else own
    return {"podSelector": selector, "policyTypes": ["Ingress"], "ingress": rules}
