"""Read from a job's manifest where its output and its record are."""

import posixpath

from torchrelay.dialects.expansion import expand, first_oversized, references
from torchrelay.model.job import Job, Role, is_persistent, is_within
from torchrelay.model.meta import Manifest
from torchrelay.protocol import records
from torchrelay.protocol.variables import DRILL_VARIABLE, OUTPUT_VARIABLE


def declared_output(job: Job) -> str:
    """Return the chief container's TORCHRELAY_OUTPUT. Empty if it is unset, or known only inside the pod."""
    return declared_variables(job).get(OUTPUT_VARIABLE, "")


def declared_variables(job: Job) -> dict[str, str]:
    """Return the chief container's environment variables, except those known only inside the pod."""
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
    """Return the mount that holds a path of the main container, and its volume."""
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


def keeps_record(job: Job) -> bool:
    """Return whether the job is to be found after its deletion. A drill's is not."""
    return DRILL_VARIABLE not in declared_variables(job)


def record_location(job: Job, role: Role | None = None) -> str:
    """Return the directory or URL of a cluster job's record, or nothing if no output outlives its pods.

    It lies beside the output where there is room, as some scripts refuse an output that is not empty.
    """
    output = declared_output(job).removeprefix("file://").removeprefix("local://").rstrip("/")
    if not (output and keeps_record(job)):
        return ""
    if "://" in output:
        has_parent = "/" in output.partition("://")[2]
    else:
        output = posixpath.normpath(output)
        found = mount_of(role or job.chief.role, output)
        if not found or found[0].get("readOnly") or not is_persistent(found[1]):
            return ""
        has_parent = output != posixpath.normpath(found[0]["mountPath"])
    return (
        f"{output.rpartition('/')[0] if has_parent else output}/{records.PREFIX}{job.name}/{job.metadata.uid}"
    )
