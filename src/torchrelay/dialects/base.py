"""The `Dialect` protocol: what differs between the job APIs, and the steps that they share.

`registry` lists the implementations. Code outside them asks a job's dialect, and never tests which one it is.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from torchrelay.dialects.schema import MAX_REPLICAS
from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import WORKER, Job, Replica, Role, replica_name
from torchrelay.model.meta import Manifest, Meta, controller_reference
from torchrelay.model.options import PREFIX, read_options
from torchrelay.model.patch import LAST_APPLIED
from torchrelay.model.pod import Pod
from torchrelay.model.schema import FindField, Schema, checked, closest, subfield, suggestion
from torchrelay.model.status import JobStatus
from torchrelay.model.validation import (
    MAX_LABEL_LENGTH,
    PodOutline,
    check_dns_label,
    check_job_name,
    check_metadata,
)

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


class Dialect(Protocol):
    """One API group's kind of job: its CRD, how a manifest becomes a `Job`, and how its pods are labelled."""

    GROUP: str
    VERSION: str
    API_VERSION: str
    KIND: str = "PyTorchJob"
    PLURAL: str = "pytorchjobs"

    SCHEMA: Schema
    PRINTER_COLUMNS: tuple[Manifest, ...] = ()
    """The columns of `kubectl get`, after the state and the age."""
    HAS_SCALE_SUBRESOURCE: bool = False
    RESTART_POLICIES: dict[str, str]
    """The default restart policy of each role, in rank order."""
    ALLOWS_ZERO_WORKERS: bool = False
    ALLOWS_SPARES: bool = True
    ANNOTATIONS: tuple[str, ...] = ()
    """Those of our annotations that no other dialect takes."""
    SUSPEND_PATH: tuple[str, ...] = ("runPolicy", "suspend")
    """The field of the spec that Kueue sets."""

    JOB_LABEL: str
    ROLE_LABEL: str
    INDEX_LABEL: str
    CHILDREN_SELECTOR: str
    """The label selector that matches the pods and services of all its jobs."""
    WAITER_NAME: str
    """The init container in which a Worker waits for the Master."""
    POD_FINALIZER: str = ""
    """The finalizer that the operator may put on its pods, if any."""
    HAS_TENSORBOARD_INGRESS: bool = False
    HAS_METRICS_BY_KIND: bool = False
    """Whether its original controller counts jobs by kind and times their launch, or counts by namespace."""

    REASON_PREFIX: str
    INVALID_REASON: str
    OVERWRITTEN_POLICY_REASON: str
    RESUMED_REASON: str

    # The CRD.

    @abstractmethod
    def status_schema(self) -> Schema:
        """Return the CRD's schema for `status`."""

    @abstractmethod
    def cel_rules(self) -> list[Manifest]:
        """Return the CRD's `x-kubernetes-validations`."""

    # Reading a manifest.

    def build(self, manifest: Manifest, status: JobStatus) -> Job:
        """Return the job for a manifest that matches `SCHEMA`, with defaults applied, or raise InvalidJob."""
        job = self.with_spec(self._bare_job(manifest, status), manifest["spec"])
        job = replace(job, options=read_options(job.annotations))
        check_metadata("metadata", manifest["metadata"])
        _check_names(job)
        if job.supervised:
            _check_supervised(job)
        if job.options.spares and not self.ALLOWS_SPARES:
            field = f"metadata.annotations.{PREFIX}spares"
            raise InvalidJob(field, f"does not work in a job of {self.API_VERSION}; remove it")
        return job

    def outline(self, manifest: Manifest) -> Job:
        """Return as much of the job as can be read from a well-typed manifest, without validating it."""
        roles = _readable_roles(manifest["spec"], self.RESTART_POLICIES)
        job = replace(self._bare_job(manifest, read_status(manifest)), roles=roles)
        return self.with_unchecked_spec(job, manifest["spec"])

    def _bare_job(self, manifest: Manifest, status: JobStatus) -> Job:
        return Job(
            api_version=self.API_VERSION,
            metadata=msgspec.convert(manifest["metadata"], Meta),
            annotations=manifest["metadata"].get("annotations", {}),
            roles={},
            status=status,
        )

    @abstractmethod
    def with_spec(self, job: Job, spec: Manifest) -> Job:
        """Return the job with its roles and policies, or raise InvalidJob."""

    @abstractmethod
    def with_unchecked_spec(self, job: Job, spec: Manifest) -> Job:
        """Return the outline with those of its policies that can be read. It has its roles already."""

    def normalise(self, document: object, find_field: FindField | None) -> Manifest:
        """Validate a user's document, and return the manifest to store: no server fields, no defaults."""
        check_kind(document, self.KIND, self.API_VERSION)
        manifest = checked(document, self.SCHEMA, find_field=find_field)
        metadata, spec = users_metadata(manifest["metadata"]), manifest["spec"]
        roles = spec["pytorchReplicaSpecs"]
        keys = _role_keys(roles, list(self.RESTART_POLICIES))
        spec["pytorchReplicaSpecs"] = {name: roles[key] for name, key in keys.items()}
        self.build({"metadata": with_sample_name(metadata), "spec": spec}, JobStatus())
        return {"apiVersion": self.API_VERSION, "kind": self.KIND, "metadata": metadata, "spec": spec}

    def is_ours(self, manifest: Manifest) -> bool:
        """Return False if another controller runs the job, in which case not even its status is written."""
        return not self.other_manager(manifest)

    def other_manager(self, manifest: Manifest) -> str:
        """Return the job's `managedBy`, if that is not us."""
        return ""

    @abstractmethod
    def advice(self, job: Job) -> Iterator[str]:
        """Yield what is valid in the job but will probably not do what its author expects."""

    def awaited_annotation(self, job: Job) -> str:
        """Return the `key=value` that the job's AIMaster has yet to set before training starts, if any."""
        return ""

    def awaited_roles(self, job: Job) -> list[Role]:
        """Return the auxiliary roles that have yet to complete before training starts."""
        return []

    def tensorboard_path(self, job: Job) -> str:
        """Return the URL path at which the job's TensorBoard is served, or "" for the root."""
        return ""

    # Changing a job.

    @abstractmethod
    def updated_spec(self, stored: Manifest, wanted: Manifest) -> Manifest:
        """Return the spec `wanted`, plus the fields of the spec `stored` that an update must keep."""

    @abstractmethod
    def suspend_patch(self, suspend: bool) -> Manifest:
        """Return the merge patch that suspends or resumes a job."""

    def scale_patch(self, job: Job, size: int) -> Manifest:
        """Return the merge patch for `size` pods, the Master included and the spares not."""
        if WORKER not in job.roles:
            raise InvalidJob("--workers", f"job {job.name} has no Worker role to scale; apply one that has")
        others, spares = job.size - job.roles[WORKER].replicas, job.options.spares * job.supervised
        fewest, most = (0 if self.ALLOWS_ZERO_WORKERS and others else 1), MAX_REPLICAS
        if job.elastic:
            fewest, most = job.elastic.min_replicas, job.elastic.max_replicas
        most = max(fewest, most - spares)
        if not fewest <= size - others <= most:
            raise InvalidJob(
                "--workers",
                f"{size} is outside job {job.name}'s range; use from {fewest + others} to {most + others}",
            )
        replicas = min(size - others + spares, job.elastic.max_replicas if job.elastic else MAX_REPLICAS)
        return self.size_patch(job, replicas)

    def size_patch(self, job: Job, workers: int) -> Manifest:
        """Return the merge patch that sets the number of Workers."""
        return {"spec": {"pytorchReplicaSpecs": {job.roles[WORKER].key: {"replicas": workers}}}}

    # Labels and reasons.

    @abstractmethod
    def job_labels(self, job_name: str) -> dict[str, str]:
        """Return the labels that select all of a job's children."""

    def role_labels(self, job_name: str, role_name: str) -> dict[str, str]:
        """Return the labels that select one role's pods."""
        return self.job_labels(job_name) | {self.ROLE_LABEL: role_name.lower()}

    def replica_labels(self, job_name: str, replica: Replica) -> dict[str, str]:
        """Return the labels that select one replica's pod."""
        return self.role_labels(job_name, replica.role.name) | {self.INDEX_LABEL: str(replica.number)}

    @abstractmethod
    def pod_labels(self, job_name: str, replica: Replica) -> dict[str, str]:
        """Return all labels to put on a replica's pod."""

    def replica_name_of(self, pod: Pod) -> str:
        """Return the name of the replica that a pod runs. A replacement pod's own name may have a suffix."""
        labels = pod.metadata.labels
        if {self.JOB_LABEL, self.ROLE_LABEL, self.INDEX_LABEL} <= labels.keys():
            return f"{labels[self.JOB_LABEL]}-{labels[self.ROLE_LABEL]}-{labels[self.INDEX_LABEL]}"
        return pod.name

    def is_tensorboard(self, pod: Pod) -> bool:
        """Return whether a pod that a job owns is its TensorBoard."""
        return pod.metadata.labels.get(self.ROLE_LABEL) == "tensorboard"

    def job_of_orphan(self, labels: Mapping[str, str]) -> str | None:
        """Return the name of the job that tracks an ownerless child with these labels, if there is one."""
        return None

    def owner_reference(self, job_name: str, uid: str) -> Manifest:
        return controller_reference(self.API_VERSION, self.KIND, job_name, uid)

    def condition_reason(self, condition_type: str) -> str:
        return self.REASON_PREFIX + condition_type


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


def with_sample_name(metadata: Manifest) -> Manifest:
    """Return the metadata with a name as long as the one that the server will generate, if it is to."""
    return ({"name": f"{metadata['generateName']}xxxxx"} if "generateName" in metadata else {}) | metadata


def _role_keys(specs: dict[str, Any], names: Sequence[str]) -> dict[str, str]:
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
        for name, key in _role_keys(specs, list(restart_policies)).items()
    }


def _readable_roles(spec: Manifest, restart_policies: dict[str, str]) -> dict[str, Role]:
    """Return the roles of an unchecked job that have a container, or none if any role is unreadable."""
    try:
        roles = read_roles(spec, restart_policies)
        for role in roles.values():
            msgspec.convert(role.pod_spec, PodOutline)
    except (InvalidJob, KeyError, msgspec.ValidationError):
        return {}
    return {name: role for name, role in roles.items() if role.pod_spec["containers"]}


def check_replicas(role: Role) -> None:
    """Raise InvalidJob if a role other than the Workers does not have exactly one replica."""
    if role.name != WORKER and role.replicas != 1:
        raise InvalidJob(
            f"{ROLES_FIELD}.{role.name}.replicas",
            f"is {role.replicas}, but a job has one {role.name}; use 1, and add Workers",
        )


def _check_supervised(job: Job) -> None:
    """Raise InvalidJob if a role has no command for the agent to run, or the size is out of range."""
    for role in job.roles.values():
        if not role.main_container.get("command"):
            raise InvalidJob(
                f"{ROLES_FIELD}.{role.name}.template",
                "container 'pytorch' has no command, and an image's entry point cannot be supervised; "
                "add 'command'",
            )
    elastic, workers = job.elastic, job.roles.get(WORKER)
    if elastic and workers and not elastic.min_replicas <= workers.replicas <= elastic.max_replicas:
        raise InvalidJob(
            f"{ROLES_FIELD}.{WORKER}.replicas",
            f"is {workers.replicas}, outside the job's elasticPolicy; "
            f"use from {elastic.min_replicas} to {elastic.max_replicas}",
        )


def _check_names(job: Job) -> None:
    """Raise InvalidJob unless the job's name and namespace give valid names to all its children."""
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
    check_identity({"name": job.name, "namespace": job.namespace})


def check_identity(metadata: Manifest) -> None:
    """Raise InvalidJob unless a job's name and namespace are valid by themselves."""
    if not metadata.get("name"):
        raise InvalidJob("metadata.name", "is missing; give the job a name")
    check_job_name("metadata.name", metadata["name"])
    if metadata.get("namespace"):
        check_dns_label("metadata.namespace", metadata["namespace"])


def read_status(manifest: Manifest) -> JobStatus:
    return msgspec.convert(manifest.get("status") or {}, JobStatus)


def write_status(status: JobStatus) -> Manifest:
    """Return the status as JSON. The SDKs' models require the two collections, even when they are empty."""
    fields: Manifest = msgspec.json.decode(msgspec.json.encode(status))
    return {"conditions": [], "replicaStatuses": {}} | {key: value for key, value in fields.items() if value}
