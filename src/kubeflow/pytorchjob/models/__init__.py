"""A module for each model, as programs written for the original SDK import them."""

from kubeflow.pytorchjob.models.v1_job_condition import V1JobCondition
from kubeflow.pytorchjob.models.v1_job_status import V1JobStatus
from kubeflow.pytorchjob.models.v1_py_torch_job import V1PyTorchJob
from kubeflow.pytorchjob.models.v1_py_torch_job_list import V1PyTorchJobList
from kubeflow.pytorchjob.models.v1_py_torch_job_spec import V1PyTorchJobSpec
from kubeflow.pytorchjob.models.v1_replica_spec import V1ReplicaSpec
from kubeflow.pytorchjob.models.v1_replica_status import V1ReplicaStatus

__all__ = [
    "V1JobCondition",
    "V1JobStatus",
    "V1PyTorchJob",
    "V1PyTorchJobList",
    "V1PyTorchJobSpec",
    "V1ReplicaSpec",
    "V1ReplicaStatus",
]
