"""Where a job's manifest says that its output is."""

import posixpath

from torchrelay.dialects.expansion import expand, first_oversized, references
from torchrelay.model.job import Job, Role, is_within
from torchrelay.model.meta import Manifest
from torchrelay.protocol.variables import OUTPUT_VARIABLE


def declared_output(job: Job) -> str:
    """As the chief's container sees it. Empty if it has none, or one that only its pod can work out."""
    return declared_variables(job).get(OUTPUT_VARIABLE, "")


def declared_variables(job: Job) -> dict[str, str]:
    """Return the variables of the chief's container, less those that only its pod can work out."""
    if not (job.roles and job.size):
        return {}
    container = job.chief.role.main_container
    if first_oversized(container):  # Another client has stored it, and it can never start.
        return {}
    variables: dict[str, str] = {}
    for entry in container.get("env", ()):
        value = entry.get("value", "")
        if "valueFrom" in entry or references(value) - variables.keys():
            variables.pop(entry["name"], None)
        else:
            variables[entry["name"]] = expand(value, variables)
    return variables


def mount_of(role: Role, path: str) -> tuple[Manifest, Manifest] | None:
    """The mount that holds a path of the main container, and its volume."""
    mounts = [
        each
        for each in role.main_container.get("volumeMounts", ())
        if is_within(posixpath.normpath(path), each["mountPath"])
    ]
    if not mounts:
        return None
    mount = max(mounts, key=lambda each: len(each["mountPath"]))
    volumes = (each for each in role.pod_spec.get("volumes", ()) if each["name"] == mount["name"])
    return mount, next(volumes, {})
