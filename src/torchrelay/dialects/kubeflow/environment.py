"""The environment variables that give an unsupervised job's pod its rank and its rendezvous address."""

from typing import NamedTuple

from torchrelay.dialects.kubeflow import DEFAULT_PORT, PORT_NAME
from torchrelay.model.job import MASTER, ElasticPolicy, Job, Replica, Role, replica_name


class Endpoint(NamedTuple):
    host: str
    port: int


def port_of(role: Role) -> int:
    ports = role.main_container.get("ports", ())
    return next((port["containerPort"] for port in ports if port.get("name") == PORT_NAME), DEFAULT_PORT)


def service_address(job: Job, role: Role) -> Endpoint:
    """Return the in-cluster address of the role's first pod."""
    return Endpoint(replica_name(job.name, role.name, 0), port_of(role))


def rank_environment(
    job: Job, replica: Replica, *, master: Endpoint, rendezvous: Endpoint, users_variables: set[str]
) -> dict[str, str]:
    """Return the variables to append to a container's own, in order."""
    variables = {"PYTHONUNBUFFERED": "1"}
    if MASTER in job.roles:
        variables |= {
            "MASTER_PORT": str(master.port),
            "PET_MASTER_PORT": str(master.port),
            "MASTER_ADDR": master.host,
            "PET_MASTER_ADDR": master.host,
            "WORLD_SIZE": str(job.size * job.processes_per_pod),
            "RANK": str(replica.rank),
            "PET_NODE_RANK": str(replica.rank),
        }
    # A default must not override what the user chose.
    if job.nproc_per_node or "PET_NPROC_PER_NODE" not in users_variables:
        variables["PET_NPROC_PER_NODE"] = job.nproc_per_node or "auto"
    if job.elastic:
        return variables | _elastic_environment(job.elastic, rendezvous)
    return variables | {"PET_NNODES": str(job.size)}


def _elastic_environment(policy: ElasticPolicy, default: Endpoint) -> dict[str, str]:
    optional = {
        "PET_MAX_RESTARTS": None if policy.max_restarts is None else str(policy.max_restarts),
        "PET_RDZV_ID": policy.rdzv_id,
        "PET_RDZV_CONF": ",".join(f"{each.key}={each.value}" for each in policy.rdzv_conf),
        # torchrun parses this as an integer.
        "PET_STANDALONE": "1" if policy.standalone else None,
    }
    return {
        "PET_RDZV_ENDPOINT": f"{policy.rdzv_host or default.host}:{policy.rdzv_port or default.port}",
        "PET_RDZV_BACKEND": policy.rdzv_backend,
        "PET_NNODES": f"{policy.min_replicas}:{policy.max_replicas}",
    } | {name: value for name, value in optional.items() if value}
