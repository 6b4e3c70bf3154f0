"""A job's status as it is stored, and the events that go with it.

The docstrings of status fields are also their descriptions in the CRD.
"""

from datetime import datetime

from msgspec.structs import replace

from torchrelay.model.kubedl import CheckpointRequest
from torchrelay.model.meta import ExitCode, Record, Time
from torchrelay.model.supervision import Supervision
from torchrelay.model.trainer import AuxiliaryPodStatus
from torchrelay.model.units import parse_indexes

CREATED = "Created"
RUNNING = "Running"
RESTARTING = "Restarting"
SUSPENDED = "Suspended"
SUCCEEDED = "Succeeded"
FAILED = "Failed"
REPLICA_FAILURE = "ReplicaFailure"
"""A condition that is not a state, as on a Deployment: the API server refuses the job's pods."""

SUSPENDED_WITH = " Before that, "
"""The delimiter in the Suspended condition's message before what kept a pod from starting.

Stored messages are split at it, so it must not change.
"""

NORMAL = "Normal"
WARNING = "Warning"


class Condition(Record, frozen=True):
    """One state that the job is or was in."""

    type: str
    """Created, Running, Restarting, Suspended, Succeeded or Failed; or ReplicaFailure."""
    status: str
    """True or False."""
    reason: str = ""
    """The cause, for programs."""
    message: str = ""
    """The cause, for people."""
    last_update_time: Time | None = None
    """When this entry was written."""
    last_transition_time: Time | None = None
    """When its status last changed."""


class ReplicaStatus(Record, frozen=True):
    """The pods of one role."""

    active: int = 0
    """Running pods."""
    succeeded: int = 0
    """Pods that succeeded."""
    failed: int = 0
    """Pods that failed or are being deleted."""
    selector: str = ""
    """The label selector of the role's pods."""
    active_indexes: str = ""
    """The running replicas, such as 0-3,7. One that later has no pod counts as lost."""
    succeeded_indexes: str = ""
    """The replicas that succeeded. They do not run again, even if their pods are deleted."""

    def idle(self) -> "ReplicaStatus":
        """Return a copy with no running pods."""
        return replace(self, active=0, active_indexes="")


class Retries(Record, frozen=True):
    """What counts against backoffLimit."""

    container_restarts: int = 0
    """Containers restarted in place."""
    pod_failures: int = 0
    """Pods that failed or were deleted while running."""
    counted: dict[str, int] = {}
    """The restarts that are already counted, by pod UID prefix."""


# The values of `JobFailure.reason`.
STOPPED = "Stopped"
"""A local job's processes were ended from outside."""
DEADLINE_EXCEEDED = "DeadlineExceeded"
BACKOFF_LIMIT_EXCEEDED = "BackoffLimitExceeded"
POD_FAILED = "PodFailed"
FAULT = "Fault"
"""A supervised job's last cause ended it, regardless of its retries."""
RETRIES_USED_UP = "RetriesUsedUp"
"""A supervised job's last cause ended it after its last retry."""

DELETED_CAUSE = "it was deleted"
"""The message of the STOPPED failure that a job has if it was deleted before it finished."""
UNKNOWN_END = "nothing that is kept tells how it ended"
"""The same of a job that another client or a TTL deleted, until its record is read."""

POD_DELETED = "Deleted"
"""A value of `JobFailure.pod_reason`. The others come from the kubelet."""


class JobFailure(Record, frozen=True):
    """Why the job has failed."""

    reason: str
    """Stopped, DeadlineExceeded, BackoffLimitExceeded, PodFailed, Fault or RetriesUsedUp."""
    message: str
    """The cause, for people, as a clause that does not name the job."""
    pod: str = ""
    """The pod at fault, in a job that is not supervised."""
    container: str = ""
    """Its container that failed."""
    exit_code: ExitCode | None = None
    """That container's exit code."""
    pod_reason: str = ""
    """Such as OOMKilled, Evicted or Deleted."""

    @property
    def is_last_cause(self) -> bool:
        """Return whether `status.supervision.lastCause` has the details."""
        return self.reason in (FAULT, RETRIES_USED_UP)


class JobStatus(Record, frozen=True):
    """The observed state of the job."""

    conditions: tuple[Condition, ...] = ()
    """The last entry is the job's state."""
    replica_statuses: dict[str, ReplicaStatus] = {}
    """Pod counts by role."""
    start_time: Time | None = None
    """When the job started or last resumed."""
    completion_time: Time | None = None
    """When the job finished."""
    retries: Retries = Retries()
    dismissed_pods: tuple[str, ...] = ()
    """The UID prefixes of pods that are being removed. How they end no longer affects the job."""
    failure: JobFailure | None = None
    supervision: Supervision | None = None
    checkpoint: CheckpointRequest | None = None
    model_output_node: str = ""
    """With modelVersion, the node on which the Master wrote the model."""
    code_commit: str = ""
    """The commit that the first git sync fetched, and that later pods get too."""
    auxiliary_pods: dict[str, AuxiliaryPodStatus] = {}
    """Of a TrainJob, the pods of its initializers and other jobs, by name."""

    def holds(self, condition_type: str) -> bool:
        """Return whether the condition is present and true."""
        return any(each.type == condition_type and each.status == "True" for each in self.conditions)

    def succeeded_indexes(self, role_name: str) -> set[int]:
        return parse_indexes(self.replica_statuses.get(role_name, ReplicaStatus()).succeeded_indexes)

    @property
    def current(self) -> Condition | None:
        """Return the condition that names the job's state.

        Another operator may have left a false one last.
        """
        return next((each for each in reversed(self.conditions) if each.status == "True"), None)

    @property
    def supervision_state(self) -> Supervision:
        """Return `supervision`, or its defaults if the job has none."""
        return self.supervision or Supervision()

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
        """Return when the job finished.

        Kubeflow's operator leaves some failed jobs with no completion time.
        """
        if not (self.finished and self.current):
            return None
        return self.completion_time or self.current.last_transition_time


class Event(Record, frozen=True):
    """A Kubernetes event to record on the job."""

    type: str
    reason: str
    message: str
    subject: str = ""
    """Distinguishes two events with the same text, since equal events are recorded once."""
