"""Read a PyTorchJob manifest: check it, and fill in its defaults."""

import re

import msgspec

from torchrelay.dialects import common
from torchrelay.dialects.common import ROLES_FIELD, read_status
from torchrelay.dialects.kubeflow import names, schema
from torchrelay.dialects.schema import POLICY_FIELDS
from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import MASTER, WORKER, ElasticPolicy, Job, Role, RunPolicy
from torchrelay.model.meta import Manifest, Meta
from torchrelay.model.options import read_options
from torchrelay.model.patch import merge_patch, replacing_patch
from torchrelay.model.schema import FindField, checked
from torchrelay.model.status import JobStatus
from torchrelay.model.validation import check_metadata, check_template

_RESTART_POLICIES = {MASTER: "OnFailure", WORKER: "OnFailure"}


def normalise(document: object, find_field: FindField | None = None) -> Manifest:
    """What to store for a user's document: checked strictly, less what a server added, with no defaults."""
    common.check_kind(document, names.KIND, names.API_VERSION)
    manifest = checked(document, schema.MANIFEST, find_field=find_field)
    metadata, spec = common.users_metadata(manifest["metadata"]), manifest["spec"]
    spec["pytorchReplicaSpecs"] = {
        role.name: spec["pytorchReplicaSpecs"][role.key]
        for role in common.read_roles(spec, _RESTART_POLICIES).values()
    }
    if "nprocPerNode" in spec:
        spec["nprocPerNode"] = str(spec["nprocPerNode"])
    _build({"metadata": common.with_some_name(metadata), "spec": spec}, JobStatus())
    return {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "spec": spec}


def to_job(manifest: Manifest) -> Job:
    """The job that a stored manifest describes. Fields of a newer Kubernetes pass through to its pods."""
    return _build(checked(manifest, schema.MANIFEST, strict=False), read_status(manifest))


def outline(manifest: Manifest) -> Job:
    """What can be said of any stored job without checking it. Unreadable roles are left out."""
    spec = manifest.get("spec", {})
    roles = common.readable_roles(spec, _RESTART_POLICIES)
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


def suspend_patch(suspend: bool) -> Manifest:
    return {"spec": {"runPolicy": {"suspend": suspend}}}


def is_ours(manifest: Manifest) -> bool:
    """False for a job that another controller runs: not even its status is ours to write."""
    run_policy = manifest.get("spec", {}).get("runPolicy", {})
    return bool(run_policy.get("managedBy", names.OUR_MANAGER) == names.OUR_MANAGER)


def _build(manifest: Manifest, status: JobStatus) -> Job:
    spec = manifest["spec"]
    roles = common.read_roles(spec, _RESTART_POLICIES)
    for role in roles.values():
        if role.name == MASTER:
            common.check_single(role)
        check_template(f"{ROLES_FIELD}.{role.name}.template", role.template)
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
    common.check_names(job)
    if job.supervised:
        _check_supervised(job)
    return job


def _check_supervised(job: Job) -> None:
    common.check_commands(job)
    elastic, workers = job.elastic, job.roles.get(WORKER)
    if elastic and workers and not elastic.min_replicas <= workers.replicas <= elastic.max_replicas:
        raise InvalidJob(
            f"{ROLES_FIELD}.{WORKER}.replicas",
            f"is {workers.replicas}, outside the job's elasticPolicy; "
            f"use from {elastic.min_replicas} to {elastic.max_replicas}",
        )


def _run_policy(spec: Manifest) -> RunPolicy:
    newer = spec.get("runPolicy", {})
    older = {key: spec[key] for key in POLICY_FIELDS if key in spec}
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
