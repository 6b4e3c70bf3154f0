"""A job's status, as it is stored, and the events that go with it."""

from datetime import datetime

from msgspec.structs import replace

from torchrelay.model.kubedl import CheckpointRequest
from torchrelay.model.meta import Record
from torchrelay.model.supervision import Supervision
from torchrelay.model.units import parse_indexes

CREATED = "Created"
RUNNING = "Running"
RESTARTING = "Restarting"
SUSPENDED = "Suspended"
SUCCEEDED = "Succeeded"
FAILED = "Failed"
REPLICA_FAILURE = "ReplicaFailure"
"""No state, but a condition beside it, as on a Deployment: the API server refuses the job's pods."""

SUSPENDED_WITH = " Before that, "
"""In the Suspended condition's message, this precedes what kept a pod from starting."""

NORMAL = "Normal"
WARNING = "Warning"


class Condition(Record, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_update_time: datetime | None = None
    last_transition_time: datetime | None = None


class ReplicaStatus(Record, frozen=True):
    active: int = 0
    succeeded: int = 0
    failed: int = 0
    selector: str = ""
    active_indexes: str = ""
    """Which replicas were running. One that has no pod the next time was lost, seen or not."""
    succeeded_indexes: str = ""
    """Which replicas have succeeded. They do not run again, even if their pods are deleted."""

    def idle(self) -> "ReplicaStatus":
        return replace(self, active=0, active_indexes="")


class Retries(Record, frozen=True):
    """What counts against `backoffLimit`. It lives in status, so it outlasts pods and operators."""

    container_restarts: int = 0
    pod_failures: int = 0
    counted: dict[str, int] = {}
    """How many of each existing pod's restarts the total holds, by the start of the pod's UID."""


# The values of `Failure.reason`.
STOPPED = "Stopped"
"""A local job's processes were ended from outside."""
DEADLINE_EXCEEDED = "DeadlineExceeded"
BACKOFF_LIMIT_EXCEEDED = "BackoffLimitExceeded"
POD_FAILED = "PodFailed"
FAULT = "Fault"
"""A supervised job's last cause has ended it, with no retry to use or in spite of those left."""
RETRIES_USED_UP = "RetriesUsedUp"
"""The same, after its last retry."""

POD_DELETED = "Deleted"
"""A value of `Failure.pod_reason`. The others are the kubelet's."""


class JobFailure(Record, frozen=True):
    reason: str
    message: str
    """The cause as a clause, with no mention of the job."""
    pod: str = ""
    container: str = ""
    exit_code: int | None = None
    pod_reason: str = ""
    """Such as `OOMKilled`, `Evicted` or `Deleted`."""

    @property
    def is_last_cause(self) -> bool:
        """Return whether `status.supervision.lastCause` tells more of it."""
        return self.reason in (FAULT, RETRIES_USED_UP)


class JobStatus(Record, frozen=True):
    conditions: tuple[Condition, ...] = ()
    replica_statuses: dict[str, ReplicaStatus] = {}
    start_time: datetime | None = None
    completion_time: datetime | None = None
    retries: Retries = Retries()
    dismissed_pods: tuple[str, ...] = ()
    """Pods on their way out, by the start of their UID. How they end no longer affects the job."""
    failure: JobFailure | None = None
    supervision: Supervision | None = None
    checkpoint: CheckpointRequest | None = None
    model_output_node: str = ""
    code_commit: str = ""
    """What the first git sync fetched."""

    def holds(self, condition_type: str) -> bool:
        return any(each.type == condition_type and each.status == "True" for each in self.conditions)

    def succeeded_indexes(self, role_name: str) -> set[int]:
        return parse_indexes(self.replica_statuses.get(role_name, ReplicaStatus()).succeeded_indexes)

    @property
    def current(self) -> Condition | None:
        """The condition that names the job's state. Another operator may have left a false one last."""
        return next((each for each in reversed(self.conditions) if each.status == "True"), None)

    @property
    def replica_failure(self) -> Condition | None:
        return next((each for each in self.conditions if each.type == REPLICA_FAILURE), None)

    @property
    def state(self) -> str:
        return self.current.type if self.current else CREATED

    @property
    def finished(self) -> bool:
        return self.holds(SUCCEEDED) or self.holds(FAILED)

    @property
    def finished_at(self) -> datetime | None:
        """Kubeflow's operator leaves some failed jobs with no completion time."""
        if not (self.finished and self.current):
            return None
        return self.completion_time or self.current.last_transition_time


class Event(Record, frozen=True):
    type: str
    reason: str
    message: str
    subject: str = ""
    """Tells apart two happenings with the same text. Equal events are recorded once."""
