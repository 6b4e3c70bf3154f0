"""The messages between an agent and the coordinator: one JSON object a line.

An agent opens with a Hello. From then on it sends its whole Report, at each change and as a heartbeat, and
the coordinator answers each with its whole Order. Both are states and not events, so a repeat does no harm
and a new connection makes up for all that was lost. Unknown fields are ignored, and a new field has a
default: that is how a newer coordinator serves older agents.
"""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta
from typing import Any, NamedTuple, Sequence

VERSION = 2
MAX_HELLO_BYTES = 2048
MAX_REPORT_BYTES = 256 * 1024
MAX_KEPT_FILES = 4
_BANNER_SECONDS = 1

# `vars` and not `asdict`, whose deep copy costs several times the encoding.
_ENCODER = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, check_circular=False, default=vars)


@dataclass(frozen=True)
class Hello:
    """An agent's first message on a connection, which authenticates it."""

    version: int
    job_uid: str
    pod_uid: str
    token: str


@dataclass(frozen=True)
class RankExit:
    """A rank that has exited, or has raised an exception and may still be tearing down."""

    rank: int
    exit_code: int | None = None
    signal: str = ""
    """Such as `SIGSEGV`. Never one that the agent sent."""
    out_of_memory: bool = False
    """The kernel OOM-killed a process in this container during the attempt."""
    error: str = ""
    """The exception's type and text."""
    place: str = ""
    """The file and line that raised it."""
    traceback: str = ""
    """The end of its traceback. With no exception, of what it wrote to stderr."""
    after_stop: bool = False
    """It came after the agent had signalled the rank, and so may be an answer to that."""
    error_type: str = ""
    """The exception's module and qualified name, such as `builtins.ValueError`."""
    reason: str = ""
    """Of a failure: one of the codes in `failures`. Older agents send none."""
    detail: str = ""
    """The line that explains the failure, if `error` does not hold it: a C++ exception's, for one."""


@dataclass(frozen=True)
class RankProgress:
    """One rank's progress."""

    rank: int
    step: int | None = None
    """The last step that it has reported."""
    optimizer_steps: int = 0


@dataclass(frozen=True)
class StepProfile:
    """How a rank spends a typical recent step, in seconds."""

    rank: int
    steps: int
    """How many steps it is drawn from, at most."""
    data: float
    compute: float
    waiting: float
    gc: float
    between: float = 0
    """The part of `compute` that comes before the step's first batch or forward pass, as logging does."""
    error: float = 0
    """The standard error of `work`."""
    median_waiting: float = 0
    """Unlike `waiting`, which is a mean, it leaves out the waits for another rank's evaluations and saves."""

    @property
    def work(self) -> float:
        """All but the wait for its peers."""
        return self.data + self.compute + self.gc


@dataclass(frozen=True)
class GpuUse:
    """The state of a rank's GPU."""

    rank: int
    index: int
    used_mib: int
    total_mib: int
    percent: int | None = None
    """The share of the last second or so in which a kernel ran."""


@dataclass(frozen=True)
class Series:
    """What the attempt has logged under one name, as `series.format_points` gives it."""

    name: str
    points: str


@dataclass(frozen=True)
class Stack:
    """A running rank's stack trace and collectives."""

    rank: int
    frames: list[str] = field(default_factory=list)
    """The main thread's, innermost first, each as `FILE:LINE in FUNCTION`."""
    problem: str = ""
    """Why there are no frames: STOPPED, UNANSWERED or UNWATCHED."""
    text: str = ""
    """All threads, as faulthandler wrote them. Only for `stacks` and the log: a Report leaves it out."""
    progress: RankProgress | None = None
    collectives: dict[str, int] = field(default_factory=dict)
    """How many it has started in each of its process groups, by name. Empty if that is unknown."""
    in_flight: bool | None = None
    """Whether one of them has not finished. None if that is unknown."""


STOPPED = "is stopped by a signal or a debugger"
UNANSWERED = "does not answer"
UNWATCHED = "is not a Python process that can be asked"


@dataclass(frozen=True)
class Tail:
    """The end of what a rank has written in this attempt, on both streams."""

    rank: int
    text: str


@dataclass(frozen=True)
class Progress:
    """The part of a Report that changes all the time. Times are seconds since this pod began the attempt."""

    elapsed: float = 0
    output_at: float | None = None
    """The last output of any rank, on either stream."""
    printed_at: float | None = None
    """The same for stdout alone, where no traceback goes."""
    stepped_at: float | None = None
    """The last change of a reported step or phase; in a script that reports none, its last optimizer step."""
    has_stepped: bool = False
    """A step was finished in this attempt. Reporting the one that it resumes from is not that."""
    ended_at: float | None = None
    """The first exit of a rank with a code other than 0."""
    step: int | None = None
    """The highest step that a rank has reported."""
    saved_step: int | None = None
    saved_place: str = ""
    """The path or URL of that checkpoint."""
    saved_at: float | None = None
    failed_save_step: int | None = None
    """The highest step beyond `saved_step` whose save a rank has reported as failed."""
    failed_save_reason: str = ""
    phase: str = ""
    phase_limit: float = 0
    """How long the phase may go without progress. 0 if it declared no limit."""
    began_at: float | None = None
    """When start-up was over: the end of its first reported step, or else of its first optimizer step."""
    first_step: int | None = None
    optimizer_steps: int = 0
    training_since: float | None = None
    """The Unix time of its first optimizer step, by this pod's clock: it is compared with files' times."""
    saving_seconds: float = 0
    """Spent in `save` phases that have ended."""
    redone_seconds: float = 0
    """Spent on the way to the assignment's `step_to_beat`, saves aside."""
    longest_pause: float = 0
    """Between two signs of progress, start-up aside. As coarse as the heartbeat."""
    finished_at: float | None = None
    """When the last of its ranks ended."""
    tails: list[Tail] = field(default_factory=list)
    ranks: list[RankProgress] = field(default_factory=list)
    """Older agents send only the highest steps of the pod."""
    collective_timeout: float = 0
    """The shortest timeout of its ranks' default process group. 0 if that is unknown."""
    largest_rank: int | None = None
    """The running rank that has the pod's largest process."""
    largest_bytes: int = 0
    """That process's anonymous memory."""
    snapshot_step: int | None = None
    """The step of the newest snapshot in memory that all of the job's ranks are known to have."""
    from_snapshot: bool = False
    """Whether the ranks resumed from a snapshot."""
    total_steps: int | None = None
    steps_per_second: float | None = None
    series: list[Series] = field(default_factory=list)
    """Only the pods of the job's first and last rank have any."""
    profiles: list[StepProfile] = field(default_factory=list)
    gpus: list[GpuUse] = field(default_factory=list)

    @property
    def has_printed(self) -> bool:
        """Whether it has printed more than a banner, which a script would print in a crash loop too."""
        return (self.printed_at or 0) > _BANNER_SECONDS


@dataclass(frozen=True)
class Report:
    """An agent's whole state."""

    ready: bool = False
    """It could start ranks now: its fork server is ready, or it has fallen back to cold starts."""
    ranks: int = 1
    """How many it runs in an attempt. Final once it is ready."""
    port: int = 0
    """Kept free for the store of the next attempt, should this pod hold rank 0. No attempt has had it."""
    cold_reason: str = ""
    """Why ranks start cold, if they do."""
    leaving: bool = False
    """It got SIGTERM, passes that on, and exits when its ranks have."""
    attempt: int = 0
    """The newest attempt that it has had an order about. All that follows is about that one."""
    running: bool = False
    """Some process of the attempt is left."""
    stopped: bool = False
    """It signalled a rank of the attempt, or never started them."""
    endings: list[RankExit] = field(default_factory=list)
    """Ranks that died of the agent's own signal are left out."""
    stacks: list[Stack] | None = None
    """One for each rank that has not exited, for as long as the order asks for them."""
    ungrouped_ranks: list[int] = field(default_factory=list)
    """Ranks of a many-rank attempt that took optimizer steps with no process group."""
    kept_files: list[str] = field(default_factory=list)
    """The attempt has started over: where the first few checkpoints that it would have destroyed are now."""
    paused_ranks: list[int] = field(default_factory=list)
    """Ranks that wait for a debugger or are in one."""
    unreachable_nodes: list[str] = field(default_factory=list)
    """Those of `Assignment.probed_pods` that have stopped answering."""
    is_copying_results: bool = False
    """Its ranks have exited. After a success the attempt counts as running meanwhile."""
    results_problem: str = ""
    """Why the files of its working directory are not in the job's output."""
    status_digest: str | None = None
    """That of the last `Order.status` that it got. None if it writes no record."""
    progress: Progress = field(default_factory=Progress)


@dataclass(frozen=True)
class Assignment:
    """A pod's ranks and rendezvous address in an attempt."""

    first_rank: int
    world_size: int
    pod_rank: int
    pods: int
    master_host: str
    master_port: int
    max_restarts: int = 0
    reason: str = ""
    """Why the attempt before it ended, for the log."""
    step_to_beat: int | None = None
    """The highest step of the attempts before it."""
    created_at: float = 0
    """The job's creation, as a Unix time."""
    training_since: float | None = None
    """The Unix time of the job's first optimizer step."""
    reported_saves: bool = False
    """Some attempt has reported a save."""
    takes_snapshots: bool = False
    """Whether the ranks may keep snapshots in the pod's memory."""
    discard_snapshots: str = ""
    """Why those of earlier attempts are not to be resumed from."""
    has_unsaved_snapshot: bool = False
    """Whether storage lacks the snapshot to resume from. SIGTERM then waits until the ranks can save it."""
    stops_at_once: bool = False
    """Whether the ranks are to resume, save and exit, as after SIGTERM."""
    node: str = ""
    """The name of the pod's node."""
    probed_pods: dict[str, str] = field(default_factory=dict)
    """The addresses that the agent is to probe, by node."""


@dataclass(frozen=True)
class Order:
    """With an assignment: run `attempt`, unless it was begun or stopped before. With none: stop it.

    Either way, what is left of an older attempt is killed. An order about an older attempt is ignored.
    """

    attempt: int = 0
    assignment: Assignment | None = None
    grace_seconds: float = 0
    """For a stop: SIGTERM now and SIGKILL after this long. A later order can only bring that forward."""
    snapshot_suffices: bool = False
    """For a stop: the next attempt can start at once from a snapshot, so the ranks need not end on a save."""
    dump_stacks: bool = False
    linger_seconds: float = 0
    """How long after its own SIGTERM the agent may let the ranks train on, waiting for a stop."""
    exit_code: int | None = None
    """Once nothing runs, the agent is to exit with this."""
    heartbeat_seconds: float = 1
    warning: str = ""
    """A line for the log. The agent writes each one once."""
    status: str = ""
    """The job's status as JSON, for its record. One agent gets it, until it reports its digest."""


def status_digest(status: str) -> str:
    return f"{len(status)}-{zlib.crc32(status.encode()):x}"


def started_over(kept_files: Sequence[str]) -> str:
    """Return the message about `Report.kept_files` for the log, the event, `why` and `history`."""
    return f"started over instead of resuming; what was saved before is kept in {', '.join(kept_files)}"


def encode(message: Hello | Report | Order) -> bytes:
    """Return a message as a line of JSON. Bytes of a file's name that are not text are replaced."""
    return _ENCODER.encode(message).encode(errors="replace") + b"\n"


def decode_order(line: bytes) -> Order:
    """Decode an order, for the agent. The coordinator has a decoder of its own, which checks types."""
    known = _known(Order, json.loads(line))
    if known.get("assignment"):
        known["assignment"] = Assignment(**_known(Assignment, known["assignment"]))
    return Order(**known)


def _known(kind: Any, given: dict[str, Any]) -> dict[str, Any]:
    return {each.name: given[each.name] for each in fields(kind) if each.name in given}


class LastReport(NamedTuple):
    """An agent's last report and when it arrived, as the coordinator gives it to the planner."""

    report: Report
    heard_at: datetime
    connected: bool = True

    def moment(self, seconds: float) -> datetime:
        """Convert a time in the report, which counts from the attempt's start, to the coordinator's clock."""
        return self.heard_at - timedelta(seconds=self.report.progress.elapsed - seconds)


def last_advance(members: Sequence[LastReport]) -> datetime:
    """Return when an attempt last took a step, or started. Output counts too, unless a rank reports steps."""
    counts_output = all(each.report.progress.step is None for each in members)

    def moment(contact: LastReport) -> datetime:
        progress = contact.report.progress
        latest = max(progress.stepped_at or 0, (progress.output_at or 0) if counts_output else 0)
        return contact.moment(latest)

    return max(map(moment, members))
