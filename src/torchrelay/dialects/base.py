"""The `Dialect` protocol: everything that differs between the PyTorchJob APIs.

`registry` lists the implementations. Code outside them asks a job's dialect, and never tests which one it is.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Protocol

from torchrelay.dialects import common
from torchrelay.dialects.schema import MAX_REPLICAS
from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import WORKER, Job, Replica
from torchrelay.model.meta import Manifest, controller_reference
from torchrelay.model.pod import Pod
from torchrelay.model.schema import FindField, Schema, checked
from torchrelay.model.status import JobStatus


class Dialect(Protocol):
    """One API group's PyTorchJob: its CRD, how a manifest becomes a `Job`, and how its pods are labelled."""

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

    @abstractmethod
    def build(self, manifest: Manifest, status: JobStatus) -> Job:
        """Return the job for a manifest that matches `SCHEMA`, with defaults applied, or raise InvalidJob."""

    @abstractmethod
    def outline(self, manifest: Manifest) -> Job:
        """Return as much of the job as can be read from a well-typed manifest, without validating it."""

    def normalise(self, document: object, find_field: FindField | None) -> Manifest:
        """Validate a user's document, and return the manifest to store: no server fields, no defaults."""
        common.check_kind(document, self.KIND, self.API_VERSION)
        manifest = checked(document, self.SCHEMA, find_field=find_field)
        metadata, spec = common.users_metadata(manifest["metadata"]), manifest["spec"]
        roles = spec["pytorchReplicaSpecs"]
        keys = common.role_keys(roles, list(self.RESTART_POLICIES))
        spec["pytorchReplicaSpecs"] = {name: roles[key] for name, key in keys.items()}
        self.build({"metadata": common.with_placeholder_name(metadata), "spec": spec}, JobStatus())
        return {"apiVersion": self.API_VERSION, "kind": self.KIND, "metadata": metadata, "spec": spec}

    def is_ours(self, manifest: Manifest) -> bool:
        """Return False if another controller runs the job, in which case not even its status is written."""
        return True

    @abstractmethod
    def advice(self, job: Job) -> Iterator[str]:
        """Yield what is valid in the job but will probably not do what its author expects."""

    def awaited_annotation(self, job: Job) -> str:
        """Return the `key=value` that the job's AIMaster has yet to set before training starts, if any."""
        return ""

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

    def scale_patch(self, stored: Manifest, job: Job, size: int) -> Manifest:
        """Return the merge patch to the spec that gives the job `size` pods, its Master included."""
        if WORKER not in job.roles:
            raise InvalidJob("--workers", f"job {job.name} has no Worker role to scale; apply one that has")
        others = job.size - job.roles[WORKER].replicas
        fewest, most = (0 if self.ALLOWS_ZERO_WORKERS and others else 1), MAX_REPLICAS
        if job.elastic:
            fewest, most = job.elastic.min_replicas, job.elastic.max_replicas
        if not fewest <= size - others <= most:
            raise InvalidJob(
                "--workers",
                f"{size} is outside job {job.name}'s range; use from {fewest + others} to {most + others}",
            )
        key = common.role_keys(stored["spec"]["pytorchReplicaSpecs"], list(self.RESTART_POLICIES))[WORKER]
        return {"pytorchReplicaSpecs": {key: {"replicas": size - others}}}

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
