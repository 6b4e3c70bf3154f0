"""What all of a job's children share."""

from torchrelay.dialects.kubeflow.names import DEFAULT_PORT, PORT_NAME
from torchrelay.dialects.naming import NAMES
from torchrelay.model.job import Job, Role
from torchrelay.model.meta import Manifest

LOOPBACK = "127.0.0.1"


def owned_metadata(job: Job, name: str, labels: dict[str, str]) -> Manifest:
    owner = NAMES[job.api_version].owner_reference(job.name, job.metadata.uid)
    return {"name": name, "namespace": job.namespace, "labels": labels, "ownerReferences": [owner]}


def owned_object(job: Job, api_version: str, kind: str, name: str, spec: Manifest) -> Manifest:
    metadata = owned_metadata(job, name, NAMES[job.api_version].job_labels(job.name))
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def main_ports(role: Role) -> list[Manifest]:
    ports: list[Manifest] = role.main_container.get("ports", [])
    if any(port.get("name") == PORT_NAME for port in ports):
        return ports
    return [*ports, {"name": PORT_NAME, "containerPort": DEFAULT_PORT}]


def waiter_container(name: str, image: str, script: str) -> Manifest:
    return {
        "name": name,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sh", "-c", script],
        "resources": {
            "requests": {"cpu": "50m", "memory": "10Mi"},
            "limits": {"cpu": "100m", "memory": "20Mi"},
        },
    }
