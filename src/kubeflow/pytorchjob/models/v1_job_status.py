from dataclasses import dataclass
from datetime import datetime

from kubeflow.pytorchjob.models.base import Model
from kubeflow.pytorchjob.models.v1_job_condition import V1JobCondition
from kubeflow.pytorchjob.models.v1_replica_status import V1ReplicaStatus


@dataclass(eq=False, repr=False)
class V1JobStatus(Model):
    """What has become of a job."""

    completion_time: datetime | str | None = None
    conditions: list[V1JobCondition] | None = None
    last_reconcile_time: datetime | str | None = None
    replica_statuses: dict[str, V1ReplicaStatus] | None = None
    start_time: datetime | str | None = None

    swagger_types = {
        "completion_time": "datetime",
        "conditions": "list[V1JobCondition]",
        "last_reconcile_time": "datetime",
        "replica_statuses": "dict(str, V1ReplicaStatus)",
        "start_time": "datetime",
    }
    _required = ("conditions", "replica_statuses")
