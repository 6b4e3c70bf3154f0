"""Find the URLs of a job's TensorBoard and of the Kubernetes dashboard."""

from torchrelay.client.info import FORWARDED_TENSORBOARD, TENSORBOARD_PORT
from torchrelay.client.kubernetes.errors import get_optional
from torchrelay.client.kubernetes.nodes import first_ready_address
from torchrelay.dialects.base import Dialect
from torchrelay.dialects.registry import DIALECTS
from torchrelay.kube import Api
from torchrelay.kube.resources import INGRESSES, SERVICES
from torchrelay.model.errors import NotFound
from torchrelay.model.meta import Manifest
from torchrelay.model.pod import Pod

_DASHBOARD = "kubernetes-dashboard"


def tensorboards(api: Api, namespace: str | None, job_name: str | None) -> dict[tuple[str, str], str]:
    selector = "role=tensorboard," + (f"release={job_name}" if job_name else "release")
    services = (get_optional(api, SERVICES.path(namespace), labelSelector=selector) or {}).get("items", ())
    exposed = [each for each in services if each["spec"]["type"] != "ClusterIP"]
    node = first_ready_address(api) if exposed else None
    found = {
        (each["metadata"]["namespace"], each["metadata"]["labels"]["release"]): (
            FORWARDED_TENSORBOARD if each["spec"]["type"] == "ClusterIP" else f"http://{_address(each, node)}"
        )
        for each in services
        if each["spec"].get("ports")
    }
    for dialect in DIALECTS.values():
        if dialect.HAS_TENSORBOARD_INGRESS:
            found |= _of_ingresses(api, dialect, namespace, job_name)
    return found


def _of_ingresses(
    api: Api, dialect: Dialect, namespace: str | None, job_name: str | None
) -> dict[tuple[str, str], str]:
    """Return the URLs of KubeDL's ingresses. A job gets one only if the administrator allows it."""
    label = dialect.JOB_LABEL
    selector = f"{dialect.CHILDREN_SELECTOR}," + (f"{label}={job_name}" if job_name else label)
    found = {}
    for each in (get_optional(api, INGRESSES.path(namespace), labelSelector=selector) or {}).get("items", ()):
        metadata = each["metadata"]
        for rule in each["spec"].get("rules", ()):
            host = rule.get("host") or f"{metadata['name']}.{metadata['namespace']}.svc:{TENSORBOARD_PORT}"
            for route in rule.get("http", {}).get("paths", ()):
                url = f"http://{host}{route.get('path', '')}"
                found[metadata["namespace"], metadata["labels"][label]] = url
    return found


def log_viewer(api: Api, pod: Pod, arena_namespace: str) -> str:
    namespace = pod.metadata.namespace
    for home in dict.fromkeys((namespace, arena_namespace, "kube-system", _DASHBOARD)):
        service = get_optional(api, SERVICES.path(home, _DASHBOARD))
        if service and service["spec"].get("ports"):
            address = _address(service, first_ready_address(api))
            return f"{address}/#!/log/{namespace}/{pod.name}/{pod.main_name}?namespace={namespace}"
    raise NotFound(
        f"no service {_DASHBOARD} was found; install the dashboard, or read the output with 'logs'"
    )


def _address(service: Manifest, node: str | None) -> str:
    """Return the most public address that is known: a load balancer's, a node's, or the service's own."""
    port = service["spec"]["ports"][0]
    if balancers := service.get("status", {}).get("loadBalancer", {}).get("ingress"):
        host, number = balancers[0].get("ip") or balancers[0]["hostname"], port["port"]
    elif node and "nodePort" in port:
        host, number = node, port["nodePort"]
    else:
        host, number = "{name}.{namespace}.svc".format_map(service["metadata"]), port["port"]
    return f"[{host}]:{number}" if ":" in host else f"{host}:{number}"
