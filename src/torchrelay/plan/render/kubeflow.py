"""What Kubeflow's operator adds to a pod."""

import re
from typing import Any

from torchrelay.dialects.kubeflow.environment import Endpoint, rank_environment, service_address
from torchrelay.dialects.kubeflow.names import WAITER_NAME
from torchrelay.model.job import MAIN_CONTAINER, MASTER, WORKER, Job, Replica
from torchrelay.model.meta import Manifest
from torchrelay.plan.render.common import LOOPBACK, main_ports, waiter_container
from torchrelay.plan.types import PlannerConfig, Waiter

_WAITER_SCRIPT = """\
for try in $(seq {tries}); do
  nslookup {host} && exit 0
  echo "waiting for {host}"
  sleep 2
done
exit 1
"""


def complete(job: Job, replica: Replica, config: PlannerConfig, pod: Manifest) -> None:
    """Changes `pod`, which has its own metadata and spec."""
    spec = pod["spec"]
    spec["containers"] = [_container(job, replica, config, each) for each in spec["containers"]]
    if replica.role.name == WORKER and MASTER in job.roles and not (config.local or job.supervised):
        own = spec.get("initContainers", [])
        taken = {each["name"] for each in own}
        waiters = _master_waiters(job.chief.name, config.waiter)
        spec["initContainers"] = [*own, *(each for each in waiters if each.get("name") not in taken)]


def _addresses(job: Job, config: PlannerConfig) -> tuple[Endpoint, Endpoint]:
    """Where rank 0's store listens, and where an elastic job meets."""
    if config.loopback_ports:
        store_port, rendezvous_port = config.loopback_ports
        return Endpoint(LOOPBACK, store_port), Endpoint(LOOPBACK, rendezvous_port)
    chief_role = job.chief.role
    return service_address(job, chief_role), service_address(job, job.roles.get(WORKER, chief_role))


def _container(job: Job, replica: Replica, config: PlannerConfig, container: Manifest) -> Manifest:
    if container["name"] == MAIN_CONTAINER:
        container = container | {"ports": main_ports(replica.role)}
    if job.supervised:
        return container  # The agent gives each rank its own environment.
    own = container.get("env", [])
    master, rendezvous = _addresses(job, config)
    ours = rank_environment(
        job, replica, master=master, rendezvous=rendezvous, users_variables={each["name"] for each in own}
    )
    return container | {"env": own + [{"name": name, "value": value} for name, value in ours.items()]}


def _master_waiters(host: str, waiter: Waiter) -> list[Manifest]:
    if waiter.template is None:
        return [
            waiter_container(
                WAITER_NAME, waiter.image, _WAITER_SCRIPT.format(host=host, tries=waiter.max_tries)
            )
        ]
    variables = {"MasterAddr": host, "InitContainerImage": waiter.image, "MaxTries": str(waiter.max_tries)}
    return [_filled(container, variables) for container in waiter.template]


def _filled(part: Any, variables: dict[str, str]) -> Any:
    if isinstance(part, str):
        return re.sub(r"\{\{\.(\w+)}}", lambda found: variables.get(found[1], found[0]), part)
    if isinstance(part, dict):
        return {key: _filled(value, variables) for key, value in part.items()}
    return [_filled(item, variables) for item in part] if isinstance(part, list) else part
