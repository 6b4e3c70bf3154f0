"""What the containers and pods that we add take from the trainer, so that they are admitted where it is."""

from torchrelay.dialects.arena.marks import SYNC_CONTAINER
from torchrelay.dialects.hardening import ISTIO_INJECT, NON_ROOT_ID
from torchrelay.dialects.kubedl import additions
from torchrelay.model.job import Role
from torchrelay.model.meta import Manifest
from torchrelay.plan.types import PlannerConfig

SYNC_CONTAINERS = (SYNC_CONTAINER, additions.SYNC_CONTAINER)

_REQUESTS = {"cpu": "100m", "memory": "64Mi"}


def as_helper(container: Manifest, role: Role, site: PlannerConfig) -> Manifest:
    """Return the container with the trainer's security context and with requests, unless it has its own."""
    resources = container.get("resources", {})
    # A limit is its own request by default.
    lacking = {name: amount for name, amount in _REQUESTS.items() if name not in resources.get("limits", ())}
    if requests := lacking | resources.get("requests", {}):
        container = container | {"resources": resources | {"requests": requests}}
    context = container.get("securityContext") or _inherited_context(role, site)
    return container | {"securityContext": context} if context else container


def helper_resources(role: Role, memory: str, memory_limit: str) -> Manifest:
    """Return requests, and a limit wherever the trainer has one, as a quota may demand."""
    trainers = role.main_container.get("resources", {}).get("limits", {})
    limits = {name: amount for name, amount in (("cpu", "1"), ("memory", memory_limit)) if name in trainers}
    return {"requests": _REQUESTS | {"memory": memory}} | ({"limits": limits} if limits else {})


def with_mesh_choice(metadata: Manifest, role: Role) -> Manifest:
    """Return a helper pod's metadata with the trainer's label or annotation on Istio's sidecar."""
    for key in ("labels", "annotations"):
        if choice := role.template.get("metadata", {}).get(key, {}).get(ISTIO_INJECT):
            metadata = metadata | {key: metadata.get(key, {}) | {ISTIO_INJECT: choice}}
    return metadata


def with_temporary_folder(spec: Manifest) -> Manifest:
    """Return a helper pod's spec with a /tmp for its first container, if that has a read-only root."""
    first, *others = spec["containers"]
    mounts = first.get("volumeMounts", [])
    is_read_only = first.get("securityContext", {}).get("readOnlyRootFilesystem")
    if not is_read_only or any(each["mountPath"].rstrip("/") == "/tmp" for each in mounts):
        return spec
    first = first | {"volumeMounts": [*mounts, {"name": "torchrelay-tmp", "mountPath": "/tmp"}]}
    volumes = [*spec.get("volumes", ()), {"name": "torchrelay-tmp", "emptyDir": {}}]
    return spec | {"containers": [first, *others], "volumes": volumes}


def _inherited_context(role: Role, site: PlannerConfig) -> Manifest:
    """The trainer's restrictions and user, but none of its privileges."""
    context = dict(role.main_container.get("securityContext", {}))
    context.pop("privileged", None)
    if dropped := context.pop("capabilities", {}).get("drop"):
        context["capabilities"] = {"drop": dropped}
    in_effect = role.pod_spec.get("securityContext", {}) | context
    # The trainer's image may name a user of its own, where the helper's has only root.
    if in_effect.get("runAsNonRoot") and "runAsUser" not in in_effect and not site.assigns_user_ids:
        context["runAsUser"] = NON_ROOT_ID
    return context
