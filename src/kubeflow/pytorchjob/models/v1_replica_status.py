from dataclasses import dataclass

from kubeflow.pytorchjob.models.base import Model


@dataclass(eq=False, repr=False)
class V1ReplicaStatus(Model):
    """The counts of one role's pods."""

    active: int | None = None
    failed: int | None = None
    succeeded: int | None = None

    swagger_types = {"active": "int", "failed": "int", "succeeded": "int"}
