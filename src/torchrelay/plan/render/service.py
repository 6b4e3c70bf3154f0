"""The service that gives a pod its DNS name."""

from torchrelay.dialects.kubedl.names import GENERATION_LABEL
from torchrelay.dialects.kubeflow.names import PORT_NAME
from torchrelay.dialects.naming import NAMES
from torchrelay.model.job import Job, Replica
from torchrelay.model.meta import Manifest
from torchrelay.plan.render.owned import main_ports, owned_metadata


def render_service(job: Job, replica: Replica, generation: str = "") -> Manifest:
    """`generation` is that of the Master that a KubeDL job's service is for. By default, the job's."""
    labels = selector = NAMES[job.api_version].replica_labels(job.name, replica)
    ports = {}
    # A service needs every port named and none twice. The training port comes last, so its name stays.
    for port in main_ports(replica.role):
        number, protocol = port["containerPort"], port.get("protocol", "TCP")
        name = port.get("name") or f"{protocol.lower()}-{number}"
        ports[number, protocol] = {"name": name, "port": number, "protocol": protocol}
    spec: Manifest = {"clusterIP": "None"}
    if job.kubedl and job.kubedl.elastic:
        labels = labels | {GENERATION_LABEL: generation or str(job.metadata.generation)}
        # That keeps new Workers from an old Master. Agents do so without a gap in the DNS.
        selector = selector if job.supervised else labels
    if job.kubedl and job.kubedl.host_network:
        # By name, the port follows the Master from pod to pod.
        spec = {}
        ports = {
            key: port | {"targetPort": PORT_NAME} if port["name"] == PORT_NAME else port
            for key, port in ports.items()
        }
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": owned_metadata(job, replica.name, labels),
        "spec": spec | {"selector": selector, "ports": list(ports.values())},
    }
