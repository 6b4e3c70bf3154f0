"""The parts that a job's manifests share.

A helper is a container or pod that we add. It copies settings of the trainer's, so that it passes the same
admission checks.
"""

from collections.abc import Iterable

from torchrelay.dialects.expansion import literal
from torchrelay.dialects.hardening import ISTIO_INJECT, NON_ROOT_ID
from torchrelay.dialects.kubeflow import DEFAULT_PORT, PORT_NAME
from torchrelay.dialects.registry import DIALECTS
from torchrelay.model.job import Job, Role
from torchrelay.model.meta import Manifest
from torchrelay.plan.types import PlannerConfig

LOOPBACK = "127.0.0.1"
TENSORBOARD_PORT = 6006

_REQUESTS = {"cpu": "100m", "memory": "64Mi"}


def owned_metadata(job: Job, name: str, labels: dict[str, str]) -> Manifest:
    owner = DIALECTS[job.api_version].owner_reference(job.name, job.metadata.uid)
    return {"name": name, "namespace": job.namespace, "labels": labels, "ownerReferences": [owner]}


def owned_object(
    job: Job, api_version: str, kind: str, name: str, spec: Manifest, labels: dict[str, str] | None = None
) -> Manifest:
    """Return a child of the job. By default it has the labels that select all of the job's children."""
    metadata = owned_metadata(job, name, labels or DIALECTS[job.api_version].job_labels(job.name))
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def copy_fields(source: Manifest, keys: Iterable[str]) -> Manifest:
    return {key: source[key] for key in keys if key in source}


def tensorboard_container(role: Role, image: str, logdir: str, *, is_exposed: bool) -> Manifest:
    """Return TensorBoard's container. It has no login, so by default only a port-forward reaches it."""
    host = "0.0.0.0" if is_exposed else LOOPBACK
    return {
        "name": "tensorboard",
        "image": image,
        "command": ["tensorboard", "--logdir", literal(logdir), "--host", host],
        "resources": helper_resources(role, "256Mi", "4Gi"),
    }


def main_ports(role: Role) -> list[Manifest]:
    """Return the main container's ports, with the training port added if it lacks one."""
    ports: list[Manifest] = role.main_container.get("ports", [])
    if any(port.get("name") == PORT_NAME for port in ports):
        return ports
    return [*ports, {"name": PORT_NAME, "containerPort": DEFAULT_PORT}]


def add_init_containers(spec: Manifest, containers: list[Manifest]) -> None:
    """Append the containers to a pod's spec, except those whose names the user's own have."""
    own = spec.get("initContainers", [])
    taken = {each["name"] for each in own}
    spec["initContainers"] = [*own, *(each for each in containers if each.get("name") not in taken)]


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


def as_helper(container: Manifest, role: Role, config: PlannerConfig) -> Manifest:
    """Return the container with the trainer's security context and with requests, unless it has its own."""
    resources = container.get("resources", {})
    # A limit is its own request by default.
    lacking = {name: amount for name, amount in _REQUESTS.items() if name not in resources.get("limits", ())}
    if requests := lacking | resources.get("requests", {}):
        container = container | {"resources": resources | {"requests": requests}}
    context = container.get("securityContext") or _inherited_context(role, config)
    return container | {"securityContext": context} if context else container


def helper_resources(role: Role, memory: str, memory_limit: str) -> Manifest:
    """Return requests, and a limit wherever the trainer has one, as a quota may demand."""
    trainers = role.main_container.get("resources", {}).get("limits", {})
    limits = {name: amount for name, amount in (("cpu", "1"), ("memory", memory_limit)) if name in trainers}
    return {"requests": _REQUESTS | {"memory": memory}} | ({"limits": limits} if limits else {})


def with_istio_setting(metadata: Manifest, role: Role) -> Manifest:
    """Return a helper pod's metadata with the trainer's label or annotation on Istio's sidecar."""
    for key in ("labels", "annotations"):
        if choice := role.template.get("metadata", {}).get(key, {}).get(ISTIO_INJECT):
            metadata = metadata | {key: metadata.get(key, {}) | {ISTIO_INJECT: choice}}
    return metadata


def with_tmp_volume(spec: Manifest) -> Manifest:
    """Return a helper pod's spec with a /tmp for its first container, if that has a read-only root."""
    first, *others = spec["containers"]
    mounts = first.get("volumeMounts", [])
    is_read_only = first.get("securityContext", {}).get("readOnlyRootFilesystem")
    if not is_read_only or any(each["mountPath"].rstrip("/") == "/tmp" for each in mounts):
        return spec
    first = first | {"volumeMounts": [*mounts, {"name": "torchrelay-tmp", "mountPath": "/tmp"}]}
    volumes = [*spec.get("volumes", ()), {"name": "torchrelay-tmp", "emptyDir": {}}]
    return spec | {"containers": [first, *others], "volumes": volumes}


def _inherited_context(role: Role, config: PlannerConfig) -> Manifest:
    """Return a security context with the trainer's restrictions and user, but none of its privileges."""
    context = dict(role.main_container.get("securityContext", {}))
    context.pop("privileged", None)
    if dropped := context.pop("capabilities", {}).get("drop"):
        context["capabilities"] = {"drop": dropped}
    in_effect = role.pod_spec.get("securityContext", {}) | context
    # The trainer's image may name a user of its own, where the helper's has only root.
    if in_effect.get("runAsNonRoot") and "runAsUser" not in in_effect and not config.assigns_user_ids:
        context["runAsUser"] = NON_ROOT_ID
    return context
