from dataclasses import dataclass
from typing import Any

from kubeflow.pytorchjob.models.base import Model


@dataclass(eq=False, repr=False)
class V1ReplicaSpec(Model):
    """The pods of one role."""

    replicas: int | None = None
    restart_policy: str | None = None
    template: Any = None

    swagger_types = {"replicas": "int", "restart_policy": "str", "template": "V1PodTemplateSpec"}
