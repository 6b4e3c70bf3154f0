"""The answer of `why`. Scripts rely on its kinds and verdicts, so those are only ever added to."""

from typing import NamedTuple

from torchrelay.model.meta import Record

# The verdicts.
HEALTHY = "healthy"
DEGRADED = "degraded"
"""It trains, but its work is at risk."""
STARTING = "starting"
WAITING = "waiting"
"""For its turn, or for a person."""
RESTARTING = "restarting"
STUCK = "stuck"
FAILED = "failed"
SUCCEEDED = "succeeded"

# The kinds. Nothing is wrong:
TRAINING = "Training"
RUNNING = "Running"
COMING_UP = "Starting"
DONE = "Succeeded"
# It is not let in:
SUSPENDED = "Suspended"
QUEUE = "Queue"
GANG = "Gang"
AI_MASTER = "AIMaster"
QUOTA = "Quota"
REFUSED = "Refused"
# Nobody acts on it:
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
# Training broke off:
DIVERGED = "Diverged"
CRASH = "Crash"
OUT_OF_MEMORY = "OutOfMemory"
GPU_OUT_OF_MEMORY = "GPUOutOfMemory"
SHARED_MEMORY = "SharedMemory"
STALL = "Stall"
LOST_NODE = "LostNode"
DEVICE_FAULT = "DeviceFault"
EVICTED = "Evicted"
RESIZED = "Resized"
STOPPED = "Stopped"
DEADLINE = "Deadline"
START_DEADLINE = "StartDeadline"
UNKNOWN = "Unknown"


class Diagnosis(Record, frozen=True, omit_defaults=False):
    """Each text is one line with no control character, whatever the job or the cluster wrote."""

    name: str
    namespace: str
    state: str
    verdict: str
    kind: str
    summary: str
    """The first line: how the job is, and why."""
    evidence: tuple[str, ...] = ()
    """A line of the job's own output starts with `| `."""
    advice: str = ""
    command: tuple[str, ...] = ()
    """The words of one that helps."""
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
    """What one rule has to say. Its texts are raw, and an empty line of evidence is dropped."""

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
