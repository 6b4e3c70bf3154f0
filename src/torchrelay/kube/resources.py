"""The API resources that torchrelay reads or writes."""

from .paths import Resource

CRDS = Resource("apiextensions.k8s.io/v1", "customresourcedefinitions")
EVENTS = Resource("v1", "events")
JOBS = Resource("kubeflow.org/v1", "pytorchjobs")
PODS = Resource("v1", "pods")
SERVICES = Resource("v1", "services")

MERGE_PATCH = "application/merge-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"
AS_TORCHRELAY = {"fieldManager": "torchrelay", "force": "true"}
"""The parameters of a server-side apply."""
