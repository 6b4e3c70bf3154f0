from dataclasses import dataclass

from kubeflow.pytorchjob.models.base import Model
from kubeflow.pytorchjob.models.v1_replica_spec import V1ReplicaSpec


@dataclass(eq=False, repr=False)
class V1PyTorchJobSpec(Model):
    """What to run, by role: `Master`, `Worker` or both."""

    active_deadline_seconds: int | None = None
    backoff_limit: int | None = None
    clean_pod_policy: str | None = None
    pytorch_replica_specs: dict[str, V1ReplicaSpec] | None = None
    ttl_seconds_after_finished: int | None = None

    swagger_types = {
        "active_deadline_seconds": "int",
        "backoff_limit": "int",
        "clean_pod_policy": "str",
        "pytorch_replica_specs": "dict(str, V1ReplicaSpec)",
        "ttl_seconds_after_finished": "int",
    }
    _required = ("pytorch_replica_specs",)
