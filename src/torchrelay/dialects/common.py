"""The steps of reading a manifest that all dialects share."""

from collections.abc import Sequence
from typing import Any

import msgspec

from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import WORKER, Job, Role, replica_name
from torchrelay.model.meta import Manifest
from torchrelay.model.patch import LAST_APPLIED
from torchrelay.model.schema import closest, subfield, suggestion
from torchrelay.model.status import JobStatus
from torchrelay.model.validation import MAX_LABEL_LENGTH, PodOutline, check_dns_label, check_job_name

ROLES_FIELD = "spec.pytorchReplicaSpecs"
GROUP_LABEL = "group-name"
"""The label with a child's API group, as Kubeflow's older operator and KubeDL set it."""

_USERS_METADATA = (
    "name",
    "generateName",
    "namespace",
    "labels",
    "annotations",
    "ownerReferences",
    "finalizers",
)


def check_kind(document: object, kind: str, api_version: str) -> None:
    if not isinstance(document, dict):
        raise InvalidJob("", "is not a Kubernetes object; it needs apiVersion, kind, metadata and spec")
    for field, wanted in (("kind", kind), ("apiVersion", api_version)):
        value = document.get(field)
        if value is None:
            raise InvalidJob(field, f"is missing; add '{field}: {wanted}'")
        if value != wanted:
            other_kind = field == "kind" and not closest(str(value), [wanted])
            fix = "apply other kinds with kubectl" if other_kind else "write that"
            raise InvalidJob(field, f"is {str(value)[:60]!r}, not {wanted!r}; {fix}")


def users_metadata(metadata: Manifest) -> Manifest:
    """Return the metadata without the fields that a server adds."""
    metadata.get("annotations", {}).pop(LAST_APPLIED, None)
    return {key: value for key, value in metadata.items() if key in _USERS_METADATA and value}


def with_placeholder_name(metadata: Manifest) -> Manifest:
    """Return the metadata with a name of the right length for `generateName`, so that it can be checked."""
    return ({"name": f"{metadata['generateName']}xxxxx"} if "generateName" in metadata else {}) | metadata


def role_keys(specs: dict[str, Any], names: Sequence[str]) -> dict[str, str]:
    """Return the manifest's key for each of its roles, in the order of `names`. Keys ignore case."""
    known = {name.lower(): name for name in names}
    found: dict[str, str] = {}
    for key in specs:
        name = known.get(key.lower())
        if name is None:
            raise InvalidJob(subfield(ROLES_FIELD, key), f"unknown role; {suggestion(key, names)}")
        if name in found:
            raise InvalidJob(subfield(ROLES_FIELD, key), f"is a second {name}; keep one")
        found[name] = key
    if not found:
        raise InvalidJob(ROLES_FIELD, "has no role; add a Master, a Worker or both")
    return {name: found[name] for name in names if name in found}


def read_roles(spec: Manifest, restart_policies: dict[str, str]) -> dict[str, Role]:
    """Return the spec's roles. `restart_policies` has the default of each known role, in rank order."""
    specs = spec["pytorchReplicaSpecs"]
    return {
        name: Role(
            name=name,
            key=key,
            replicas=specs[key].get("replicas", 1),
            restart_policy=specs[key].get("restartPolicy", restart_policies[name]),
            template=specs[key]["template"],
        )
        for name, key in role_keys(specs, list(restart_policies)).items()
    }


def readable_roles(spec: Manifest, restart_policies: dict[str, str]) -> dict[str, Role]:
    """Return the roles of an unchecked job that have a container, or none if any role is unreadable."""
    try:
        roles = read_roles(spec, restart_policies)
        for role in roles.values():
            msgspec.convert(role.pod_spec, PodOutline)
    except (InvalidJob, KeyError, msgspec.ValidationError):
        return {}
    return {name: role for name, role in roles.items() if role.pod_spec["containers"]}


def check_single(role: Role) -> None:
    """Raise InvalidJob unless the role has exactly one replica."""
    if role.replicas != 1:
        raise InvalidJob(
            f"{ROLES_FIELD}.{role.name}.replicas",
            f"is {role.replicas}, but a job has one {role.name}; use 1, and add Workers",
        )


def check_commands(job: Job) -> None:
    """Raise InvalidJob if a role has no command for the agent to run."""
    for role in job.roles.values():
        if not role.main_container.get("command"):
            raise InvalidJob(
                f"{ROLES_FIELD}.{role.name}.template",
                "container 'pytorch' has no command, and an image's entry point cannot be supervised; "
                "add 'command'",
            )


def check_names(job: Job) -> None:
    """Raise InvalidJob unless the job's name and namespace give valid names to all its children."""
    if not job.name:
        raise InvalidJob("metadata.name", "is missing; give the job a name")
    roles = [*job.roles.values(), *filter(None, [job.ai_master])]
    last_numbers = {role.name: max(role.replicas - 1, 0) for role in roles}
    if job.elastic:
        last_numbers[WORKER] = max(last_numbers[WORKER], job.elastic.max_replicas - 1)
    room = MAX_LABEL_LENGTH - max(len(replica_name("", role, last)) for role, last in last_numbers.items())
    if job.logdir:
        room = min(room, MAX_LABEL_LENGTH - len(job.tensorboard_name.removeprefix(job.name)))
    if len(job.name) > room:
        raise InvalidJob(
            "metadata.name",
            f"has {len(job.name)} characters, too many for its pods' names; use at most {room}",
        )
    check_job_name("metadata.name", job.name)
    if job.namespace:
        check_dns_label("metadata.namespace", job.namespace)


def read_status(manifest: Manifest) -> JobStatus:
    return msgspec.convert(manifest.get("status") or {}, JobStatus)


def write_status(status: JobStatus) -> Manifest:
    """Return the status as JSON. The SDKs' models require the two collections, even when they are empty."""
    fields: Manifest = msgspec.json.decode(msgspec.json.encode(status))
    return {"conditions": [], "replicaStatuses": {}} | {key: value for key, value in fields.items() if value}
