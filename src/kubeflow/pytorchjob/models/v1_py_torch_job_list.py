from dataclasses import dataclass
from typing import Any

from kubeflow.pytorchjob.models.base import Model
from kubeflow.pytorchjob.models.v1_py_torch_job import V1PyTorchJob


@dataclass(eq=False, repr=False)
class V1PyTorchJobList(Model):
    """Several jobs."""

    api_version: str | None = None
    items: list[V1PyTorchJob] | None = None
    kind: str | None = None
    metadata: Any = None

    swagger_types = {
        "api_version": "str",
        "items": "list[V1PyTorchJob]",
        "kind": "str",
        "metadata": "V1ListMeta",
    }
    _required = ("items",)
