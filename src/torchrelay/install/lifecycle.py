"""Install, upgrade and uninstall the operator."""

from collections.abc import Iterator
from contextlib import closing

import msgspec

from torchrelay.dialects.registry import DIALECTS
from torchrelay.install.crds import as_replacement, crds_for, is_established
from torchrelay.install.installation import (
    OPERATOR_SELECTOR,
    OperatorInstallation,
    apply,
    delete,
    kubectl_name,
    path_of,
    read,
    request_or_none,
)
from torchrelay.install.manifests import NAME, render
from torchrelay.install.rbac import LEASE
from torchrelay.install.settings import Settings
from torchrelay.kube import Api, ApiError
from torchrelay.kube.resources import CRDS, DEPLOYMENTS, MERGE_PATCH, PODS, STRATEGIC_PATCH
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.meta import Manifest

_ESTABLISH_SECONDS = 60
_STOP_SECONDS = 45


def install(
    api: Api, settings: Settings, namespace: str, previous: OperatorInstallation | None
) -> Iterator[str]:
    """Apply the operator's objects, and yield a line for each change. All get a dry run first."""
    objects = render(settings.changed({"crds": False}), namespace)
    if settings.crds:
        _dry_run_crds(api)
    _dry_run(api, objects)
    for name in install_crds(api) if settings.crds else ():
        yield f"customresourcedefinition.apiextensions.k8s.io/{name} applied"
    for each in objects:
        apply(api, each)
        yield f"{kubectl_name(each)} applied"
    kept = set(map(path_of, objects))
    for each in previous.objects() if previous else ():
        if path_of(each) not in kept and delete(api, each):
            yield f"{kubectl_name(each)} deleted"


def install_crds(api: Api) -> Iterator[str]:
    """Create or update each CRD, and yield its name once it is established."""
    for crd in crds_for(api):
        name = crd["metadata"]["name"]
        if not is_established(apply(api, as_replacement(read(api, crd), crd))):
            watch = api.watch(
                CRDS.path(), params={"fieldSelector": f"metadata.name={name}"}, timeout=_ESTABLISH_SECONDS
            )
            with closing(watch):
                if not any(is_established(seen) for _, seen in watch):
                    raise TorchrelayError(
                        f"the cluster has not accepted {name}; see 'kubectl describe crd {name}'"
                    )
        yield name


def wait_for_rollout(api: Api, namespace: str, seconds: float) -> None:
    latest = None
    only_ours = {"fieldSelector": f"metadata.name={NAME}"}
    with closing(api.watch(DEPLOYMENTS.path(namespace), params=only_ours, timeout=seconds)) as watch:
        for _, deployment in watch:
            latest = OperatorInstallation(deployment) if deployment else latest
            if latest and latest.is_rolled_out:
                return
    problem = latest and latest.problem(api)
    raise TorchrelayError(
        f"the operator is installed, but not ready after {seconds:g} s{f' ({problem})' if problem else ''}; "
        f"see 'torchrelay doctor -n {namespace}'"
    )


def _dry_run_crds(api: Api) -> None:
    try:
        for crd in crds_for(api):
            apply(api, as_replacement(read(api, crd), crd), dry_run=True)
    except ApiError as error:
        if error.status != 403:
            raise
        raise TorchrelayError(
            "you may not change CRDs; have an administrator run 'torchrelay install --crds-only', "
            "and add --no-crds"
        ) from error


def _dry_run(api: Api, objects: list[Manifest]) -> None:
    names = {each["metadata"]["name"] for each in objects}
    for each in objects:
        try:
            apply(api, each, dry_run=True)
        except ApiError as error:
            missing = error.details.get("name")
            if error.status == 404 and missing is None:
                raise TorchrelayError(
                    f"the cluster does not know {each['kind']}; "
                    "install the Prometheus Operator, or add --no-monitoring"
                ) from error
            # A namespace or a role that is only yet to be made.
            if not (error.status == 404 and missing in names):
                raise


class _Owner(msgspec.Struct):
    kind: str


class _PodMeta(msgspec.Struct, rename="camel"):
    name: str
    namespace: str
    finalizers: list[str] = []
    owner_references: list[_Owner] = []


class _SlimPod(msgspec.Struct):
    metadata: _PodMeta


def uninstall(api: Api, installation: OperatorInstallation) -> Iterator[str]:
    """Remove the operator, and yield a line for each change.

    The Deployment goes last, so that a second run can finish an interrupted one. The key's Secret stays, so
    that a later installation takes over supervised jobs with no restart.
    """
    *objects, deployment = installation.objects()
    lease = {
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": LEASE, "namespace": installation.namespace},
    }
    _stop(api, installation.namespace)
    yield from (f"{kubectl_name(each)} deleted" for each in reversed(objects) if delete(api, each))
    yield from release_pods(api, installation.settings.watch_namespace or None)
    yield from (f"{kubectl_name(each)} deleted" for each in (lease, deployment) if delete(api, each))


def release_pods(api: Api, namespace: str | None) -> Iterator[str]:
    """Take KubeDL's finalizer off the pods of PyTorchJobs. Other finalizers, and other kinds' pods, stay."""
    for dialect in (each for each in DIALECTS.values() if each.POD_FINALIZER):
        patch = {"metadata": {"$deleteFromPrimitiveList/finalizers": [dialect.POD_FINALIZER]}}
        selector = {"labelSelector": dialect.CHILDREN_SELECTOR}
        for pod in api.items(PODS.path(namespace), params=selector, shape=_SlimPod):
            metadata = pod.metadata
            is_ours = all(owner.kind == dialect.KIND for owner in metadata.owner_references)
            if is_ours and dialect.POD_FINALIZER in metadata.finalizers:
                path = PODS.path(metadata.namespace, metadata.name)
                request_or_none(api, "PATCH", path, body=patch, content_type=STRATEGIC_PATCH)
                yield f"pod/{metadata.name} released in {metadata.namespace}"


def _stop(api: Api, namespace: str) -> None:
    """Scale the operator to zero, and wait for its pods.

    One that outlasts the wait, such as on a lost node, is harmless once its permissions are gone.
    """
    path = DEPLOYMENTS.path(namespace, NAME)
    api.request("PATCH", path, body={"spec": {"replicas": 0}}, content_type=MERGE_PATCH)
    left: set[str] = set()
    synced = False
    with closing(api.watch(PODS.path(namespace), params=OPERATOR_SELECTOR, timeout=_STOP_SECONDS)) as watch:
        for change, pod in watch:
            if change == "SYNCED":
                synced = True
            elif change == "DELETED" or pod["status"]["phase"] in ("Succeeded", "Failed"):
                left.discard(pod["metadata"]["uid"])
            else:
                left.add(pod["metadata"]["uid"])
            if synced and not left:
                return
