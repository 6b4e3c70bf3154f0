"""The records of a local job. Clients write the submission, and its supervisor writes the state."""

from datetime import datetime

from torchrelay.model.meta import Files, Manifest, Record
from torchrelay.model.pod import Pod
from torchrelay.model.status import Event, JobStatus

FORMAT = 1


class Versioned(Record, frozen=True):
    format: int


class Caller(Record, frozen=True):
    """The program that submitted the job.

    Its environment may hold secrets, so it is inherited, never stored.
    """

    folder: str
    python: str
    gpus: tuple[str, ...] = ()


class StopRequest(Record, frozen=True):
    cause: str
    at_once: bool = False


class Submission(Versioned, frozen=True):
    manifest: Manifest
    caller: Caller
    files: Files = {}
    stop: StopRequest | None = None
    output: str = ""
    """A directory or a URL."""
    evicted: tuple[str, ...] = ()
    """The UIDs of the pods that are to leave."""


class LoggedEvent(Record, frozen=True):
    time: datetime
    event: Event


class ExecEnvironment(Record, frozen=True):
    """The directory of a pod's training container, and the variables that it has beyond the caller's."""

    folder: str
    env: dict[str, str]


class StoredState(Versioned, frozen=True):
    status: JobStatus = JobStatus()
    pods: tuple[Pod, ...] = ()
    events: tuple[LoggedEvent, ...] = ()
    shells: dict[str, ExecEnvironment] = {}
    tensorboard_url: str = ""
    supervisor_pid: int | None = None
