"""The ConfigMap in which Arena itself lists what it made for a job. Not all of that has an owner."""

from torchrelay.client.cluster.access import delete_if_there, peek
from torchrelay.kube import Api
from torchrelay.kube.resources import CONFIG_MAPS, DEPLOYMENTS, SERVICES

_SIDE_OBJECTS = {"configmap": CONFIG_MAPS, "deployment": DEPLOYMENTS, "service": SERVICES}


def delete(api: Api, namespace: str, job_name: str) -> None:
    """What the record lists, and then the record. Only the job's own objects, whatever it says."""
    path = CONFIG_MAPS.path(namespace, f"{job_name}-pytorchjob")
    record = peek(api, path)
    if not record or record["metadata"].get("labels", {}).get("createdBy") != "arena":
        return
    for entry in record.get("data", {}).get("app", "").split():
        kind, _, name = entry.partition("/")
        resource = _SIDE_OBJECTS.get(kind.partition(".")[0])
        if resource and name.startswith(f"{job_name}-"):
            delete_if_there(api, resource.path(namespace, name))
    delete_if_there(api, path)
