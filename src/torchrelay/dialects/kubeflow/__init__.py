"""`kubeflow.org/v1` PyTorchJob: the schemas of both Kubeflow operators, with v1.9.4's behaviour."""

from torchrelay.dialects.common import read_status, scale_patch, write_status
from torchrelay.dialects.kubeflow.dialect import (
    is_ours,
    normalise,
    outline,
    suspend_patch,
    to_job,
    update_patch,
)
from torchrelay.dialects.kubeflow.names import API_VERSION, GROUP, KIND, PLURAL, VERSION

__all__ = [
    "API_VERSION",
    "GROUP",
    "KIND",
    "PLURAL",
    "VERSION",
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
