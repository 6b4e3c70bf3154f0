"""Follow Arena's conventions on a cluster: its record of each job, and its isolation of users.

The record is a ConfigMap that lists a job's objects, and Arena's own `delete` finds a job only by it. Hiding
other users' jobs is a convenience, not access control.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import takewhile

from torchrelay.client.backend import identity
from torchrelay.client.kubernetes.errors import delete_if_there, get_optional
from torchrelay.dialects.kubeflow.dialect import KUBEFLOW
from torchrelay.jobspec.arena import ISOLATION_LABEL, USER_LABEL, digest
from torchrelay.kube import Api, ApiError, KubeError
from torchrelay.kube.resources import CONFIG_MAPS, DEPLOYMENTS, NAMESPACES, SELF_REVIEWS, SERVICES
from torchrelay.model.meta import Manifest

_RECORD_SUFFIX = "-pytorchjob"
_SIDE_OBJECTS = {"configmap": CONFIG_MAPS, "deployment": DEPLOYMENTS, "service": SERVICES}

# Arena has called everyone with a client certificate by this name.
_ANY_CERTIFICATE = "kubecfg:certauth:admin"


def create_record(api: Api, job: Manifest) -> None:
    """Make the record of a stored job that Arena's own program lists.

    The job runs without one, so a refusal is no error: the user may lack the permission or the quota.
    """
    namespace, name = identity(job)
    labels = job["metadata"].get("labels", {})
    if job["apiVersion"] != KUBEFLOW.API_VERSION or labels.get("app") != "pytorchjob":
        return
    owner = KUBEFLOW.owner_reference(name, job["metadata"]["uid"]) | {"blockOwnerDeletion": False}
    submitter = {USER_LABEL: labels[USER_LABEL]} if USER_LABEL in labels else {}
    record = {
        "metadata": {
            "name": name + _RECORD_SUFFIX,
            "labels": {"createdBy": "arena", **submitter},
            "ownerReferences": [owner],
        },
        # Arena runs `kubectl delete` on each line, and fails on an empty one. The job owns the rest.
        "data": {"app": f"pytorchjob.{KUBEFLOW.GROUP}/{name}"},
    }
    with suppress(KubeError):
        try:
            api.request("POST", CONFIG_MAPS.path(namespace), body=record)
        except ApiError as error:
            if error.reason != "AlreadyExists":
                raise
            if stale := _read_record(api, namespace, name):  # Left by a deleted job of this name.
                _delete_record(api, stale)
            api.request("POST", CONFIG_MAPS.path(namespace), body=record)


def delete_objects(api: Api, namespace: str, job_name: str) -> None:
    """Delete the job's objects that Arena created, not all of which have an owner reference."""
    if not (record := _read_record(api, namespace, job_name)):
        return
    for entry in record.get("data", {}).get("app", "").split():
        kind, _, name = entry.partition("/")
        resource = _SIDE_OBJECTS.get(kind.partition(".")[0])
        if resource and name.startswith(f"{job_name}-"):
            delete_if_there(api, resource.path(namespace, name))
    if not record["metadata"].get("ownerReferences"):
        _delete_record(api, record)


def _read_record(api: Api, namespace: str, job_name: str) -> Manifest | None:
    found = get_optional(api, CONFIG_MAPS.path(namespace, job_name + _RECORD_SUFFIX))
    return found if found and found["metadata"].get("labels", {}).get("createdBy") == "arena" else None


def _delete_record(api: Api, record: Manifest) -> None:
    metadata = record["metadata"]
    delete_if_there(api, CONFIG_MAPS.path(metadata["namespace"], metadata["name"]), uid=metadata["uid"])


class UserIsolation:
    def __init__(self, api: Api, arena_namespace: str) -> None:
        self._api = api
        self._arena_namespace = arena_namespace

    @cached_property
    def me(self) -> str:
        """The user's name by a SelfSubjectReview or, before Kubernetes 1.28, from the kubeconfig."""
        review = {"apiVersion": SELF_REVIEWS.api_version, "kind": "SelfSubjectReview"}
        try:
            return str(
                self._api.request("POST", SELF_REVIEWS.path(), body=review)["status"]["userInfo"]["username"]
            )
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            return self._api.config.user

    def visible(self, jobs: list[Manifest]) -> list[Manifest]:
        """Return the jobs without those that another user submitted to an isolating namespace."""
        isolating = self._isolating({job["metadata"]["namespace"] for job in jobs if _submitter(job)})
        if not isolating:
            return jobs
        aliases = {self.me} | (
            {_ANY_CERTIFICATE} if self._api.config.credentials.current().key_pair else set()
        )
        settings = get_optional(self._api, CONFIG_MAPS.path(self._arena_namespace, "arena-config")) or {}
        if aliases & {name.strip() for name in settings.get("data", {}).get("adminUsers", "").split(",")}:
            return jobs
        mine = {"", *map(digest, aliases)}
        return [
            job for job in jobs if job["metadata"]["namespace"] not in isolating or _submitter(job) in mine
        ]

    def visible_changes(self, changes: Iterator[tuple[str, Manifest]]) -> Iterator[tuple[str, Manifest]]:
        """Yield a watch's changes to the visible jobs. Each is judged once, and the first list together."""
        listed = {
            job["metadata"]["uid"]: job for _, job in takewhile(lambda change: change[0] != "SYNCED", changes)
        }
        is_visible = dict.fromkeys(listed, False)
        for job in self.visible([*listed.values()]):
            is_visible[job["metadata"]["uid"]] = True
            yield "ADDED", job
        listed.clear()
        yield "SYNCED", {}
        for change, job in changes:
            if (uid := job["metadata"]["uid"]) not in is_visible:
                is_visible[uid] = bool(self.visible([job]))
            if is_visible.pop(uid) if change == "DELETED" else is_visible[uid]:
                yield change, job

    def _isolating(self, namespaces: set[str]) -> set[str]:
        """Return the namespaces that isolate users, in at most one request.

        Some users may read only their own.
        """
        found = []
        if len(namespaces) == 1:
            found = [get_optional(self._api, NAMESPACES.path(None, *namespaces))]
        elif namespaces:
            found = (get_optional(self._api, NAMESPACES.path(), labelSelector=ISOLATION_LABEL) or {}).get(
                "items", []
            )
        metadata = [each["metadata"] for each in found if each]
        return {each["name"] for each in metadata if each.get("labels", {}).get(ISOLATION_LABEL) == "true"}


def _submitter(job: Manifest) -> str:
    return str(job["metadata"].get("labels", {}).get(USER_LABEL, ""))
