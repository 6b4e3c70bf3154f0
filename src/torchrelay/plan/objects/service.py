"""The headless service that gives a pod its DNS name."""

from torchrelay.dialects.kubeflow.names import replica_labels
from torchrelay.model.job import Job, Replica
from torchrelay.model.meta import Manifest
from torchrelay.plan.objects.owned import main_ports, owned_metadata


def render_service(job: Job, replica: Replica) -> Manifest:
    labels = replica_labels(job.name, replica)
    ports = {}
    # A service needs every port named and none twice. The training port comes last, so its name stays.
    for port in main_ports(replica.role):
        number, protocol = port["containerPort"], port.get("protocol", "TCP")
        name = port.get("name") or f"{protocol.lower()}-{number}"
        ports[number, protocol] = {"name": name, "port": number, "protocol": protocol}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": owned_metadata(job, replica.name, labels),
        "spec": {"clusterIP": "None", "selector": labels, "ports": list(ports.values())},
    }
