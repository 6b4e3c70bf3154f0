from kubeflow.pytorchjob.models.base import Model


class V1ReplicaStatus(Model):
    """The counts of one role's pods."""

    swagger_types = {"active": "int", "failed": "int", "succeeded": "int"}

    def __init__(
        self, active: int | None = None, failed: int | None = None, succeeded: int | None = None
    ) -> None:
        self.active = active
        self.failed = failed
        self.succeeded = succeeded
