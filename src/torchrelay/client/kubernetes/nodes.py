"""List the cluster's nodes, and the pods that hold their GPUs."""

from datetime import datetime, timezone

from torchrelay.client.backend import GpuUser, NodeInfo
from torchrelay.client.kubernetes.errors import get_optional, translated_errors
from torchrelay.kube import Api
from torchrelay.kube.resources import NODES, PODS
from torchrelay.model.job import GPU, requested_gpus
from torchrelay.model.meta import Manifest, as_selector
from torchrelay.model.node import device_fault

_ROLE_PREFIX = "node-role.kubernetes.io/"
_HOLDING = {"fieldSelector": "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"}


def read_nodes(api: Api) -> list[NodeInfo]:
    nodes = api.items(NODES.path())
    users: dict[str, list[GpuUser]] = {}
    for pod in (
        api.items(PODS.path(), params=_HOLDING) if any(_gpus(each, "capacity") for each in nodes) else ()
    ):
        if gpus := requested_gpus(pod["spec"]):
            metadata, phase = pod["metadata"], pod["status"]["phase"]
            user = GpuUser(name=metadata["name"], namespace=metadata["namespace"], status=phase, gpus=gpus)
            users.setdefault(pod["spec"]["nodeName"], []).append(user)
    return [_describe(node, users.get(node["metadata"]["name"], [])) for node in nodes]


def has_node(api: Api, labels: dict[str, str]) -> bool:
    """Return whether a node has these labels. True if the user may not list nodes."""
    with translated_errors():
        found = get_optional(api, NODES.path(), labelSelector=as_selector(labels), limit="1")
    return found is None or bool(found["items"])


def first_ready_address(api: Api) -> str | None:
    some = (get_optional(api, NODES.path(), limit="50") or {}).get("items", ())
    return next((address for node in some if is_ready(node) and (address := _address(node))), None)


def _describe(node: Manifest, users: list[GpuUser]) -> NodeInfo:
    labels = node["metadata"].get("labels", {})
    roles = sorted(key.removeprefix(_ROLE_PREFIX) for key in labels if key.startswith(_ROLE_PREFIX))
    cordoned = ",SchedulingDisabled" if node["spec"].get("unschedulable") else ""
    fault = device_fault(node["metadata"].get("annotations", {}))
    return NodeInfo(
        name=node["metadata"]["name"],
        ip=_address(node),
        role=",".join(roles) or labels.get("kubernetes.io/role") or "<none>",
        status=("Ready" if is_ready(node) else "NotReady") + cordoned,
        total_gpus=_gpus(node, "capacity"),
        unhealthy_gpus=max(0, _gpus(node, "capacity") - _gpus(node, "allocatable")),
        users=tuple(users),
        device_fault=fault if fault and fault.avoid_until > datetime.now(timezone.utc) else None,
    )


def _gpus(node: Manifest, kind: str) -> int:
    amount = node["status"].get(kind, {}).get(GPU, "0")
    return int(amount) if amount.isdecimal() else 0


def is_ready(node: Manifest) -> bool:
    return any(
        (each["type"], each["status"]) == ("Ready", "True") for each in node["status"].get("conditions", ())
    )


def _address(node: Manifest) -> str:
    addresses = node["status"].get("addresses", ())
    return next((str(each["address"]) for each in addresses if each["type"] == "InternalIP"), "")
