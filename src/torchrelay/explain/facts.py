"""`Facts`, the input of `why`. Any part but the job and its pods may be missing."""

from datetime import datetime

from torchrelay.dialects.registry import DIALECTS
from torchrelay.model.job import Job, Role
from torchrelay.model.meta import Manifest, Record
from torchrelay.model.pod import Pod, PodCondition, Terminated
from torchrelay.model.supervision import Attempt, Supervision
from torchrelay.model.units import short_duration


class ObservedEvent(Record, frozen=True):
    """A Kubernetes event."""

    reason: str
    message: str
    time: datetime
    is_warning: bool = True


class Taint(Record, frozen=True):
    key: str
    effect: str
    value: str = ""


class ObservedNode(Record, frozen=True):
    name: str
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    allocatable: dict[str, str] = {}
    is_ready: bool = True


class Quota(Record, frozen=True):
    name: str
    hard: dict[str, str]
    used: dict[str, str]


class QueueEntry(Record, frozen=True):
    """A PodGroup, or Kueue's Workload."""

    resource: str
    """Its resource name, for kubectl."""
    name: str
    queue: str = ""
    fewest: int = 0
    phase: str = ""
    is_active: bool = True
    """False for a Workload that has been taken out of its queue."""
    conditions: tuple[PodCondition, ...] = ()


class OperatorLease(Record, frozen=True):
    """The operator's leader election Lease."""

    namespace: str
    renewed_at: datetime


class LogTail(Record, frozen=True):
    """The end of one container's log. While an attempt runs, earlier attempts' output is left out."""

    container: str = ""
    text: str = ""
    written_at: datetime | None = None


class ObservedProgress(Record, frozen=True):
    """One rank's current progress."""

    rank: int
    step: int | None = None
    optimizer_steps: int = 0
    phase: str = ""
    saved_step: int | None = None
    snapshot_step: int | None = None
    quiet_seconds: float | None = None


class ObservedStack(Record, frozen=True):
    """One rank's current stack."""

    rank: int
    pod: str = ""
    node: str = ""
    frames: tuple[str, ...] = ()
    """Innermost first."""
    problem: str = ""


class Facts(Record, frozen=True):
    job: Job
    now: datetime
    pods: tuple[Pod, ...] = ()
    """The pods in rank order, except those that are being deleted."""
    leaving: tuple[Pod, ...] = ()
    """The pods that are being deleted."""
    local: bool = False
    full_disk: str = ""
    """A local job's state directory, if its disk is full."""
    gpu_wait: str = ""
    """Why a local job waits for GPUs."""
    invalid: str = ""
    """The problem with the job's spec, if any. `job` is then only an outline."""
    manager: str = ""
    """The controller that runs it, if that is not ours."""
    is_about_to_fail: bool = False
    """Whether an unsupervised job's pods have failed it, and its status does not yet say so."""

    suspect: Pod | None = None
    """The one pod whose manifest, log and events were read."""
    suspect_manifest: Manifest = {}
    log: LogTail = LogTail()
    pod_events: tuple[ObservedEvent, ...] = ()
    """Oldest first, as are the job's."""
    job_events: tuple[ObservedEvent, ...] = ()

    nodes: tuple[ObservedNode, ...] | None = None
    """The nodes that match the suspect's selector, and perhaps others; or the one that it is on."""
    quotas: tuple[Quota, ...] = ()
    gangs: tuple[QueueEntry, ...] = ()
    workload: QueueEntry | None = None
    lease: OperatorLease | None = None
    ranks: tuple[ObservedProgress, ...] | None = None
    """The progress of one pod's ranks. None if its agent did not answer."""
    stacks: tuple[ObservedStack, ...] = ()
    straggler: ObservedStack | None = None
    """The rank that the others wait for."""
    unread: tuple[str, ...] = ()
    """What could not be read, such as `nodes`."""

    @property
    def state(self) -> Supervision:
        return self.job.status.supervision_state

    @property
    def live_attempt(self) -> Attempt | None:
        """Return the attempt that is running and has not been told to stop, if any."""
        attempt = self.state.attempt
        return attempt if attempt and not (attempt.stopped_at or attempt.ended_at) else None

    @property
    def step(self) -> int | None:
        steps = [each.step for each in self.ranks or () if each.step is not None]
        return max(steps, default=self.state.step)

    @property
    def saved_step(self) -> int | None:
        steps = [each.saved_step for each in self.ranks or () if each.saved_step is not None]
        return max(steps, default=self.state.saved_step)

    @property
    def quiet_seconds(self) -> float | None:
        """Return the seconds since the last step of any rank that was asked."""
        return min(
            (each.quiet_seconds for each in self.ranks or () if each.quiet_seconds is not None), default=None
        )

    @property
    def lacking_roles(self) -> list[Role]:
        """Return the role of each pod that should exist and does not."""
        present = set(map(DIALECTS[self.job.api_version].replica_name_of, self.pods))
        done = {name: self.job.status.succeeded_indexes(name) for name in self.job.roles}
        lacking = [
            each.role
            for each in self.job.replicas()
            if each.name not in present and each.number not in done[each.role.name]
        ]
        # A scale-down keeps the pods that train, whatever their numbers.
        surplus = present - {each.name for each in self.job.replicas()} if self.job.supervised else ()
        return lacking[: max(0, len(lacking) - len(surplus))]

    @property
    def spec(self) -> Manifest:
        """Return the suspect's pod spec as admitted, or else its template's."""
        if spec := self.suspect_manifest.get("spec"):
            return dict(spec)
        name = DIALECTS[self.job.api_version].replica_name_of(self.suspect) if self.suspect else ""
        roles = (each.role for each in self.job.replicas() if each.name == name or not name)
        return next((role.pod_spec for role in roles), {})

    @property
    def main_name(self) -> str:
        """The name of the main container in `spec`."""
        names = (each.main_name for each in ([self.suspect] if self.suspect else self.job.roles.values()))
        return next(names, "")

    def container_spec(self, name: str) -> Manifest:
        containers = (*self.spec.get("containers", ()), *self.spec.get("initContainers", ()))
        return next((each for each in containers if each.get("name") == name), {})

    def last_exit(self, name: str) -> Terminated | None:
        """Return how one of the suspect's containers last exited, even if it has restarted since."""
        if ending := self.suspect and self.suspect.exit_of(name):
            return ending
        status = self.suspect_manifest.get("status", {})
        for each in (*status.get("containerStatuses", ()), *status.get("initContainerStatuses", ())):
            if each["name"] == name and (last := each.get("lastState", {}).get("terminated")):
                return Terminated(exit_code=last.get("exitCode", 0), reason=last.get("reason", ""))
        return None

    def seconds_since(self, moment: datetime | None) -> float:
        return max(0.0, (self.now - moment).total_seconds()) if moment else 0.0

    def ago(self, moment: datetime | None) -> str:
        return short_duration(self.seconds_since(moment))

    def command(self, verb: str, *flags: str) -> tuple[str, ...]:
        """Return a torchrelay command for this job."""
        return "torchrelay", verb, self.job.name, *flags

    def kubectl(self, *words: str) -> tuple[str, ...]:
        """Return a kubectl command in the job's namespace."""
        return "kubectl", *words, "-n", self.job.namespace


def latest(events: tuple[ObservedEvent, ...], *reasons: str) -> ObservedEvent | None:
    """Return the newest event with one of these reasons, if any."""
    return next((each for each in reversed(events) if each.reason in reasons), None)
