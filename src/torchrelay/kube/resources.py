"""The API resources that torchrelay uses, their URL paths, and the content types of requests."""

from urllib.parse import quote

import msgspec

from torchrelay.kube.errors import KubeError


class Resource(msgspec.Struct, frozen=True):
    """A kind of API object, such as `Resource("apps/v1", "deployments")`."""

    api_version: str
    plural: str

    def path(
        self, namespace: str | None = None, name: str | None = None, subresource: str | None = None
    ) -> str:
        """Return a URL path. Only None leaves a part out: an empty name never widens the request."""
        segments = ["", "apis" if "/" in self.api_version else "api", self.api_version]
        if namespace is not None:
            segments += ["namespaces", _segment("namespace", namespace)]
        segments.append(self.plural)
        if name is not None:
            segments.append(_segment("name", name))
        if subresource is not None:
            if name is None:
                raise KubeError(f"the subresource {subresource!r} of {self.plural} needs an object's name")
            segments.append(_segment("subresource", subresource))
        return "/".join(segments)


def _segment(role: str, text: str) -> str:
    # Quoting a slash does not help, because the API server decodes the path before it routes.
    if text in ("", ".", "..") or "/" in text:
        raise KubeError(f"{text!r} is not a valid {role}: it may not be empty, '.' or '..', or contain '/'")
    return quote(text, safe="", errors="replace")


AUTOSCALERS = Resource("autoscaling/v2", "horizontalpodautoscalers")
CLAIMS = Resource("v1", "persistentvolumeclaims")
CONFIG_MAPS = Resource("v1", "configmaps")
CRDS = Resource("apiextensions.k8s.io/v1", "customresourcedefinitions")
DEPLOYMENTS = Resource("apps/v1", "deployments")
EVENTS = Resource("v1", "events")
INGRESSES = Resource("networking.k8s.io/v1", "ingresses")
JOBS = Resource("kubeflow.org/v1", "pytorchjobs")
LEASES = Resource("coordination.k8s.io/v1", "leases")
NAMESPACES = Resource("v1", "namespaces")
NETWORK_POLICIES = Resource("networking.k8s.io/v1", "networkpolicies")
NODES = Resource("v1", "nodes")
PODS = Resource("v1", "pods")
PRIORITY_CLASSES = Resource("scheduling.k8s.io/v1", "priorityclasses")
SECRETS = Resource("v1", "secrets")
SELF_REVIEWS = Resource("authentication.k8s.io/v1", "selfsubjectreviews")
SERVICES = Resource("v1", "services")

MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"
METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1, application/json"
"""An Accept header for when the response is not needed, so that the server encodes less."""
AS_TORCHRELAY = {"fieldManager": "torchrelay", "force": "true"}
"""The parameters of a server-side apply."""


def delete_options(uid: str | None) -> dict[str, object]:
    """Return a body for a cascading DELETE. With `uid`, a newer object of the same name is spared."""
    return {"propagationPolicy": "Background", "preconditions": {"uid": uid}}
