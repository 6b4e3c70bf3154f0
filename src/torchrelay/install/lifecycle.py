"""Find, install, upgrade and uninstall the operator."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain

import msgspec

from torchrelay.dialects.registry import DIALECTS
from torchrelay.dialects.trainer.runtimes import TORCH_DISTRIBUTED
from torchrelay.install.crds import as_replacement, crds_for, is_established
from torchrelay.install.manifests import NAME, SELECTOR, VALUES_ANNOTATION, render
from torchrelay.install.rbac import LEASE
from torchrelay.install.settings import DEFAULT_NAMESPACE, Settings
from torchrelay.install.train_jobs import is_foreign, render_train_job_crds
from torchrelay.kube import Api, ApiError, Resource
from torchrelay.kube.client import Notification
from torchrelay.kube.errors import suppress_status
from torchrelay.kube.resources import (
    APPLY_PATCH,
    AS_TORCHRELAY,
    CRDS,
    DEPLOYMENTS,
    MERGE_PATCH,
    PODS,
    STRATEGIC_PATCH,
    delete_options,
)
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.meta import Child, Manifest, as_selector
from torchrelay.model.pod import Pod

_OPERATOR_SELECTOR = {"labelSelector": as_selector(SELECTOR)}
_ESTABLISH_SECONDS = 60
_STOP_SECONDS = 45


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
        for condition in self.deployment.get("status", {}).get("conditions", ()):
            if condition["type"] == "ReplicaFailure":
                return str(condition["message"])
        pods = api.items(PODS.path(self.namespace), params=_OPERATOR_SELECTOR)
        living = (pod for pod in pods if "deletionTimestamp" not in pod["metadata"])
        return next(chain.from_iterable(map(pod_problems, living)), "")


def pod_problems(pod: Manifest) -> Iterator[str]:
    """Yield why a pod is not ready, starting with a crashed container's termination message."""
    for container in pod["status"].get("containerStatuses", ()):
        last_state = container.get("lastState", {})
        terminated = container["state"].get("terminated") or last_state.get("terminated", {})
        if not container["ready"] and terminated.get("message", "").strip():
            yield terminated["message"].strip().splitlines()[-1]
    yield from (message for _, message in msgspec.convert(pod, Pod).problems())


def installed_in(api: Api, namespace: str) -> OperatorInstallation | None:
    with suppress_status(404):
        return OperatorInstallation(api.request("GET", DEPLOYMENTS.path(namespace, NAME)))
    return None


def installations(api: Api, namespace: str) -> list[OperatorInstallation]:
    """Return all installations or, if RBAC forbids that, those in `namespace` and the default one."""
    for scopes in ([None], {namespace, DEFAULT_NAMESPACE}, [namespace]):
        try:
            lists = [api.items(DEPLOYMENTS.path(scope), params=_OPERATOR_SELECTOR) for scope in scopes]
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


def install(
    api: Api, settings: Settings, namespace: str, previous: OperatorInstallation | None
) -> Iterator[str]:
    """Apply the operator's objects, and yield a line for each change. All get a dry run first."""
    objects = render(settings.changed({"crds": False}), namespace)
    if settings.crds:
        _dry_run_crds(api, trainjobs=settings.trainjobs)
    _dry_run(api, objects)
    for name in install_crds(api) if settings.crds else ():
        yield f"customresourcedefinition.apiextensions.k8s.io/{name} applied"
    yield from install_train_jobs(api) if settings.crds and settings.trainjobs else ()
    for each in objects:
        apply(api, each)
        yield f"{_kubectl_name(each)} applied"
    kept = set(map(path_of, objects))
    for each in previous.objects() if previous else ():
        if path_of(each) not in kept and _delete(api, each):
            yield f"{_kubectl_name(each)} deleted"


def install_crds(api: Api) -> Iterator[str]:
    """Create or update each CRD, and yield its name once it is established."""
    for crd in crds_for(api):
        yield _establish(api, as_replacement(read(api, crd), crd))


def install_train_jobs(api: Api) -> Iterator[str]:
    """Install the CRDs and the stock runtime that TrainJobs lack, and yield a line for each change."""
    for crd in own_train_job_crds(api):
        yield f"customresourcedefinition.apiextensions.k8s.io/{_establish(api, crd)} applied"
    if read(api, TORCH_DISTRIBUTED) is None:  # An administrator may have changed its image.
        apply(api, TORCH_DISTRIBUTED)
        yield f"{_kubectl_name(TORCH_DISTRIBUTED)} applied"


def own_train_job_crds(api: Api) -> list[Manifest]:
    """Return those of the TrainJobs' CRDs that no other project has installed."""
    return [crd for crd in render_train_job_crds() if not is_foreign(read(api, crd))]


def _establish(api: Api, crd: Manifest) -> str:
    name: str = crd["metadata"]["name"]
    if not is_established(apply(api, crd)):
        with watch_object(api, CRDS.path(), name, _ESTABLISH_SECONDS) as watch:
            if not any(is_established(seen) for _, seen in watch):
                raise TorchrelayError(
                    f"the cluster has not accepted {name}; see 'kubectl describe crd {name}'"
                )
    return name


def wait_for_rollout(api: Api, namespace: str, seconds: float) -> None:
    latest = None
    with watch_object(api, DEPLOYMENTS.path(namespace), NAME, seconds) as watch:
        for _, deployment in watch:
            latest = OperatorInstallation(deployment) if deployment else latest
            if latest and latest.is_rolled_out:
                return
    problem = latest and latest.problem(api)
    raise TorchrelayError(
        f"the operator is installed, but not ready after {seconds:g} s{f' ({problem})' if problem else ''}; "
        f"see 'torchrelay doctor -n {namespace}'"
    )


def _dry_run_crds(api: Api, *, trainjobs: bool) -> None:
    try:
        for crd in (*crds_for(api), *(own_train_job_crds(api) if trainjobs else ())):
            apply(api, as_replacement(read(api, crd), crd), dry_run=True)
    except ApiError as error:
        if error.status != 403:
            raise
        raise TorchrelayError(
            "you may not change CRDs; have an administrator run "
            f"'torchrelay install --crds-only{' --trainjobs' * trainjobs}', and add --no-crds"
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
            # A namespace or a role that this installation creates does not exist in a dry run.
            if not (error.status == 404 and missing in names):
                raise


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
    yield from (f"{_kubectl_name(each)} deleted" for each in reversed(objects) if _delete(api, each))
    yield from release_pods(api, installation.settings.watch_namespace or None)
    yield from (f"{_kubectl_name(each)} deleted" for each in (lease, deployment) if _delete(api, each))


def release_pods(api: Api, namespace: str | None) -> Iterator[str]:
    """Take KubeDL's finalizer off the pods of PyTorchJobs. Other finalizers, and other kinds' pods, stay."""
    for dialect in (each for each in DIALECTS.values() if each.POD_FINALIZER):
        patch = {"metadata": {"$deleteFromPrimitiveList/finalizers": [dialect.POD_FINALIZER]}}
        selector = {"labelSelector": dialect.CHILDREN_SELECTOR}
        for pod in api.items(PODS.path(namespace), params=selector, shape=Child):
            metadata = pod.metadata
            is_ours = all(owner.kind == dialect.KIND for owner in metadata.owner_references)
            if is_ours and dialect.POD_FINALIZER in metadata.finalizers:
                path = PODS.path(metadata.namespace, metadata.name)
                with suppress_status(404):
                    api.request("PATCH", path, body=patch, content_type=STRATEGIC_PATCH)
                yield f"pod/{metadata.name} released in {metadata.namespace}"


def _stop(api: Api, namespace: str) -> None:
    """Scale the operator to zero, and wait for its pods.

    One that outlasts the wait, such as on a lost node, is harmless once its permissions are gone.
    """
    path = DEPLOYMENTS.path(namespace, NAME)
    api.request("PATCH", path, body={"spec": {"replicas": 0}}, content_type=MERGE_PATCH)
    left: set[str] = set()
    synced = False
    with closing(api.watch(PODS.path(namespace), params=_OPERATOR_SELECTOR, timeout=_STOP_SECONDS)) as watch:
        for change, pod in watch:
            if change == "SYNCED":
                synced = True
            elif change == "DELETED" or pod["status"]["phase"] in ("Succeeded", "Failed"):
                left.discard(pod["metadata"]["uid"])
            else:
                left.add(pod["metadata"]["uid"])
            if synced and not left:
                return


def path_of(manifest: Manifest) -> str:
    """Return the object's URL path. Every kind that is installed has a regular plural."""
    resource = Resource(manifest["apiVersion"], f"{manifest['kind'].lower()}s")
    return resource.path(manifest["metadata"].get("namespace"), manifest["metadata"]["name"])


def _kubectl_name(manifest: Manifest) -> str:
    """Return the object's name as kubectl prints it, such as `deployment.apps/name`."""
    group = manifest["apiVersion"].rpartition("/")[0]
    return f"{manifest['kind'].lower()}{group and '.'}{group}/{manifest['metadata']['name']}"


def read(api: Api, manifest: Manifest) -> Manifest | None:
    """Return the stored object, or None if there is none."""
    with suppress_status(404):
        stored: Manifest = api.request("GET", path_of(manifest))
        return stored
    return None


def apply(api: Api, manifest: Manifest, *, dry_run: bool = False) -> Manifest:
    """Create or update the object by server-side apply, and return it as stored."""
    params = AS_TORCHRELAY | ({"dryRun": "All"} if dry_run else {})
    stored: Manifest = api.request(
        "PATCH", path_of(manifest), params=params, body=manifest, content_type=APPLY_PATCH
    )
    return stored


def _delete(api: Api, manifest: Manifest) -> bool:
    """Delete the object, and return whether it existed."""
    with suppress_status(404):
        api.request("DELETE", path_of(manifest), body=delete_options(None))
        return True
    return False


def watch_object(
    api: Api, path: str, name: str, seconds: float
) -> closing[Generator[Notification, None, None]]:
    """Watch the one object `name` of the collection at `path`, for use in `with`."""
    return closing(api.watch(path, params={"fieldSelector": f"metadata.name={name}"}, timeout=seconds))
