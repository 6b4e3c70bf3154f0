"""A job's files, as immutable ConfigMaps that it owns."""

from base64 import b64encode

from torchrelay.client.cluster.access import delete_if_there, is_missing, peek
from torchrelay.client.place import ClusterError, identity
from torchrelay.dialects import kubeflow
from torchrelay.dialects.arena.marks import release_labels
from torchrelay.dialects.kubeflow.names import owner_reference
from torchrelay.kube import Api
from torchrelay.kube.resources import CONFIG_MAPS, JOBS
from torchrelay.model.errors import JobExists
from torchrelay.model.meta import Files, Manifest


def render(job: Manifest, files: Files) -> list[Manifest]:
    namespace, job_name = identity(job)
    metadata: Manifest = {"namespace": namespace, "labels": release_labels(job_name)}
    if uid := job["metadata"].get("uid"):
        metadata["ownerReferences"] = [owner_reference(job_name, uid)]
    return [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, **metadata}, "immutable": True}
        | _contents(contents)
        for name, contents in files.items()
    ]


def make_room(api: Api, job: Manifest, files: Files) -> None:
    """Before the job exists: clear away a deleted namesake's files, and see that ours would be accepted."""
    namespace, job_name = identity(job)
    for config_map in render(job, files):
        path = CONFIG_MAPS.path(namespace, config_map["metadata"]["name"])
        if existing := peek(api, path):
            # Files are made after their job, so with no job now, these are a deleted one's.
            if not is_missing(api, JOBS.path(namespace, job_name)):
                raise JobExists(job_name)
            owners = existing["metadata"].get("ownerReferences", ())
            if not any((owner["kind"], owner["name"]) == (kubeflow.KIND, job_name) for owner in owners):
                raise ClusterError(
                    f"ConfigMap {existing['metadata']['name']} is in the way; choose another job name"
                )
            delete_if_there(api, path, uid=existing["metadata"]["uid"])
        api.request("POST", CONFIG_MAPS.path(namespace), params={"dryRun": "All"}, body=config_map)


def create(api: Api, job: Manifest, files: Files) -> None:
    for config_map in render(job, files):
        api.request("POST", CONFIG_MAPS.path(job["metadata"]["namespace"]), body=config_map)


def _contents(files: dict[str, bytes]) -> Manifest:
    """Text stays readable in `kubectl get`. Anything else is kept byte for byte."""
    fields: Manifest = {}
    for key, content in files.items():
        try:
            text = content.decode()
        except UnicodeDecodeError:
            fields.setdefault("binaryData", {})[key] = b64encode(content).decode()
        else:
            fields.setdefault("data", {})[key] = text
    return fields
