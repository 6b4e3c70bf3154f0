"""What all of a job's children share."""

from torchrelay.dialects.kubeflow.names import DEFAULT_PORT, PORT_NAME, owner_reference
from torchrelay.model.job import Job, Role
from torchrelay.model.meta import Manifest


def owned_metadata(job: Job, name: str, labels: dict[str, str]) -> Manifest:
    owner = owner_reference(job.name, job.metadata.uid)
    return {"name": name, "namespace": job.namespace, "labels": labels, "ownerReferences": [owner]}


def main_ports(role: Role) -> list[Manifest]:
    ports: list[Manifest] = role.main_container.get("ports", [])
    if any(port.get("name") == PORT_NAME for port in ports):
        return ports
    return [*ports, {"name": PORT_NAME, "containerPort": DEFAULT_PORT}]
