"""Suspend, resume, scale or delete a job, once its page has asked the user."""

from torchrelay.model.errors import JobNotFound, TorchrelayError
from torchrelay.model.kueue import is_submitted
from torchrelay.model.safe_text import count
from torchrelay.ui.dashboard import Dashboard, Parameters, whole_number
from torchrelay.ui.job_cache import CachedJob

NAMES = ("suspend", "resume", "scale", "delete")


def available(job: CachedJob) -> list[str]:
    """Return the actions that the job's page offers."""
    if job.deleted_as or job.status.finished:
        return [] if job.deleted_as else ["delete"]
    if not job.model.policy.suspend:
        return ["suspend", "scale", "delete"]
    # Kueue suspends a job that waits in its queue, and the user may still take it out.
    return ["suspend"] * is_submitted(job.model) + ["resume", "scale", "delete"]


def perform(dashboard: Dashboard, parameters: Parameters) -> str:
    """Carry out the `action` on the job of that `uid`, and return what was done."""
    client, name, namespace = dashboard.client, parameters["name"], parameters["namespace"]
    if not dashboard.cache.find(namespace, name):
        raise JobNotFound(namespace, name)
    if client.manifest(name, namespace=namespace)["metadata"]["uid"] != parameters.get("uid"):
        raise TorchrelayError(f"job {name} has been replaced by another of its name; look at that one first")
    match parameters["action"]:
        case "suspend":
            client.suspend(name, namespace=namespace)
            return f"Suspended {name}"
        case "resume":
            client.resume(name, namespace=namespace)
            return f"Resumed {name}"
        case "scale":
            if not (workers := whole_number(parameters, "workers")):
                raise TorchrelayError("a job needs 1 pod or more; to stop it, suspend it")
            client.scale(name, workers, namespace=namespace)
            return f"Scaled {name} to {count(workers, 'pod')}"
        case _:
            client.delete(name, namespace=namespace)
            return f"Deleted {name}"
