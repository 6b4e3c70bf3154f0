"""The part of a supervised job's status that tells of its attempts."""

from datetime import datetime

from torchrelay.model.history import Cause as Cause
from torchrelay.model.history import History, SaveFailure
from torchrelay.model.meta import Record

# The kinds of cause. These cost no retry:
SUSPENDED = "Suspended"
RESIZED = "Resized"
EVICTED = "Evicted"
PREEMPTED = "Preempted"
DELETED = "Deleted"
NODE_UNHEALTHY = "NodeUnhealthy"
NODE_LOST = "NodeLost"
UNREACHABLE = "Unreachable"
# These cost one only if nodes keep failing the job:
DEVICE_FAULT = "DeviceFault"
REJECTED = "Rejected"
NODE_PRESSURE = "NodePressure"
# These cost one:
DIVERGED = "Diverged"
OUT_OF_MEMORY = "OutOfMemory"
SIGNAL = "Signal"
EXCEPTION = "Exception"
POD_FAILED = "PodFailed"
SETUP_FAILED = "SetupFailed"
EXIT = "Exit"
TERMINATED = "Terminated"
HANG = "Hang"
CONNECTION_LOST = "ConnectionLost"
START_DEADLINE = "StartDeadline"
# This ends the job:
DEADLINE = "Deadline"

PLANNED_CAUSES = (DEADLINE, SUSPENDED, RESIZED)
"""The causes that the user asked for. They are not faults."""


class Attempt(Record, frozen=True):
    """One membership. It is stored before any agent hears of it, and its members never change."""

    number: int
    members: str
    """Its pods in rank order, by the start of their UIDs, joined by commas."""
    ranks_per_pod: tuple[int, ...]
    """One number if all pods have the same."""
    master_host: str
    master_port: int
    started_at: datetime
    cold_reason: str = ""
    step_to_beat: int | None = None
    """The highest step of the attempts before it."""
    saved_before: int | None = None
    """The step of the job's last checkpoint when it started."""
    succeeded: str = ""
    """The members whose ranks have all exited 0, by index, as `0-3,7`. Their pods are no longer needed."""
    released: str = ""
    """The members whose pods were seen to leave, or were made to. That they vanish is then no news."""
    handover_until: datetime | None = None
    """A member is leaving. The attempt runs on until its replacement is ready, but not past this."""
    stopped_at: datetime | None = None
    """Once this is set, the attempt cannot succeed."""
    grace_seconds: int = 0
    stalled_since: datetime | None = None
    """Its last progress, once that is unusually long ago. Only `--hang-after` ends it for that."""
    cause: Cause | None = None
    """The best explanation so far."""
    ended_at: datetime | None = None
    """When no member that is in reach had a process left."""

    @property
    def ranks_by_member(self) -> dict[str, int]:
        keys = self.members.split(",")
        counts = self.ranks_per_pod * len(keys) if len(self.ranks_per_pod) == 1 else self.ranks_per_pod
        return dict(zip(keys, counts, strict=False))

    @property
    def world_size(self) -> int:
        return sum(self.ranks_by_member.values())


class Supervision(Record, frozen=True):
    credential: str = ""
    """The SHA-256 of the token that the job's agents hold."""
    arguments_in_variables: bool = False
    """Whether the job's agent can take them so. A job keeps its agent, which may be an older release's."""
    attempt: Attempt | None = None
    last_cause: Cause | None = None
    retries_used: int = 0
    progress_seconds: int = 0
    """Time spent making progress since a retry was last used, less that of the current attempt."""
    idle_restarts: int = 0
    """Restarts in a row with no progress between them."""
    pod_round: int = 0
    """Rises when a pod fails outside an attempt. The other pods of its round then fail free of charge."""
    not_before: datetime | None = None
    spare_failures: int = 0
    """Of pods that the job can train without. They only delay the next new pod, until `refill_at`."""
    refill_at: datetime | None = None
    waiting_since: datetime | None = None
    avoided_nodes: dict[str, datetime] = {}
    """Until when new pods keep off each."""
    faulty_nodes: dict[str, datetime] = {}
    """When each had a device fault. New pods keep off them for the rest of the job."""
    allowed_nodes: dict[str, datetime] = {}
    """Since when the job may use each, in spite of the device faults that it had until then."""
    node_faults: int = 0
    """Device faults, rejections and evictions for node pressure since the job last made lasting progress."""
    cut_off_since: datetime | None = None
    """Most agents are silent, which is taken for a fault of the network between them and the operator."""
    reconnected_at: datetime | None = None
    """When that last ended. Agents come back one by one, so their silence counts from here."""
    step: int | None = None
    """The highest that any attempt has reported."""
    saved_step: int | None = None
    saved_place: str = ""
    saved_at: datetime | None = None
    save_failure: SaveFailure | None = None
    """The newest attempt's last save, for as long as that is one that failed."""
    training_since: datetime | None = None
    """The job's first optimizer step. A file from before it is none of the job's checkpoints."""
    diverged_after: int | None = None
    """The saved step when the training last diverged, or 0 if it had none."""
    step_recorded_at: datetime | None = None
    history: History | None = None
