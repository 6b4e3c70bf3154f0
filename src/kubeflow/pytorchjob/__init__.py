"""The `kubeflow-pytorchjob` SDK, on torchrelay: the same calls, for a cluster or for this machine."""

import logging

from kubernetes.client import ApiClient, Configuration

from kubeflow.pytorchjob import constants, utils
from kubeflow.pytorchjob.api import PyTorchJobClient
from kubeflow.pytorchjob.models import (
    V1JobCondition,
    V1JobStatus,
    V1PyTorchJob,
    V1PyTorchJobList,
    V1PyTorchJobSpec,
    V1ReplicaSpec,
    V1ReplicaStatus,
)

__all__ = [
    "ApiClient",
    "Configuration",
    "PyTorchJobClient",
    "V1JobCondition",
    "V1JobStatus",
    "V1PyTorchJob",
    "V1PyTorchJobList",
    "V1PyTorchJobSpec",
    "V1ReplicaSpec",
    "V1ReplicaStatus",
    "constants",
    "utils",
]

# Notebooks rely on this to see what `get_logs` logs. It leaves an existing set-up alone.
logging.basicConfig(level=logging.INFO, format="%(message)s")
