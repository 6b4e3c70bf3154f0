"""The `Dialect` of `kubeflow.org/v1`."""

import re
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from torchrelay.dialects import base, cel, kubeflow
from torchrelay.dialects.base import ROLES_FIELD, Dialect
from torchrelay.dialects.kubeflow import schema
from torchrelay.dialects.kubeflow.environment import rank_environment, service_address
from torchrelay.dialects.schema import POLICY_FIELDS, status_schema
from torchrelay.dialects.trainer import backing
from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import MASTER, WORKER, ElasticPolicy, Job, Replica, Role, RunPolicy
from torchrelay.model.meta import Manifest
from torchrelay.model.patch import merge_patch
from torchrelay.model.schema import FindField, Schema
from torchrelay.model.validation import check_template

_LAUNCHER = re.compile(r"torchrun|torch\.distributed\.(run|launch)")


class Kubeflow(Dialect):
    GROUP = kubeflow.GROUP
    VERSION = kubeflow.VERSION
    API_VERSION = kubeflow.API_VERSION

    SCHEMA = schema.MANIFEST
    HAS_SCALE_SUBRESOURCE = True
    RESTART_POLICIES = {MASTER: "OnFailure", WORKER: "OnFailure"}

    JOB_LABEL = kubeflow.JOB_LABEL
    ROLE_LABEL = "training.kubeflow.org/replica-type"
    INDEX_LABEL = "training.kubeflow.org/replica-index"
    CHILDREN_SELECTOR = kubeflow.CHILDREN_SELECTOR
    WAITER_NAME = kubeflow.WAITER_NAME

    REASON_PREFIX = "PyTorchJob"
    INVALID_REASON = "InvalidPyTorchJobSpec"
    OVERWRITTEN_POLICY_REASON = "SetPodTemplateRestartPolicy"
    RESUMED_REASON = "PyTorchJobResumed"

    def status_schema(self) -> Schema:
        return status_schema(without=("checkpoint", "modelOutputNode"))

    def cel_rules(self) -> list[Manifest]:
        return cel.kubeflow_rules()

    def with_spec(self, job: Job, spec: Manifest) -> Job:
        roles = base.read_roles(spec, self.RESTART_POLICIES)
        for role in roles.values():
            base.check_replicas(role)
            check_template(f"{ROLES_FIELD}.{role.name}.template", role.template)
        return replace(
            job,
            roles=roles,
            policy=_run_policy(spec),
            nproc_per_node=_nproc_per_node(spec),
            elastic=_elastic_policy(spec["elasticPolicy"], roles) if "elasticPolicy" in spec else None,
        )

    def with_unchecked_spec(self, job: Job, spec: Manifest) -> Job:
        ttl = (spec | spec.get("runPolicy", {})).get("ttlSecondsAfterFinished")
        return replace(job, policy=RunPolicy(ttl_seconds_after_finished=ttl))

    def normalise(self, document: object, find_field: FindField | None) -> Manifest:
        manifest = super().normalise(document, find_field)
        if "nprocPerNode" in (spec := manifest["spec"]):
            spec["nprocPerNode"] = str(spec["nprocPerNode"])
        return manifest

    def is_ours(self, manifest: Manifest) -> bool:
        """Return False too for the PyTorchJob that only holds a TrainJob's status."""
        return super().is_ours(manifest) and not backing.owner_uid(manifest)

    def other_manager(self, manifest: Manifest) -> str:
        match manifest:
            case {"spec": {"runPolicy": {"managedBy": str(manager)}}} if manager != kubeflow.OUR_MANAGER:
                return manager
        return ""

    def advice(self, job: Job) -> Iterator[str]:
        if job.supervised:
            return
        if MASTER not in job.roles and not job.elastic and job.size > 1:
            yield "with no Master and no elasticPolicy, Workers get no rank or address; add one of the two"
        if job.processes_per_pod > 1:
            container = job.chief.role.main_container
            words = " ".join(container.get("command", []) + container.get("args", []))
            if MASTER in job.roles and "command" in container and not _LAUNCHER.search(words):
                yield (
                    f"with nprocPerNode {job.nproc_per_node}, "
                    "WORLD_SIZE counts processes but RANK counts pods; "
                    "start the script with torchrun unless it starts those processes itself"
                )
        if overridden := _overridden_variables(job):
            yield f"{', '.join(overridden)}: set for each pod by the operator, whose value wins"

    def updated_spec(self, stored: Manifest, wanted: Manifest) -> Manifest:
        set_by_queues = ("suspend", "managedBy")
        kept = {key: value for key, value in stored.get("runPolicy", {}).items() if key in set_by_queues}
        spec: Manifest = merge_patch({"runPolicy": kept} if kept else {}, wanted)
        return spec

    def suspend_patch(self, suspend: bool) -> Manifest:
        return {"spec": {"runPolicy": {"suspend": suspend}}}

    def job_labels(self, job_name: str) -> dict[str, str]:
        return {self.JOB_LABEL: job_name, kubeflow.OPERATOR_LABEL: kubeflow.OPERATOR_NAME}

    def pod_labels(self, job_name: str, replica: Replica) -> dict[str, str]:
        """Return the labels of both Kubeflow operators, so that both generations of SDK find the pod."""
        labels = self.replica_labels(job_name, replica) | {
            base.GROUP_LABEL: self.GROUP,
            "controller-name": "pytorch-operator",
            "job-name": job_name,
            "pytorch-job-name": job_name,
            "pytorch-replica-type": replica.role.name.lower(),
            "pytorch-replica-index": str(replica.number),
        }
        if replica.rank == 0:
            labels |= {"training.kubeflow.org/job-role": "master", "job-role": "master"}
        return labels


KUBEFLOW = Kubeflow()


def _overridden_variables(job: Job) -> list[str]:
    """Return the user's environment variables that the operator replaces with other values."""
    address = service_address(job, job.chief.role)
    own = {
        each["name"]: each.get("value")
        for role in job.roles.values()
        for each in role.main_container.get("env", ())
    }
    ours = rank_environment(job, job.chief, master=address, rendezvous=address, users_variables=set(own))
    return [name for name, value in own.items() if ours.get(name, value) != value]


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
