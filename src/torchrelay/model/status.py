"""A job's status, as it is stored, and the events that go with it."""

from datetime import datetime

from msgspec.structs import replace

from torchrelay.model.failure import Failure
from torchrelay.model.indexes import parse_indexes
from torchrelay.model.kubedl import Checkpoint
from torchrelay.model.meta import Record
from torchrelay.model.supervision import Supervision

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


class JobStatus(Record, frozen=True):
    conditions: tuple[Condition, ...] = ()
    replica_statuses: dict[str, ReplicaStatus] = {}
    start_time: datetime | None = None
    completion_time: datetime | None = None
    retries: Retries = Retries()
    dismissed_pods: tuple[str, ...] = ()
    """Pods on their way out, by the start of their UID. How they end no longer affects the job."""
    failure: Failure | None = None
    supervision: Supervision | None = None
    checkpoint: Checkpoint | None = None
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
