from typing import Any

from kubeflow.pytorchjob.models.base import Model


class V1ReplicaSpec(Model):
    """The pods of one role."""

    swagger_types = {"replicas": "int", "restart_policy": "str", "template": "V1PodTemplateSpec"}

    def __init__(
        self, replicas: int | None = None, restart_policy: str | None = None, template: Any = None
    ) -> None:
        self.replicas = replicas
        self.restart_policy = restart_policy
        self.template = template
