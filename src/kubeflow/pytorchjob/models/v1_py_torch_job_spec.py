from kubeflow.pytorchjob.models.base import Model
from kubeflow.pytorchjob.models.v1_replica_spec import V1ReplicaSpec


class V1PyTorchJobSpec(Model):
    """What to run, by role: `Master`, `Worker` or both."""

    swagger_types = {
        "active_deadline_seconds": "int",
        "backoff_limit": "int",
        "clean_pod_policy": "str",
        "pytorch_replica_specs": "dict(str, V1ReplicaSpec)",
        "ttl_seconds_after_finished": "int",
    }
    _required = ("pytorch_replica_specs",)

    def __init__(
        self,
        active_deadline_seconds: int | None = None,
        backoff_limit: int | None = None,
        clean_pod_policy: str | None = None,
        pytorch_replica_specs: dict[str, V1ReplicaSpec] | None = None,
        ttl_seconds_after_finished: int | None = None,
    ) -> None:
        self.active_deadline_seconds = active_deadline_seconds
        self.backoff_limit = backoff_limit
        self.clean_pod_policy = clean_pod_policy
        self.pytorch_replica_specs = pytorch_replica_specs
        self.ttl_seconds_after_finished = ttl_seconds_after_finished
