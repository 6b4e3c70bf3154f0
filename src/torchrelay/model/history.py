"""The part of a supervised job's status that tells where its time went, and what each attempt left."""

from datetime import datetime

from msgspec.structs import asdict

from torchrelay.model.meta import Record


class Cause(Record, frozen=True):
    """Why an attempt ended, or why none could start."""

    kind: str
    message: str
    attempt: int = 0
    rank: int | None = None
    pod: str = ""
    node: str = ""
    container: str = ""
    """The one that failed the pod."""
    exit_code: int | None = None
    signal: str = ""
    error: str = ""
    place: str = ""
    traceback: str = ""
    lost_steps: int = 0
    """Of a planned stop: the steps since the last checkpoint. The message says why they were not saved."""


class Times(Record, frozen=True):
    """Seconds by activity. The fields are in the order in which an attempt passes through them."""

    queued: float = 0
    """Too few of its pods had a node, or it was suspended."""
    unknown: float = 0
    """Nobody kept count: the job has no agents, or its operator was away or an older one."""
    starting: float = 0
    """From then to the end of the first step, at first and after a suspension."""
    restarting: float = 0
    """From the end of an attempt's work to the end of the next one's first step."""
    redone: float = 0
    """On steps that an earlier attempt had taken."""
    training: float = 0
    saving: float = 0
    """The training waited for a checkpoint."""
    hung: float = 0
    """From the last progress until a hang or a lost node was acted on."""

    def __add__(self, other: "Times") -> "Times":
        return Times(**{name: seconds + getattr(other, name) for name, seconds in self.items()})

    def __mul__(self, factor: float) -> "Times":
        return Times(**{name: seconds * factor for name, seconds in self.items()})

    def rounded(self) -> "Times":
        return Times(**{name: max(0, round(seconds, 3)) for name, seconds in self.items()})

    def items(self) -> list[tuple[str, float]]:
        return list(asdict(self).items())

    @property
    def total(self) -> float:
        return sum(seconds for _, seconds in self.items())


class Excerpt(Record, frozen=True):
    """A text that some ranks have in common."""

    ranks: str
    """As `0-3,7`."""
    text: str


class SaveFailure(Record, frozen=True):
    step: int
    reason: str = ""

    @property
    def message(self) -> str:
        return f"the save of step {self.step} failed{self.reason and f': {self.reason}'}"


class AttemptRecord(Record, frozen=True):
    """Its texts get shorter as it gets older."""

    number: int
    started_at: datetime
    pods: int
    world_size: int
    gpus: int = 0
    cold: bool = False
    seconds: Times = Times()
    """With the wait that came before it."""
    delayed_by: str = ""
    """Why pods last failed to start in that wait."""
    first_step: int | None = None
    """The one that it began from."""
    last_step: int | None = None
    saved_step: int | None = None
    save_failure: SaveFailure | None = None
    """Its last, even if a later save succeeded."""
    kept_files: tuple[str, ...] = ()
    """It started over: where the first few checkpoints that it would have destroyed are now."""
    optimizer_steps: int = 0
    """How many it took, if it reported no steps."""
    ended_at: datetime | None = None
    cause: Cause | None = None
    """None while it runs, and if it succeeded."""
    endings: tuple[Excerpt, ...] = ()
    """How ranks ended, in a few words. Those that the agent killed are left out."""
    stacks: tuple[Excerpt, ...] = ()
    """Where ranks were in a hang, outermost frame first."""
    tails: tuple[Excerpt, ...] = ()
    """The end of ranks' output, that of the rank at fault first."""


class Earlier(Record, frozen=True):
    """What has no record of its own any more."""

    attempts: int = 0
    causes: dict[str, int] = {}
    """How many attempts each kind ended."""
    seconds: Times = Times()
    gpu_seconds: Times = Times()


class History(Record, frozen=True):
    """`earlier`, `attempts` and `wait` account for all the time from the job's creation to `booked_until`."""

    booked_until: datetime
    attempts: tuple[AttemptRecord, ...] = ()
    earlier: Earlier = Earlier()
    activity: str = "queued"
    """The field of Times that the time since `booked_until` belongs to, as far as is known."""
    wait: Times = Times()
    """Booked since the last attempt. It will be the next one's."""
