"""`Diagnosis`, the result of `why`. Scripts rely on its kinds and verdicts, so they are never renamed."""

from typing import NamedTuple

from torchrelay.model.meta import Record

# The verdicts.
HEALTHY = "healthy"
DEGRADED = "degraded"
"""It trains, but slowly, or its work is at risk."""
STARTING = "starting"
WAITING = "waiting"
"""It waits for a queue, or for a person."""
RESTARTING = "restarting"
STUCK = "stuck"
FAILED = "failed"
SUCCEEDED = "succeeded"

# The kinds. Nothing is wrong:
TRAINING = "Training"
RUNNING = "Running"
COMING_UP = "Starting"
DONE = "Succeeded"
# It is not admitted:
SUSPENDED = "Suspended"
QUEUE = "Queue"
GANG = "Gang"
AI_MASTER = "AIMaster"
QUOTA = "Quota"
REFUSED = "Refused"
# No controller acts on it:
INVALID_SPEC = "InvalidSpec"
NO_OPERATOR = "NoOperator"
COORDINATOR_UNREACHABLE = "CoordinatorUnreachable"
NO_SCHEDULER = "NoScheduler"
# A pod has no node:
SELECTOR = "Selector"
TAINT = "Taint"
CORDONED = "Cordoned"
TOO_FEW_GPUS = "TooFewGPUs"
TOO_FEW_RESOURCES = "TooFewResources"
UNSCHEDULABLE = "Unschedulable"
# A pod does not start:
IMAGE_PULL = "ImagePull"
MISSING_SECRET = "MissingSecret"
MISSING_CONFIG_MAP = "MissingConfigMap"
VOLUME = "Volume"
CONTAINER_ERROR = "ContainerError"
CODE_SYNC = "CodeSync"
SETUP_FAILED = "SetupFailed"
# It trains at a risk:
SAVE_FAILED = "SaveFailed"
DISK_FULL = "DiskFull"
# It trains slowly:
SLOW_RANK = "SlowRank"
DATA_BOUND = "DataBound"
# Training was interrupted:
DIVERGED = "Diverged"
CRASH = "Crash"
NOT_SHIPPED = "NotShipped"
OUT_OF_MEMORY = "OutOfMemory"
GPU_OUT_OF_MEMORY = "GPUOutOfMemory"
SHARED_MEMORY = "SharedMemory"
STALL = "Stall"
PAUSED = "Paused"
LOST_NODE = "LostNode"
DEVICE_FAULT = "DeviceFault"
EVICTED = "Evicted"
RESIZED = "Resized"
STOPPED = "Stopped"
DEADLINE = "Deadline"
START_DEADLINE = "StartDeadline"
UNKNOWN = "Unknown"


class Diagnosis(Record, frozen=True, omit_defaults=False):
    """A job's condition and its cause. Each string is one line with no control characters."""

    name: str
    namespace: str
    state: str
    verdict: str
    kind: str
    summary: str
    """The first line: the job's condition, and why."""
    evidence: tuple[str, ...] = ()
    """Supporting lines. Those from the job's own output start with `| `."""
    advice: str = ""
    command: tuple[str, ...] = ()
    """The arguments of a command that helps."""
    subject: str = ""
    """What is at fault, such as an image, a Secret or a resource. It tells two causes of one kind apart."""
    step: int | None = None
    rank: int | None = None
    pod: str = ""
    node: str = ""

    @property
    def is_trouble(self) -> bool:
        return self.verdict not in (HEALTHY, STARTING, SUCCEEDED)


class Finding(NamedTuple):
    """The result of one rule. Its strings are not yet sanitized, and empty lines of evidence are dropped."""

    kind: str
    cause: str
    evidence: tuple[str, ...] = ()
    advice: str = ""
    command: tuple[str, ...] = ()
    verdict: str = STUCK
    subject: str = ""
    rank: int | None = None
    pod: str = ""
    node: str = ""

    def with_evidence(self, *lines: str) -> "Finding":
        return self._replace(evidence=(*self.evidence, *lines))

    def with_symptom(self, symptom: str) -> "Finding":
        return self._replace(cause=f"{self.cause}; {symptom}")
