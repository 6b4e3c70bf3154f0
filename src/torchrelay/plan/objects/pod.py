"""A replica's pod. The user's template is copied where it changes, never altered."""

from torchrelay.dialects.kubeflow.environment import Address, rank_environment, service_address
from torchrelay.dialects.kubeflow.names import WAITER_NAME, pod_labels
from torchrelay.model.job import MAIN_CONTAINER, MASTER, WORKER, Job, Replica
from torchrelay.model.meta import Manifest
from torchrelay.plan.objects.owned import main_ports, owned_metadata
from torchrelay.plan.objects.supervised import supervised_spec, supervision_labels
from torchrelay.plan.restarts import pod_restart_policy
from torchrelay.plan.types import CLUSTER, Site

LOOPBACK = "127.0.0.1"

_WAITER_IMAGE = "alpine:3.10"
_WAITER_SCRIPT = """\
for try in $(seq 100); do
  nslookup {host} && exit 0
  echo "waiting for {host}"
  sleep 2
done
exit 1
"""


def render_pod(job: Job, replica: Replica, site: Site = CLUSTER, name: str = "") -> Manifest:
    role = replica.role
    users_metadata = role.template.get("metadata", {})
    labels = users_metadata.get("labels", {}) | pod_labels(job.name, replica)
    if job.supervised:
        labels |= supervision_labels(job, site)
    metadata = owned_metadata(job, name or replica.name, labels)
    metadata |= {key: users_metadata[key] for key in ("annotations", "finalizers") if key in users_metadata}

    spec: Manifest = role.pod_spec | {
        "restartPolicy": pod_restart_policy(job, role),
        "containers": [_container(job, replica, site, each) for each in role.pod_spec["containers"]],
    }
    init_containers = spec.get("initContainers", [])
    needs_waiter = role.name == WORKER and MASTER in job.roles and not site.local
    if job.supervised:
        spec = spec if site.local else supervised_spec(job, role, site, spec)
    elif needs_waiter and all(each["name"] != WAITER_NAME for each in init_containers):
        spec["initContainers"] = [*init_containers, _master_waiter(job.chief.name)]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _addresses(job: Job, site: Site) -> tuple[Address, Address]:
    """Where rank 0's store listens, and where an elastic job meets."""
    if site.loopback_ports:
        store_port, rendezvous_port = site.loopback_ports
        return Address(LOOPBACK, store_port), Address(LOOPBACK, rendezvous_port)
    chief_role = job.chief.role
    return service_address(job, chief_role), service_address(job, job.roles.get(WORKER, chief_role))


def _container(job: Job, replica: Replica, site: Site, container: Manifest) -> Manifest:
    if container["name"] == MAIN_CONTAINER:
        container = container | {"ports": main_ports(replica.role)}
    if job.supervised:
        return container  # The agent gives each rank its own environment.
    own = container.get("env", [])
    master, rendezvous = _addresses(job, site)
    ours = rank_environment(
        job, replica, master=master, rendezvous=rendezvous, users_variables={each["name"] for each in own}
    )
    return container | {"env": own + [{"name": name, "value": value} for name, value in ours.items()]}


def _master_waiter(host: str) -> Manifest:
    return {
        "name": WAITER_NAME,
        "image": _WAITER_IMAGE,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sh", "-c", _WAITER_SCRIPT.format(host=host)],
        "resources": {
            "requests": {"cpu": "50m", "memory": "10Mi"},
            "limits": {"cpu": "100m", "memory": "20Mi"},
        },
    }
