"""The API resources that torchrelay reads or writes."""

from .paths import Resource

CONFIG_MAPS = Resource("v1", "configmaps")
CRDS = Resource("apiextensions.k8s.io/v1", "customresourcedefinitions")
DEPLOYMENTS = Resource("apps/v1", "deployments")
EVENTS = Resource("v1", "events")
JOBS = Resource("kubeflow.org/v1", "pytorchjobs")
NAMESPACES = Resource("v1", "namespaces")
NODES = Resource("v1", "nodes")
PODS = Resource("v1", "pods")
PRIORITY_CLASSES = Resource("scheduling.k8s.io/v1", "priorityclasses")
SECRETS = Resource("v1", "secrets")
SELF_REVIEWS = Resource("authentication.k8s.io/v1", "selfsubjectreviews")
SERVICES = Resource("v1", "services")

MERGE_PATCH = "application/merge-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"
AS_TORCHRELAY = {"fieldManager": "torchrelay", "force": "true"}
"""The parameters of a server-side apply."""


def delete_options(uid: str | None) -> dict[str, object]:
    """With `uid`, only that very object is deleted, never a successor of its name. What it owns follows."""
    return {"propagationPolicy": "Background", "preconditions": {"uid": uid}}
