"""`status.supervision`: the state of a supervised job, and the kinds of cause that end an attempt.

The docstrings of status fields are also their descriptions in the CRD.
"""

from torchrelay.model.history import Cause as Cause
from torchrelay.model.history import History, SaveFailure
from torchrelay.model.meta import Int64, Record, Time
from torchrelay.model.progress import Slowness, TrainingProgress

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
# These end the job:
DEADLINE = "Deadline"
FINAL_SAVE = "FinalSave"

PLANNED_CAUSES = (DEADLINE, SUSPENDED, RESIZED, FINAL_SAVE)
"""The causes that are not faults."""


class Attempt(Record, frozen=True):
    """One run of the ranks on a fixed set of pods, its members. It is stored before any agent hears of it."""

    number: int
    """The attempt's number, from 1."""
    members: str
    """Its pods in rank order, as comma-separated UID prefixes."""
    ranks_per_pod: tuple[int, ...]
    """The number of ranks in each pod, or one number if all have the same."""
    master_host: str
    """Rank 0's address."""
    master_port: int
    """The port of rank 0's store."""
    started_at: Time
    """When it was assigned."""
    cold_reason: str = ""
    """Why its ranks start cold, if they do."""
    step_to_beat: Int64 | None = None
    """The highest step of earlier attempts."""
    saved_before: Int64 | None = None
    """The step of the job's last checkpoint when it started."""
    succeeded: str = ""
    """The members whose ranks have all exited 0, such as 0-3,7. Their pods are no longer needed."""
    released: str = ""
    """The members whose pods are known to be leaving, so that their loss is no new fault."""
    handover_until: Time | None = None
    """Until when it may run on while a leaving pod's replacement starts."""
    stopped_at: Time | None = None
    """When it was told to stop. From then on it cannot succeed."""
    grace_seconds: int = 0
    """How long its ranks may take to stop."""
    stalled_since: Time | None = None
    """The time of its last progress, once that is unusually long ago. Only --hang-after acts on it."""
    paused_ranks: str = ""
    """The ranks that wait for a debugger or are in one, such as 0-3,7. Meanwhile it is not taken for hung."""
    cause: Cause | None = None
    """The best explanation so far of why it ended."""
    ended_at: Time | None = None
    """When the last process of its reachable members had exited."""

    @property
    def ranks_by_member(self) -> dict[str, int]:
        """Return the number of ranks of each member, by UID prefix."""
        keys = self.members.split(",")
        counts = self.ranks_per_pod * len(keys) if len(self.ranks_per_pod) == 1 else self.ranks_per_pod
        return dict(zip(keys, counts, strict=False))

    @property
    def world_size(self) -> int:
        return sum(self.ranks_by_member.values())


class PendingFailure(Record, frozen=True):
    """A failure of the job, which waits while one more attempt writes the last snapshot to storage."""

    reason: str
    """Fault or RetriesUsedUp."""
    message: str
    """The cause, for people."""
    deadline: Time
    """When that attempt is stopped, if it has not ended."""


class Supervision(Record, frozen=True):
    """The state of a supervised job."""

    credential: str = ""
    """The SHA-256 of the token that the job's agents hold."""
    arguments_in_variables: bool = False
    """Whether its agents take their arguments from environment variables. Older agents do not."""
    attempt: Attempt | None = None
    """The newest attempt."""
    last_cause: Cause | None = None
    """Why the last attempt ended, or why none could start."""
    retries_used: int = 0
    """The restarts that count against backoffLimit. An hour of progress clears them."""
    progress_seconds: int = 0
    """The time that ended attempts spent making progress since a retry was last used."""
    idle_restarts: int = 0
    """Restarts in a row with no progress between them."""
    pod_round: int = 0
    """How often pods have failed outside an attempt. Other pods of the same round cost no retry."""
    not_before: Time | None = None
    """The end of the current back-off."""
    spare_failures: int = 0
    """Failures of pods that the job can train without. They only delay the next new pod."""
    refill_at: Time | None = None
    """When the next such pod may be created."""
    waiting_since: Time | None = None
    """Since when the job has been waiting for its pods to be ready."""
    avoided_nodes: dict[str, Time] = {}
    """Nodes that new pods avoid, and until when."""
    faulty_nodes: dict[str, Time] = {}
    """Nodes that had a device fault, and when. New pods avoid them for the rest of the job."""
    allowed_nodes: dict[str, Time] = {}
    """Nodes that the job needs in spite of earlier device faults, and since when."""
    node_faults: int = 0
    """Faults of nodes since the job last made lasting progress. The first few cost no retry."""
    cut_off_since: Time | None = None
    """Since when most agents have been unreachable, which is treated as a network partition."""
    reconnected_at: Time | None = None
    """When the last partition ended. The agents' timeouts count from then."""
    step: Int64 | None = None
    """The highest step that any attempt has reported."""
    saved_step: Int64 | None = None
    """The step of the last checkpoint reported."""
    saved_place: str = ""
    """That checkpoint's path or URL."""
    saved_at: Time | None = None
    """When it was reported."""
    save_failure: SaveFailure | None = None
    """The newest attempt's last save, if that failed."""
    snapshot_step: Int64 | None = None
    """The step of the snapshot that ended attempts left in the pods' memory, if storage lacked it."""
    discard_snapshots: str = ""
    """Why the next attempt does not resume from the snapshots that the last one left in memory."""
    pending_failure: PendingFailure | None = None
    """Why the job fails once the current attempt has ended."""
    training_since: Time | None = None
    """The time of the job's first optimizer step. Older files are not its checkpoints."""
    diverged_after: Int64 | None = None
    """The saved step when the training last diverged, or 0 if there was none."""
    step_recorded_at: Time | None = None
    """When step, savedStep and progress were written."""
    progress: TrainingProgress | None = None
    history: History | None = None

    @property
    def current_progress(self) -> TrainingProgress | None:
        """Return `progress` if it is that of an attempt that is running."""
        attempt = self.attempt
        is_running = attempt and not (attempt.stopped_at or attempt.ended_at)
        is_its_own = attempt and self.progress and self.progress.attempt == attempt.number
        return self.progress if is_running and is_its_own else None

    @property
    def slowness(self) -> Slowness | None:
        return progress.slowness if (progress := self.current_progress) else None
