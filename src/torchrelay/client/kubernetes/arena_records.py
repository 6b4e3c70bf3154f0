"""Keep the ConfigMap in which Arena lists a job's objects. Arena's own `delete` finds a job only by it."""

from contextlib import suppress

from torchrelay.client.backend import identity
from torchrelay.client.kubernetes.errors import delete_if_there, get_optional
from torchrelay.dialects.kubeflow.dialect import KUBEFLOW
from torchrelay.jobspec.arena import USER_LABEL
from torchrelay.kube import Api, ApiError, KubeError
from torchrelay.kube.resources import CONFIG_MAPS, DEPLOYMENTS, SERVICES
from torchrelay.model.meta import Manifest

_SIDE_OBJECTS = {"configmap": CONFIG_MAPS, "deployment": DEPLOYMENTS, "service": SERVICES}


def create(api: Api, job: Manifest) -> None:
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
            "name": _record_name(name),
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
            if stale := _read(api, namespace, name):  # Left by a deleted job of this name.
                _delete_record(api, stale)
            api.request("POST", CONFIG_MAPS.path(namespace), body=record)


def delete(api: Api, namespace: str, job_name: str) -> None:
    """Delete the job's objects that Arena created, not all of which have an owner reference."""
    if not (record := _read(api, namespace, job_name)):
        return
    for entry in record.get("data", {}).get("app", "").split():
        kind, _, name = entry.partition("/")
        resource = _SIDE_OBJECTS.get(kind.partition(".")[0])
        if resource and name.startswith(f"{job_name}-"):
            delete_if_there(api, resource.path(namespace, name))
    if not record["metadata"].get("ownerReferences"):
        _delete_record(api, record)


def _record_name(job_name: str) -> str:
    return f"{job_name}-pytorchjob"


def _read(api: Api, namespace: str, job_name: str) -> Manifest | None:
    found = get_optional(api, CONFIG_MAPS.path(namespace, _record_name(job_name)))
    return found if found and found["metadata"].get("labels", {}).get("createdBy") == "arena" else None


def _delete_record(api: Api, record: Manifest) -> None:
    metadata = record["metadata"]
    delete_if_there(api, CONFIG_MAPS.path(metadata["namespace"], metadata["name"]), uid=metadata["uid"])
