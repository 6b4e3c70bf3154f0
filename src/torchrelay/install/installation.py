"""The installed operator: find and inspect it, and read, apply and delete its objects by manifest."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from torchrelay.install.manifests import NAME, SELECTOR, VALUES_ANNOTATION, render
from torchrelay.install.settings import DEFAULT_NAMESPACE, Settings
from torchrelay.kube import Api, ApiError
from torchrelay.kube.resources import APPLY_PATCH, AS_TORCHRELAY, DEPLOYMENTS, PODS, Resource, delete_options
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.meta import Manifest, as_selector
from torchrelay.model.pod import Pod

OPERATOR_SELECTOR = {"labelSelector": as_selector(SELECTOR)}


@dataclass(frozen=True)
class OperatorInstallation:
    """A deployed operator, as its Deployment describes it."""

    deployment: Manifest

    @property
    def namespace(self) -> str:
        return str(self.deployment["metadata"]["namespace"])

    @property
    def settings(self) -> Settings:
        """The settings that it was installed with. Those that this release does not know are ignored."""
        try:
            return msgspec.json.decode(self._annotations.get(VALUES_ANNOTATION, ""), type=Settings)
        except msgspec.DecodeError as error:
            raise TorchrelayError(
                f"the annotation {VALUES_ANNOTATION} of deployment {self.namespace}/{NAME} is unreadable "
                f"({error}); delete that deployment, and install again"
            ) from None

    @property
    def is_rolled_out(self) -> bool:
        wanted, status = self.deployment["spec"]["replicas"], self.deployment.get("status", {})
        counts = (status.get(key, 0) for key in ("replicas", "updatedReplicas", "availableReplicas"))
        is_current = status.get("observedGeneration", 0) >= self.deployment["metadata"]["generation"]
        return is_current and all(count == wanted for count in counts)

    @property
    def _annotations(self) -> dict[str, str]:
        return self.deployment["metadata"].get("annotations") or {}

    @property
    def helm_release(self) -> str | None:
        return self._annotations.get("meta.helm.sh/release-name")

    def check_not_helm_managed(self, verb: str) -> None:
        if self.helm_release:
            raise TorchrelayError(
                f"the operator in {self.namespace} belongs to the Helm release {self.helm_release}; "
                f"use 'helm {verb}'"
            )

    def objects(self) -> list[Manifest]:
        """Return its manifests, with the Deployment last.

        The CRDs and the namespace are left out, as they hold users' objects.
        """
        rendered = render(self.settings.changed({"crds": False}), self.namespace)
        own = (each for each in rendered if each["kind"] != "Namespace")
        return sorted(own, key=lambda each: each["kind"] == "Deployment")

    def problem(self, api: Api) -> str:
        """Return why a replica is not ready, or "" if Kubernetes gives no reason."""
        return next(self._problems(api), "")

    def _problems(self, api: Api) -> Iterator[str]:
        for condition in self.deployment.get("status", {}).get("conditions", ()):
            if condition["type"] == "ReplicaFailure":
                yield condition["message"]
        for pod in api.items(PODS.path(self.namespace), params=OPERATOR_SELECTOR):
            if "deletionTimestamp" not in pod["metadata"]:
                yield from pod_problems(pod)


def pod_problems(pod: Manifest) -> Iterator[str]:
    """Yield why a pod is not ready, starting with a crashed container's termination message."""
    for container in pod["status"].get("containerStatuses", ()):
        terminated = container["state"].get("terminated") or container.get("lastState", {}).get(
            "terminated", {}
        )
        if not container["ready"] and terminated.get("message", "").strip():
            yield terminated["message"].strip().splitlines()[-1]
    yield from (message for _, message in msgspec.convert(pod, Pod).problems())


def installed_in(api: Api, namespace: str) -> OperatorInstallation | None:
    deployment = request_or_none(api, "GET", DEPLOYMENTS.path(namespace, NAME))
    return OperatorInstallation(deployment) if deployment else None


def installations(api: Api, namespace: str) -> list[OperatorInstallation]:
    """Return all installations or, if RBAC forbids that, those in `namespace` and the default one."""
    for namespaces in ([None], {namespace, DEFAULT_NAMESPACE}, [namespace]):
        try:
            lists = [
                api.items(DEPLOYMENTS.path(each_namespace), params=OPERATOR_SELECTOR)
                for each_namespace in namespaces
            ]
        except ApiError as error:
            if error.status != 403:
                raise
            refusal = error
        else:
            return [OperatorInstallation(each) for listed in lists for each in listed]
    raise refusal


def at_most_one(found: list[OperatorInstallation]) -> OperatorInstallation | None:
    if len(found) > 1:
        namespaces = ", ".join(sorted(each.namespace for each in found))
        raise TorchrelayError(f"there are operators in {namespaces}; choose one with --namespace")
    return found[0] if found else None


def path_of(manifest: Manifest) -> str:
    """Return the object's URL path. Every kind that is installed has a regular plural."""
    resource = Resource(manifest["apiVersion"], f"{manifest['kind'].lower()}s")
    return resource.path(manifest["metadata"].get("namespace"), manifest["metadata"]["name"])


def kubectl_name(manifest: Manifest) -> str:
    """Return the object's name as kubectl prints it, such as `deployment.apps/name`."""
    group = manifest["apiVersion"].rpartition("/")[0]
    return f"{manifest['kind'].lower()}{group and '.'}{group}/{manifest['metadata']['name']}"


def read(api: Api, manifest: Manifest) -> Manifest | None:
    """Return the stored object, or None if there is none."""
    stored: Manifest | None = request_or_none(api, "GET", path_of(manifest))
    return stored


def apply(api: Api, manifest: Manifest, *, dry_run: bool = False) -> Manifest:
    """Create or update the object by server-side apply, and return it as stored."""
    params = AS_TORCHRELAY | ({"dryRun": "All"} if dry_run else {})
    stored: Manifest = api.request(
        "PATCH", path_of(manifest), params=params, body=manifest, content_type=APPLY_PATCH
    )
    return stored


def delete(api: Api, manifest: Manifest) -> bool:
    """Delete the object, and return whether it existed."""
    return request_or_none(api, "DELETE", path_of(manifest), body=delete_options(None)) is not None


def request_or_none(api: Api, method: str, path: str, **options: Any) -> Any:
    """Send a request, and return None for a 404."""
    try:
        return api.request(method, path, **options)
    except ApiError as error:
        if error.status != 404:
            raise
        return None
