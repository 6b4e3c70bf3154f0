"""`status.supervision.history`: where a supervised job's time went, and how each attempt ended.

The docstrings of status fields are also their descriptions in the CRD.
"""

from typing import Annotated, TypeAlias

from msgspec import Meta
from msgspec.structs import asdict

from torchrelay.model.meta import ExitCode, Int64, Record, Time


class Cause(Record, frozen=True):
    """Why an attempt ended, or why none could start."""

    kind: str
    """Such as Exception, Diverged, Signal, OutOfMemory, Hang, Evicted or NodeLost."""
    message: str
    """The cause, for people."""
    attempt: int = 0
    """The attempt that it ended."""
    rank: int | None = None
    """The rank at fault."""
    pod: str = ""
    """The pod at fault."""
    node: str = ""
    """That pod's node."""
    container: str = ""
    """The container that failed the pod."""
    exit_code: ExitCode | None = None
    """The exit code of the rank or container."""
    signal: str = ""
    """The signal that killed it."""
    error: str = ""
    """The exception that it raised."""
    place: str = ""
    """The file and line that raised the exception."""
    traceback: str = ""
    """The end of its traceback, stack or error output."""
    lost_steps: Int64 = 0
    """The steps that a planned stop did not save. The message says why."""


class ActivitySeconds(Record, frozen=True):
    """Seconds spent on each activity, in the order in which an attempt passes through them."""

    queued: float = 0
    """Too few pods were scheduled, or the job was suspended."""
    unknown: float = 0
    """Not measured: the job has no agents, or the operator was down or too old."""
    starting: float = 0
    """From scheduling to the end of the first step, at the start and after a suspension."""
    restarting: float = 0
    """From the end of an attempt's work to the end of the next one's first step."""
    redone: float = 0
    """Repeating steps that an earlier attempt had taken."""
    training: float = 0
    saving: float = 0
    """Training was blocked by a checkpoint."""
    hung: float = 0
    """From the last progress until a hang or a lost node was acted on."""

    def __add__(self, other: "ActivitySeconds") -> "ActivitySeconds":
        return ActivitySeconds(**{name: seconds + getattr(other, name) for name, seconds in self.items()})

    def __mul__(self, factor: float) -> "ActivitySeconds":
        return ActivitySeconds(**{name: seconds * factor for name, seconds in self.items()})

    def rounded(self) -> "ActivitySeconds":
        return ActivitySeconds(**{name: max(0, round(seconds, 3)) for name, seconds in self.items()})

    def items(self) -> list[tuple[str, float]]:
        return list(asdict(self).items())

    @property
    def total(self) -> float:
        return sum(seconds for _, seconds in self.items())


Seconds: TypeAlias = Annotated[
    ActivitySeconds, Meta(extra_json_schema={"additionalProperties": {"type": "number"}})
]
"""`ActivitySeconds` as a status field. The CRD declares it as a map."""
Activity: TypeAlias = Annotated[
    str, Meta(extra_json_schema={"enum": list(ActivitySeconds.__struct_fields__)})
]


class Excerpt(Record, frozen=True):
    """A text that some ranks have in common."""

    ranks: str
    """The ranks, such as 0-3,7."""
    text: str
    """The text."""


class SaveFailure(Record, frozen=True):
    """A checkpoint that could not be saved."""

    step: Int64
    """The checkpoint's step."""
    reason: str = ""
    """The error that the rank reported."""

    @property
    def message(self) -> str:
        return f"the save of step {self.step} failed{self.reason and f': {self.reason}'}"


class AttemptRecord(Record, frozen=True):
    """One attempt. Its texts are truncated as it gets older."""

    number: int
    """The attempt's number, from 1."""
    started_at: Time
    """When it was assigned."""
    pods: int
    """How many pods it had."""
    world_size: int
    """How many ranks it had."""
    gpus: int = 0
    """How many GPUs its pods held."""
    cold: bool = False
    """Whether its ranks started cold, without the fork server."""
    seconds: Seconds = ActivitySeconds()
    """Its seconds by activity, including the wait before it."""
    delayed_by: str = ""
    """Why pods last failed to start in that wait."""
    first_step: Int64 | None = None
    """The step that it began from."""
    last_step: Int64 | None = None
    """The highest step that it reported."""
    saved_step: Int64 | None = None
    """The step of its last checkpoint."""
    from_snapshot: bool = False
    """Whether it resumed from a snapshot in memory, and not from storage."""
    save_failure: SaveFailure | None = None
    """Its last failed save, even if a later one succeeded."""
    kept_files: tuple[str, ...] = ()
    """If it started over, where the first few checkpoints that it would have overwritten were kept."""
    optimizer_steps: Int64 = 0
    """How many optimizer steps it took, if it reported no steps."""
    ended_at: Time | None = None
    """When it ended."""
    cause: Cause | None = None
    """Why it ended. Absent while it runs, and if it succeeded."""
    endings: tuple[Excerpt, ...] = ()
    """How its ranks exited. Those that the agent killed are left out."""
    stacks: tuple[Excerpt, ...] = ()
    """The ranks' stacks in a hang, outermost frame first."""
    tails: tuple[Excerpt, ...] = ()
    """The end of the ranks' output, that of the rank at fault first."""


class CompactedTotals(Record, frozen=True):
    """The totals of older attempts, whose records have been dropped."""

    attempts: int = 0
    """How many attempts there were."""
    causes: dict[str, int] = {}
    """How many of them each kind of cause ended."""
    seconds: Seconds = ActivitySeconds()
    """Their seconds by activity."""
    gpu_seconds: Seconds = ActivitySeconds()
    """Their GPU-seconds by activity."""


class History(Record, frozen=True):
    """Where the job's time went. 'torchrelay history' shows it."""

    booked_until: Time
    """earlier, attempts and wait account for all time from the job's creation until then."""
    attempts: tuple[AttemptRecord, ...] = ()
    """The most recent attempts, oldest first."""
    earlier: CompactedTotals = CompactedTotals()
    activity: Activity = "queued"
    """What the job has been doing since bookedUntil. Default: queued."""
    wait: Seconds = ActivitySeconds()
    """The seconds by activity since the last attempt. They will count towards the next one."""
