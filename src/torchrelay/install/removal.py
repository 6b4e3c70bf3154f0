"""Remove the operator, and leave its jobs free of it."""

from collections.abc import Iterator
from contextlib import closing

import msgspec

from torchrelay.dialects.kubedl import names as kubedl
from torchrelay.install.access import delete, title_of, unless_missing
from torchrelay.install.installation import OUR_PODS, Installation
from torchrelay.install.objects import NAME
from torchrelay.install.rbac import LEASE
from torchrelay.kube import Api
from torchrelay.kube.resources import DEPLOYMENTS, MERGE_PATCH, PODS, STRATEGIC_PATCH

_STOP_SECONDS = 45


class _Owner(msgspec.Struct):
    kind: str


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    namespace: str
    finalizers: list[str] = []
    owner_references: list[_Owner] = []


class _Pod(msgspec.Struct):
    metadata: _Metadata


def uninstall(api: Api, installation: Installation) -> Iterator[str]:
    """Gives a line for each change. The Deployment goes last, so that a second run can finish a first.

    The key's Secret stays: with it, a later installation takes over supervised jobs with no restart.
    """
    *objects, deployment = installation.objects()
    lease = {
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": LEASE, "namespace": installation.namespace},
    }
    _stop(api, installation.namespace)
    yield from (f"{title_of(each)} deleted" for each in reversed(objects) if delete(api, each))
    yield from release_pods(api, installation.settings.watch_namespace or None)
    yield from (f"{title_of(each)} deleted" for each in (lease, deployment) if delete(api, each))


def release_pods(api: Api, namespace: str | None) -> Iterator[str]:
    """Take KubeDL's finalizer off the pods of PyTorchJobs. Other finalizers, and other kinds' pods, stay."""
    patch = {"metadata": {"$deleteFromPrimitiveList/finalizers": [kubedl.FINALIZER]}}
    selector = {"labelSelector": kubedl.CHILDREN_SELECTOR}
    for pod in api.items(PODS.path(namespace), params=selector, shape=_Pod):
        metadata = pod.metadata
        is_ours = all(owner.kind == kubedl.KIND for owner in metadata.owner_references)
        if is_ours and kubedl.FINALIZER in metadata.finalizers:
            path = PODS.path(metadata.namespace, metadata.name)
            unless_missing(api, "PATCH", path, body=patch, content_type=STRATEGIC_PATCH)
            yield f"pod/{metadata.name} released in {metadata.namespace}"


def _stop(api: Api, namespace: str) -> None:
    """A replica that outlasts the wait, such as on a lost node, is harmless once its rights are gone."""
    path = DEPLOYMENTS.path(namespace, NAME)
    api.request("PATCH", path, body={"spec": {"replicas": 0}}, content_type=MERGE_PATCH)
    left: set[str] = set()
    synced = False
    with closing(api.watch(PODS.path(namespace), params=OUR_PODS, timeout=_STOP_SECONDS)) as watch:
        for change, pod in watch:
            if change == "SYNCED":
                synced = True
            elif change == "DELETED" or pod["status"]["phase"] in ("Succeeded", "Failed"):
                left.discard(pod["metadata"]["uid"])
            else:
                left.add(pod["metadata"]["uid"])
            if synced and not left:
                return
