"""Describe a job, its pods and its output, from their manifests."""

from collections.abc import Iterable
from datetime import datetime, timezone

from torchrelay.client.progress import Progress, RankUsage, progress_of, ranks_of
from torchrelay.dialects.expansion import expand
from torchrelay.dialects.output import declared_variables
from torchrelay.dialects.registry import DIALECTS, outline, read_status
from torchrelay.model import pod as phases
from torchrelay.model import status as states
from torchrelay.model.job import MAIN_CONTAINER, Job, Replica, replica_name
from torchrelay.model.meta import Manifest, Record
from torchrelay.model.pod import Pod
from torchrelay.model.supervision import Supervision
from torchrelay.protocol.series import Points, parse_points
from torchrelay.protocol.variables import COMMIT_VARIABLE

BROKEN_REASON = "DamagedRecord"
"""Of the Failed condition with which a local job is listed when its files cannot be read."""
TENSORBOARD_PORT = 6006
FORWARDED_TENSORBOARD = f"http://localhost:{TENSORBOARD_PORT}"
"""The URL of a TensorBoard that only a port-forward reaches."""


class Instance(Record, frozen=True):
    """One of a job's pods."""

    name: str
    status: str
    """As kubectl shows it: `Running`, `Completed`, `Init:0/1`, `Terminating`, `ImagePullBackOff`."""
    chief: bool
    node: str
    node_ip: str
    ip: str
    gpus: int
    created_at: datetime | None
    age: float
    problems: tuple[str, ...]
    """What keeps it from running."""
    pod: Pod
    container: str = MAIN_CONTAINER
    """The one that commands mean by default."""
    trains: bool = True
    """False for KubeDL's AIMaster, and for a TrainJob's initializers."""

    @property
    def is_running(self) -> bool:
        status = self.pod.container(self.container)
        return bool(status and status.state.running)

    @property
    def is_well(self) -> bool:
        return self.pod.phase == phases.RUNNING and not (self.problems or self.pod.is_cut_off)

    @property
    def replica(self) -> str:
        """The name of the replica that it runs: its own, without the suffix that a replacement may have."""
        return _replica_name_of(self.pod)


class JobInfo(Record, frozen=True):
    """A job's state and its pods."""

    name: str
    namespace: str
    uid: str
    state: str
    """`Created`, `Running`, `Restarting`, `Suspended`, `Succeeded` or `Failed`."""
    message: str
    created_at: datetime | None
    finished_at: datetime | None
    age: float
    duration: float
    priority: str
    pod_names: tuple[str, ...]
    """The pods that the job asks for, in rank order, whether they exist or not."""
    requested_gpus: int
    instances: tuple[Instance, ...]
    manifest: Manifest
    queued: bool = False
    tensorboard: str = ""
    """Its URL, if the job has one. One on `localhost` works while `torchrelay tensorboard` runs."""
    hints: tuple[str, ...] = ()
    """What is known of why the job is stuck, beyond what its pods report."""
    supervised: bool = False
    supervision: Supervision | None = None
    """A supervised job's attempt, retries and last cause, once it has been seen."""
    ai_master_name: str = ""
    """The pod of a KubeDL job's AIMaster, if it asks for one. It has no rank."""
    output: str = ""
    """Its TORCHRELAY_OUTPUT, if it has one. Only `Client.get` fills this in."""
    deleted_as: str = ""
    """Of a deleted job: the name that finds it, which is `NAME~1` if one newer job has its name."""

    @property
    def succeeded(self) -> bool:
        return self.state == states.SUCCEEDED

    @property
    def finished(self) -> bool:
        return self.state in (states.SUCCEEDED, states.FAILED)

    @property
    def status(self) -> str:
        """Arena's word for the state. A job is `PENDING` until all of its pods have started."""
        conditions = self.manifest.get("status", {}).get("conditions") or ()
        if any(each.get("reason") == BROKEN_REASON for each in conditions):
            return "BROKEN"
        if (
            self.deleted_as
            and (failure := read_status(self.manifest).failure)
            and failure.reason == states.STOPPED
        ):
            return "UNKNOWN" if failure.message == states.UNKNOWN_END else "DELETED"
        if self.queued and not self.finished:
            return "QUEUING"
        # A supervised job is Running only while it trains, which an elastic one does with pods pending.
        waiting = not self.supervised and any(each.pod.phase == phases.PENDING for each in self.instances)
        if self.state == states.CREATED or (self.state == states.RUNNING and waiting):
            return "PENDING"
        return self.state.upper()

    @property
    def seems_well(self) -> bool:
        """Whether it has succeeded, or runs with no sign of a problem. If so, a diagnosis is skipped."""
        if self.state != states.RUNNING:
            return self.succeeded
        if self.manifest["metadata"].get("deletionTimestamp"):
            return False
        if self.supervision:
            attempt = self.supervision.attempt
            runs = attempt and not (
                attempt.stalled_since or attempt.paused_ranks or attempt.stopped_at or attempt.ended_at
            )
            return bool(runs and not (self.supervision.save_failure or self.supervision.slowness))
        pods = [each for each in self.instances if not each.pod.ended]
        is_whole = {each.replica for each in self.instances if not each.pod.metadata.deleting} >= {
            *self.pod_names
        }
        return bool(is_whole and pods) and all(each.is_well for each in pods)

    @property
    def command(self) -> tuple[str, ...]:
        """The words of the chief's command."""
        job = outline(self.manifest)
        container = job.chief.role.main_container if job.roles and job.size else {}
        return tuple(expand(word, {}) for word in (*container.get("command", ()), *container.get("args", ())))

    @property
    def commit(self) -> str:
        """The git commit of its code, with `-dirty` if a tracked file differed. Empty if it is unknown."""
        job = outline(self.manifest)
        return job.status.code_commit or declared_variables(job).get(COMMIT_VARIABLE, "")

    @property
    def restarts(self) -> int:
        """A supervised job's attempts after the first, or a plain job's restarts of containers and pods."""
        if self.supervision:
            return self.supervision.attempt.number - 1 if self.supervision.attempt else 0
        in_place = sum(each.restart_count for instance in self.instances for each in instance.pod.containers)
        return in_place + read_status(self.manifest).retries.pod_failures

    @property
    def progress(self) -> Progress | None:
        """A supervised job's step, speed, time left and latest logged numbers, once it has reported any."""
        return progress_of(self.supervision, self.state) if self.supervision else None

    @property
    def series(self) -> dict[str, Points]:
        """Each number that the script has logged, as downsampled pairs of a step and a value."""
        stored = self.supervision and self.supervision.progress
        return {name: parse_points(text) for name, text in stored.series.items()} if stored else {}

    @property
    def throughput(self) -> Points:
        """Its steps a second, in the same form."""
        stored = self.supervision and self.supervision.progress
        return parse_points(stored.throughput) if stored else []

    @property
    def ranks(self) -> tuple[RankUsage, ...]:
        """How each rank spends a step and uses its GPU. Beyond 512, the slowest of each run of ranks."""
        return ranks_of(self.supervision, (each.pod for each in self.instances)) if self.supervision else ()

    @property
    def allocated_gpus(self) -> int:
        return sum(each.gpus for each in self.instances if each.node and not each.pod.ended)

    @property
    def chief_name(self) -> str:
        return self.pod_names[0] if self.pod_names else ""

    @property
    def chief(self) -> Instance | None:
        return next((each for each in self.instances if each.chief), None)


def describe_all(manifests: Iterable[Manifest], pods: Iterable[Pod]) -> list[JobInfo]:
    """Describe each job with the pods that it owns."""
    by_owner: dict[str, list[Pod]] = {}
    for pod in pods:
        if owner := pod.metadata.controller:
            by_owner.setdefault(owner.uid, []).append(pod)
    now = datetime.now(timezone.utc)
    return [_describe(each, by_owner.get(each["metadata"]["uid"], []), now) for each in manifests]


def unmatched_selectors(job: JobInfo) -> list[dict[str, str]]:
    """Return the node selectors of the roles that have an unschedulable pod."""
    stuck = {each.replica for each in job.instances if not each.node and each.problems}
    roles = {each.role.name: each.role for each in _replicas(outline(job.manifest)) if each.name in stuck}
    return [role.pod_spec["nodeSelector"] for role in roles.values() if role.pod_spec.get("nodeSelector")]


def _describe(manifest: Manifest, pods: list[Pod], now: datetime) -> JobInfo:
    """Describe a stored job, even one whose spec is invalid. `pods` are those that it owns."""
    job = outline(manifest, for_listing=True)
    dialect = DIALECTS[job.api_version]
    metadata, status = job.metadata, job.status
    replicas = {replica.name: replica for replica in _replicas(job)}
    ranks = {name: position for position, name in enumerate(replicas)}
    tensorboards = [pod for pod in pods if dialect.is_tensorboard(pod)]
    ranked = sorted(
        (pod for pod in pods if pod not in tensorboards),
        key=lambda pod: (ranks.get(_replica_name_of(pod), len(ranks)), pod.metadata.deleting, pod.name),
    )
    return JobInfo(
        name=metadata.name,
        namespace=metadata.namespace,
        uid=metadata.uid,
        state=status.state,
        message=status.current.message if status.current else "",
        created_at=metadata.creation_timestamp,
        finished_at=status.finished_at,
        age=_seconds_between(metadata.creation_timestamp, now),
        duration=_seconds_between(status.start_time, status.finished_at or now),
        priority=job.chief.role.pod_spec.get("priorityClassName", "") if job.roles else "",
        pod_names=tuple(name for name, each in replicas.items() if each.role.name in job.roles),
        requested_gpus=job.gpus + (job.ai_master.gpus if job.ai_master else 0),
        instances=tuple(_instance(job, pod, replicas.get(_replica_name_of(pod)), now) for pod in ranked),
        manifest=manifest,
        queued=status.state == "Queuing" or job.queued,
        supervised=job.supervised,
        supervision=status.supervision,
        ai_master_name=replica_name(job.name, job.ai_master.name, 0) if job.ai_master else "",
        tensorboard=FORWARDED_TENSORBOARD + dialect.tensorboard_path(job) if tensorboards else "",
    )


def _replicas(job: Job) -> list[Replica]:
    """Return the replicas in rank order, and then those that do not train."""
    replicas = [*job.replicas(), *job.auxiliary_replicas()]
    if job.ai_master and job.ai_master.pod_spec["containers"]:
        replicas.append(
            Replica(replica_name(job.name, job.ai_master.name, 0), job.ai_master, 0, job.size or 1)
        )
    return replicas


def _replica_name_of(pod: Pod) -> str:
    owner = pod.metadata.controller
    dialect = DIALECTS.get(owner.api_version) if owner else None
    return dialect.replica_name_of(pod) if dialect else pod.name


def pod_status(pod: Pod) -> str:
    """Return the pod's status as kubectl shows it."""
    if pod.metadata.deleting:
        return "Terminating"
    if pod.status.reason:
        return pod.status.reason
    steps = pod.status.init_container_statuses
    for done, container in enumerate(steps if pod.phase != phases.RUNNING else ()):
        waiting, ending = container.state.waiting, container.state.terminated
        if ending and not ending.exit_code:
            continue
        reason = ending.reason if ending else waiting.reason if waiting else ""
        return f"Init:{reason}" if reason not in ("", "PodInitializing") else f"Init:{done}/{len(steps)}"
    for container in pod.status.container_statuses:
        state = container.state.waiting or container.state.terminated
        if state and state.reason and not (state.reason == "Completed" and pod.phase != phases.SUCCEEDED):
            return state.reason
    return pod.phase


def _instance(job: Job, pod: Pod, replica: Replica | None, now: datetime) -> Instance:
    return Instance(
        name=pod.name,
        status=pod_status(pod),
        chief=replica is not None and replica.rank == 0,
        node=pod.spec.node_name,
        node_ip=pod.status.host_ip,
        ip=pod.status.pod_ip,
        gpus=replica.role.gpus if replica else 0,
        created_at=pod.metadata.creation_timestamp,
        age=_seconds_between(pod.metadata.creation_timestamp, now),
        problems=() if pod.ended else tuple(f"{reason}: {message}" for reason, message in pod.problems()),
        pod=pod,
        container=replica.role.main_container.get("name", MAIN_CONTAINER) if replica else pod.main_name,
        trains=replica is None or replica.role.name in job.roles,
    )


def _seconds_between(start: datetime | None, end: datetime) -> float:
    return max(0.0, (end - start).total_seconds()) if start else 0.0
