from dataclasses import dataclass
from typing import Any

from kubeflow.pytorchjob.models.base import Model
from kubeflow.pytorchjob.models.v1_job_status import V1JobStatus
from kubeflow.pytorchjob.models.v1_py_torch_job_spec import V1PyTorchJobSpec


@dataclass(eq=False, repr=False)
class V1PyTorchJob(Model):
    """A job."""

    api_version: str | None = None
    kind: str | None = None
    metadata: Any = None
    spec: V1PyTorchJobSpec | None = None
    status: V1JobStatus | None = None

    swagger_types = {
        "api_version": "str",
        "kind": "str",
        "metadata": "V1ObjectMeta",
        "spec": "V1PyTorchJobSpec",
        "status": "V1JobStatus",
    }
