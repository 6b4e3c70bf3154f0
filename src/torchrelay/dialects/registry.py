"""Read and change a manifest of either dialect."""

from typing import Protocol

from torchrelay.dialects.common import read_status, scale_patch, write_status
from torchrelay.dialects.kubedl import names as kubedl_names
from torchrelay.dialects.kubedl.names import GROUP as KUBEDL_GROUP
from torchrelay.dialects.kubeflow import dialect as kubeflow
from torchrelay.dialects.kubeflow import names as kubeflow_names
from torchrelay.model.job import Job, Replica
from torchrelay.model.meta import Manifest
from torchrelay.model.pod import Pod
from torchrelay.model.schema import FindField

__all__ = [
    "DIALECTS",
    "Dialect",
    "is_ours",
    "normalise",
    "outline",
    "read_status",
    "scale_patch",
    "suspend_patch",
    "to_job",
    "update_patch",
    "write_status",
]


class _Reader(Protocol):
    def normalise(self, document: object, find_field: FindField | None) -> Manifest: ...

    def to_job(self, manifest: Manifest) -> Job: ...

    def outline(self, manifest: Manifest) -> Job: ...

    def update_patch(self, stored: Manifest, wanted: Manifest) -> Manifest: ...

    def suspend_patch(self, suspend: bool) -> Manifest: ...

    def is_ours(self, manifest: Manifest) -> bool: ...


def normalise(document: object, find_field: FindField | None = None) -> Manifest:
    """What to store for a user's document: checked strictly, less what a server added, with no defaults."""
    return _reader(document).normalise(document, find_field)


def to_job(manifest: Manifest) -> Job:
    """The job that a stored manifest describes, or InvalidJob."""
    return _reader(manifest).to_job(manifest)


def outline(manifest: Manifest) -> Job:
    """What can be said of any stored job without checking it."""
    return _reader(manifest).outline(manifest)


def update_patch(stored: Manifest, wanted: Manifest) -> Manifest:
    """The merge patch that gives `stored` the spec of `wanted`, which is of the same dialect."""
    return _reader(stored).update_patch(stored, wanted)


def suspend_patch(stored: Manifest, suspend: bool) -> Manifest:
    return _reader(stored).suspend_patch(suspend)


def is_ours(manifest: Manifest) -> bool:
    """False for a job that another controller runs: not even its status is ours to write."""
    return _reader(manifest).is_ours(manifest)


def _reader(document: object) -> _Reader:
    if isinstance(document, dict) and str(document.get("apiVersion")).startswith(KUBEDL_GROUP):
        # Loaded here, so that only its users wait for it.
        from torchrelay.dialects.kubedl import dialect as kubedl

        return kubedl
    return kubeflow


class Dialect(Protocol):
    GROUP: str
    VERSION: str
    API_VERSION: str
    KIND: str
    PLURAL: str
    JOB_LABEL: str
    CHILDREN_SELECTOR: str
    WAITER_NAME: str
    RESUMED_REASON: str
    INVALID_REASON: str
    OVERWRITTEN_POLICY_REASON: str

    def condition_reason(self, condition_type: str) -> str: ...

    def owner_reference(self, job_name: str, uid: str) -> Manifest: ...

    def job_labels(self, job_name: str) -> dict[str, str]: ...

    def role_labels(self, job_name: str, role_name: str) -> dict[str, str]: ...

    def replica_labels(self, job_name: str, replica: Replica) -> dict[str, str]: ...

    def pod_labels(self, job_name: str, replica: Replica) -> dict[str, str]: ...

    def replica_name_of(self, pod: Pod) -> str: ...


DIALECTS: dict[str, Dialect] = {
    kubeflow_names.API_VERSION: kubeflow_names,
    kubedl_names.API_VERSION: kubedl_names,
}
"""By apiVersion."""
