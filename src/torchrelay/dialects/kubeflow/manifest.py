"""Read a PyTorchJob manifest: check it, and fill in its defaults."""

import re
from typing import Any

import msgspec

from torchrelay.dialects.kubeflow import names, schema
from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import MASTER, WORKER, ElasticPolicy, Job, Role, RunPolicy, replica_name
from torchrelay.model.meta import Manifest, Meta
from torchrelay.model.names import MAX_LABEL_LENGTH, check_dns_label, check_job_name
from torchrelay.model.options import read_options
from torchrelay.model.patch import merge_patch, replacing_patch
from torchrelay.model.schema import checked, subfield, suggestion
from torchrelay.model.status import JobStatus
from torchrelay.model.template import PodOutline, check_metadata, check_template

_ROLES_FIELD = "spec.pytorchReplicaSpecs"
_USERS_METADATA = (
    "name",
    "generateName",
    "namespace",
    "labels",
    "annotations",
    "ownerReferences",
    "finalizers",
)
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def normalise(document: object) -> Manifest:
    """What to store for a user's document: checked strictly, less what a server added, with no defaults."""
    _check_kind(document)
    manifest = checked(document, schema.MANIFEST)
    metadata = {key: value for key, value in manifest["metadata"].items() if key in _USERS_METADATA}
    metadata.get("annotations", {}).pop(_LAST_APPLIED, None)
    spec = manifest["spec"]
    spec["pytorchReplicaSpecs"] = _by_role_name(spec["pytorchReplicaSpecs"])
    if "nprocPerNode" in spec:
        spec["nprocPerNode"] = str(spec["nprocPerNode"])

    stand_in = {"name": f"{metadata['generateName']}xxxxx"} if "generateName" in metadata else {}
    _build({"metadata": stand_in | metadata, "spec": spec}, JobStatus())
    return {
        "apiVersion": names.API_VERSION,
        "kind": names.KIND,
        "metadata": {key: value for key, value in metadata.items() if value},
        "spec": spec,
    }


def to_job(manifest: Manifest) -> Job:
    """The job that a stored manifest describes. Fields of a newer Kubernetes pass through to its pods."""
    return _build(checked(manifest, schema.MANIFEST, strict=False), read_status(manifest))


def outline(manifest: Manifest) -> Job:
    """What can be said of any stored job without checking it. Unreadable roles are left out."""
    spec = manifest.get("spec", {})
    try:
        roles = {
            name: _role(name, fields) for name, fields in _by_role_name(spec["pytorchReplicaSpecs"]).items()
        }
        for role in roles.values():
            msgspec.convert(role.pod_spec, PodOutline)
    except (InvalidJob, KeyError, msgspec.ValidationError):
        roles = {}
    ttl = (spec | spec.get("runPolicy", {})).get("ttlSecondsAfterFinished")
    return Job(
        metadata=msgspec.convert(manifest["metadata"], Meta),
        annotations=manifest["metadata"].get("annotations", {}),
        roles=roles,
        policy=RunPolicy(ttl_seconds_after_finished=ttl),
        status=read_status(manifest),
    )


def update_patch(stored: Manifest, wanted: Manifest) -> Manifest:
    """Gives `stored` the spec of `wanted`, whichever tool wrote it. What a queue or others added stays."""
    set_by_queues = ("suspend", "managedBy")
    kept = {key: value for key, value in stored["spec"].get("runPolicy", {}).items() if key in set_by_queues}
    spec = merge_patch({"runPolicy": kept} if kept else {}, wanted["spec"])
    metadata = {
        key: wanted["metadata"][key] for key in ("labels", "annotations") if key in wanted["metadata"]
    }
    return {"metadata": metadata, "spec": replacing_patch(stored["spec"], spec)}


def scale_patch(stored: Manifest, job: Job, size: int) -> Manifest:
    """The change to the spec that gives the job `size` pods, its Master included."""
    if WORKER not in job.roles:
        raise InvalidJob("--workers", f"job {job.name} has no Worker role to scale; apply one that has")
    others = job.size - job.roles[WORKER].replicas
    fewest, most = (
        (job.elastic.min_replicas, job.elastic.max_replicas) if job.elastic else (1, schema.MAX_REPLICAS)
    )
    if not fewest <= size - others <= most:
        raise InvalidJob(
            "--workers",
            f"{size} is outside job {job.name}'s range; use from {fewest + others} to {most + others}",
        )
    key = next(key for key in stored["spec"]["pytorchReplicaSpecs"] if key.capitalize() == WORKER)
    return {"pytorchReplicaSpecs": {key: {"replicas": size - others}}}


def is_ours(manifest: Manifest) -> bool:
    """False for a job that another controller runs: not even its status is ours to write."""
    run_policy = manifest.get("spec", {}).get("runPolicy", {})
    return bool(run_policy.get("managedBy", names.OUR_MANAGER) == names.OUR_MANAGER)


def read_status(manifest: Manifest) -> JobStatus:
    return msgspec.convert(manifest.get("status") or {}, JobStatus)


def write_status(status: JobStatus) -> Manifest:
    """Both SDKs' models require the two collections, even when they are empty."""
    fields: Manifest = msgspec.json.decode(msgspec.json.encode(status))
    return {"conditions": [], "replicaStatuses": {}} | {key: value for key, value in fields.items() if value}


def _check_kind(document: object) -> None:
    if not isinstance(document, dict):
        raise InvalidJob("", "is not a Kubernetes object; it needs apiVersion, kind, metadata and spec")
    for field, wanted in (("kind", names.KIND), ("apiVersion", names.API_VERSION)):
        value = document.get(field)
        if value is None:
            raise InvalidJob(field, f"is missing; add '{field}: {wanted}'")
        if value != wanted:
            other_kind = field == "kind" and not suggestion(str(value), [wanted]).endswith("?")
            fix = "apply other kinds with kubectl" if other_kind else "write that"
            raise InvalidJob(field, f"is {str(value)[:60]!r}, not {wanted!r}; {fix}")


def _build(manifest: Manifest, status: JobStatus) -> Job:
    spec = manifest["spec"]
    roles = {name: _role(name, fields) for name, fields in _by_role_name(spec["pytorchReplicaSpecs"]).items()}
    for role in roles.values():
        _check_role(role)
    job = Job(
        metadata=msgspec.convert(manifest["metadata"], Meta),
        annotations=manifest["metadata"].get("annotations", {}),
        roles=roles,
        policy=_run_policy(spec),
        nproc_per_node=_nproc_per_node(spec),
        elastic=_elastic_policy(spec["elasticPolicy"], roles) if "elasticPolicy" in spec else None,
        options=read_options(manifest["metadata"].get("annotations", {})),
        status=status,
    )
    check_metadata("metadata", manifest["metadata"])
    _check_names(job)
    if job.supervised:
        _check_supervised(job)
    return job


def _by_role_name(specs: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, fields in specs.items():
        name = key.capitalize()
        if name not in (MASTER, WORKER):
            raise InvalidJob(
                subfield(_ROLES_FIELD, key), f"unknown role; {suggestion(key, (MASTER, WORKER))}"
            )
        if name in found:
            raise InvalidJob(subfield(_ROLES_FIELD, key), f"is a second {name}; keep one")
        found[name] = fields
    if not found:
        raise InvalidJob(_ROLES_FIELD, "has no role; add a Master, a Worker or both")
    return {name: found[name] for name in (MASTER, WORKER) if name in found}


def _role(name: str, fields: Manifest) -> Role:
    return Role(
        name=name,
        replicas=fields.get("replicas", 1),
        restart_policy=fields.get("restartPolicy", "OnFailure"),
        template=fields["template"],
    )


def _check_role(role: Role) -> None:
    field = f"{_ROLES_FIELD}.{role.name}"
    if role.name == MASTER and role.replicas != 1:
        raise InvalidJob(
            f"{field}.replicas", f"is {role.replicas}, but a job has one Master; use 1, and add Workers"
        )
    check_template(f"{field}.template", role.template)


def _check_supervised(job: Job) -> None:
    for role in job.roles.values():
        field = f"{_ROLES_FIELD}.{role.name}"
        if not role.main_container.get("command"):
            raise InvalidJob(
                f"{field}.template",
                "container 'pytorch' has no command, and an image's entry point cannot be supervised; "
                "add 'command'",
            )
    elastic, workers = job.elastic, job.roles.get(WORKER)
    if elastic and workers and not elastic.min_replicas <= workers.replicas <= elastic.max_replicas:
        raise InvalidJob(
            f"{_ROLES_FIELD}.{WORKER}.replicas",
            f"is {workers.replicas}, outside the job's elasticPolicy; "
            f"use from {elastic.min_replicas} to {elastic.max_replicas}",
        )


def _run_policy(spec: Manifest) -> RunPolicy:
    newer = spec.get("runPolicy", {})
    older = {key: spec[key] for key in schema.POLICY_FIELDS if key in spec}
    for key, value in older.items():
        if newer.get(key, value) != value:
            raise InvalidJob(f"spec.{key}", f"is {value}, but spec.runPolicy.{key} is {newer[key]}; keep one")
    return msgspec.convert(older | newer, RunPolicy)


def _nproc_per_node(spec: Manifest) -> str | None:
    deprecated = spec.get("elasticPolicy", {}).get("nProcPerNode")
    if "nprocPerNode" not in spec:
        return None if deprecated is None else str(deprecated)
    if deprecated is not None:
        raise InvalidJob("spec.elasticPolicy.nProcPerNode", "excludes spec.nprocPerNode; keep only that one")
    return check_nproc_per_node("spec.nprocPerNode", str(spec["nprocPerNode"]))


def check_nproc_per_node(field: str, value: str) -> str:
    if not re.fullmatch(r"auto|cpu|gpu|[1-9][0-9]{0,3}", value):
        raise InvalidJob(field, f"is {value[:60]!r}; use a number from 1 to 9999, auto, cpu or gpu")
    return value


def _elastic_policy(fields: Manifest, roles: dict[str, Role]) -> ElasticPolicy:
    if WORKER not in roles:
        raise InvalidJob("spec.elasticPolicy", "needs a Worker role; add one, or remove the policy")
    fewest = fields.get("minReplicas") or fields.get("maxReplicas") or roles[WORKER].replicas
    most = fields.get("maxReplicas") or fewest
    if fewest > most:
        raise InvalidJob(
            "spec.elasticPolicy.minReplicas", f"is {fewest}, above maxReplicas; use {most} or less"
        )
    return msgspec.convert(fields | {"minReplicas": fewest, "maxReplicas": most}, ElasticPolicy)


def _check_names(job: Job) -> None:
    if not job.name:
        raise InvalidJob("metadata.name", "is missing; give the job a name")
    last_numbers = {name: role.replicas - 1 for name, role in job.roles.items()}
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
