"""Run one local job: plan, record, act, and wait for the next change."""

import asyncio
import os
import signal
import socket
import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from functools import partial

from msgspec.structs import replace

from torchrelay import plan
from torchrelay.coordinator import Coordinator, new_credential
from torchrelay.dialects import registry
from torchrelay.local.gpu_queue import POLL_SECONDS, GpuQueue
from torchrelay.local.host_resources import Volumes, prepare_directories, reserve_port
from torchrelay.local.launch import process_specs, with_runtime
from torchrelay.local.pod import LocalPod, TensorBoard
from torchrelay.local.store import disk, logs
from torchrelay.local.store.jobs import (
    ExecEnvironment,
    JobDirectory,
    LoggedEvent,
    StopRequest,
    Submission,
    stop_requests,
)
from torchrelay.model.job import QUEUE_ANNOTATION, Job, Replica
from torchrelay.model.pod import Deployment
from torchrelay.model.status import Event
from torchrelay.plan.local import (
    MAX_PROCESSES,
    GpuClaim,
    gpus_of,
    gpus_wanted,
    gpus_wanted_now,
    grant_gpus,
    has_gpus,
)
from torchrelay.plan.render import render_pod
from torchrelay.plan.render.common import LOOPBACK

_KEPT_EVENTS = 200
_WRITE_RETRY_SECONDS = 1.0
_RANK_BYTES = 32 << 10
"""Room for the small files that an agent makes for each rank of an attempt."""


async def supervise(job_dir: JobDirectory, lock: int, lifeline: int | None) -> None:
    """Run the job until none of its processes is left. If `lifeline` closes, its `run` command has died."""
    loop = asyncio.get_running_loop()
    # Opened before the submission is read, so that no change is missed; for writing too, so it never ends.
    wakeup_pipe = os.open(job_dir.wakeup_pipe, os.O_RDWR | os.O_NONBLOCK)
    with (
        reserve_port() as store_port,
        reserve_port() as rendezvous_port,
        socket.create_server((LOOPBACK, 0), backlog=MAX_PROCESSES) as listener,
        Volumes(job_dir) as volumes,
    ):
        ports = (store_port.getsockname()[1], rendezvous_port.getsockname()[1])
        config = plan.PlannerConfig(ports, plan.CoordinatorAddress(LOOPBACK, listener.getsockname()[1]))
        coordinator = Coordinator(listener)
        supervisor = JobSupervisor(job_dir, lock, config, volumes, coordinator)

        def on_wakeup() -> None:
            for request in stop_requests(os.read(wakeup_pipe, 1 << 16)):
                supervisor.stop(request.cause, at_once=request.at_once)
            supervisor.changed.set()

        def lose_lifeline(lifeline: int) -> None:
            loop.remove_reader(lifeline)
            supervisor.stop("the command that ran it has ended")

        loop.add_reader(wakeup_pipe, on_wakeup)
        if lifeline is not None:
            loop.add_reader(lifeline, lose_lifeline, lifeline)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, supervisor.stop, f"its supervisor got {number.name}")
        listening = asyncio.create_task(coordinator.run())
        await supervisor.run()
        listening.cancel()
    job_dir.reserve.remove()


class JobSupervisor:
    def __init__(
        self,
        job_dir: JobDirectory,
        lock: int,
        config: plan.PlannerConfig,
        volumes: Volumes,
        coordinator: Coordinator,
    ) -> None:
        self.changed = asyncio.Event()
        self._job_dir = job_dir
        self._lock = lock
        self._config = config
        self._volumes = volumes
        self._coordinator = coordinator
        self._credential = ""
        self._tensorboard: TensorBoard | None = None
        self._shells: dict[str, ExecEnvironment] = {}
        self._stored = job_dir.state()
        self._status = self._stored.status
        self._events: dict[Event, datetime] = {}
        self._pods: dict[str, LocalPod] = {}
        self._pods_made = Counter[str]()
        self._stop: StopRequest | None = None
        self._is_recorded = True
        self._attempt = 0
        self._gpu_queue = GpuQueue(job_dir)
        self._gpus: tuple[str, ...] = ()
        self._gpus_by_pod: dict[str, Sequence[str]] = {}
        self._gpu_wait = ""

    def stop(self, cause: str, *, at_once: bool = False) -> None:
        if at_once or not self._stop:
            self._stop = StopRequest(cause=cause, at_once=at_once)
        self.changed.set()

    async def run(self) -> None:
        # One file descriptor is kept back, so that a failure can be recorded when pods have used the rest.
        spare = os.open(os.devnull, os.O_RDONLY)
        while True:
            self.changed.clear()
            os.close(spare)
            wake_at = self._step(datetime.now(timezone.utc))
            spare = os.open(os.devnull, os.O_RDONLY)
            # A result waits for room on the disk, but a stop does not: `delete` may be what makes the room.
            is_over = self._stored.status.finished or (self._stop and not self._has_processes)
            if is_over and not self._tensorboard and not self.changed.is_set():
                return
            timeout = (wake_at - datetime.now(timezone.utc)).total_seconds() if wake_at else None
            if not self._is_recorded:
                timeout = _WRITE_RETRY_SECONDS if timeout is None else min(timeout, _WRITE_RETRY_SECONDS)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.changed.wait(), timeout)

    @property
    def _has_processes(self) -> bool:
        return any(pod.alive for pod in self._pods.values())

    def _step(self, now: datetime) -> datetime | None:
        submission = self._job_dir.submission()
        self._pods = {name: pod for name, pod in self._pods.items() if not pod.gone}
        if self._tensorboard and self._tensorboard.gone:  # Until then, one that cannot start is not retried.
            self._tensorboard = None
        job = replace(registry.to_job(submission.manifest), status=self._status)
        if submission.stop and not (self._stop and self._stop.at_once):
            self._stop = submission.stop
        if stop := self._stop:
            for pod in self._pods.values():
                pod.stop(0 if stop.at_once else pod.grace_seconds)
            self._stop_tensorboard()
            if not self._has_processes:
                self._status, self._gpus = plan.abort(job, stop.cause, now, self._observe(job)), ()
            self._gpu_wait = ""
            self._record()
            return None

        for pod in self._pods.values():
            pod.evict_if_among(submission.evicted)
        if uses_queue := bool(submission.caller.gpus and gpus_wanted(job)):
            self._claim_gpus(job, submission.caller.gpus)
            submission = replace(submission, caller=replace(submission.caller, gpus=self._gpus))
        if self._gpu_wait and not self._gpus:
            job = replace(job, annotations=job.annotations | {QUEUE_ANNOTATION: "true"})
        decided = plan.plan(job, self._observe(job), now, self._config)
        self._status = decided.status
        job = replace(job, status=decided.status)
        for event in decided.events:
            self._events.setdefault(event, now)
        for pod in self._pods.values():
            pod.may_restart = not self._status.finished
        self._make_room_for_attempt()
        for action in decided.actions:
            is_waiting = (
                uses_queue
                and isinstance(action, plan.CreatePod)
                and not has_gpus(job, action.replica, self._gpus)
            )
            if not is_waiting:  # As for a pod that a scale-up adds.
                self._execute(action, job, submission)
        self._release_gpus(job)
        # No other supervisor ever takes this job over, so the agents need not wait for the disk.
        self._coordinator.set_orders(job.metadata.uid, decided.orders)
        self._record()
        next_poll = now + timedelta(seconds=POLL_SECONDS) if self._gpu_wait else None
        return min(filter(None, (decided.wake_at, next_poll)), default=None)

    def _claim_gpus(self, job: Job, visible: tuple[str, ...]) -> None:
        """Take the GPUs that the job lacks, if it is its turn and they are free."""
        self._gpu_wait = ""
        if gpus_wanted_now(job) <= len(self._gpus):
            return
        with self._gpu_queue.locked():
            own = GpuClaim(job.name, visible, self._gpus, gpus_wanted(job))
            self._gpus, self._gpu_wait = grant_gpus(own, self._gpu_queue.others())
            self._record()

    def _release_gpus(self, job: Job) -> None:
        """Free those that the job no longer wants, once no pod has them. Pods get theirs by position."""
        wanted = gpus_wanted_now(job)
        in_use = {gpu for name, pod in self._pods.items() if pod.alive for gpu in self._gpus_by_pod[name]}
        while len(self._gpus) > wanted and self._gpus[-1] not in in_use:
            self._gpus = self._gpus[:-1]

    def _make_room_for_attempt(self) -> None:
        """Give the agents some of the reserve if an attempt starts on a full disk."""
        attempt = self._status.supervision and self._status.supervision.attempt
        if attempt and attempt.number != self._attempt:
            self._attempt = attempt.number
            if disk.is_full(self._job_dir.path):
                self._job_dir.reserve.release(attempt.world_size * _RANK_BYTES)

    def _observe(self, job: Job) -> plan.Observed:
        pods, uid = [pod.observe() for pod in self._pods.values()], job.metadata.uid
        if self._credential:
            self._coordinator.admit(
                uid, self._credential, {pod.metadata.uid for pod in pods}, self.changed.set
            )
        return plan.Observed(
            pods,
            tensorboard=Deployment(metadata=board.observe().metadata)
            if (board := self._tensorboard)
            else None,
            agents=self._coordinator.contacts(uid),
            departed=self._coordinator.departed(uid),
            listening_since=self._coordinator.listening_since(uid),
            credential=self._credential,
        )

    def _execute(self, action: plan.Action, job: Job, submission: Submission) -> None:
        match action:
            case plan.CreateCredential():
                self._credential, files = new_credential()
                self._job_dir.agent.mkdir(mode=0o700, exist_ok=True)
                for name, content in files.items():
                    (self._job_dir.agent / name).write_bytes(content)
                self.changed.set()
            case plan.CreatePod(replica, name):
                self._create_pod(job, replica, name, submission)
            case plan.DeleteChild(pod) if action.kind == "Pod":
                self._pods[pod.name].delete()
            case plan.StopPod(pod, grace_seconds):
                self._pods[pod.name].stop(grace_seconds)
            case plan.CreateTensorBoard():
                logdir = self._volumes.layout(job, job.chief, submission).logdir
                self._tensorboard = TensorBoard(job, logdir, self._job_dir, self._lock, self.changed.set)
            case plan.DeleteChild() | plan.DeleteJob():
                # The first client to read an expired job removes it, so no process waits out a TTL.
                self._stop_tensorboard()

    def _stop_tensorboard(self) -> None:
        if self._tensorboard:
            self._tensorboard.delete()

    def _create_pod(self, job: Job, replica: Replica, name: str, submission: Submission) -> None:
        manifest = render_pod(job, replica, self._config, name)
        manifest["metadata"]["uid"] = str(uuid.uuid4())
        layout = self._volumes.layout(job, replica, submission)
        specs = process_specs(job, replica, manifest, submission, layout)
        main_name = replica.role.main_name
        main = specs[main_name]
        if replica.role.name in job.roles:
            specs[main_name] = with_runtime(
                main, job, replica, manifest, submission.caller, self._config, self._job_dir
            )
        scratch = self._job_dir.scratch(name) if job.supervised else None
        if job.supervised:
            # As on a cluster, a new pod has a new log.
            logs.remove(self._job_dir.log(name, main_name))
        self._pods[name] = LocalPod(
            manifest,
            specs,
            grace_seconds=job.grace_of(replica.role),
            predecessors=0 if job.supervised else self._pods_made[name],  # There the planner backs off.
            job_dir=self._job_dir,
            lock=self._lock,
            on_change=self.changed.set,
            prepare=partial(prepare_directories, layout, scratch, submission.output),
        )
        self._pods_made[name] += 1
        self._gpus_by_pod[name] = gpus_of(job, replica, self._gpus) or ()
        own = {key: value for key, value in main.env.items() if os.environ.get(key) != value}
        self._shells[name] = ExecEnvironment(folder=layout.workdir, env=own)

    def _record(self) -> None:
        """Store the state. A final status is held back until the last process is gone."""
        self._events = dict(list(self._events.items())[-_KEPT_EVENTS:])
        state = replace(
            self._stored,
            status=self._stored.status if self._status.finished and self._has_processes else self._status,
            pods=tuple(pod.observe() for pod in self._pods.values()),
            events=tuple(LoggedEvent(time=time, event=event) for event, time in self._events.items()),
            shells=dict(self._shells),
            tensorboard_url=self._tensorboard.url if self._tensorboard else "",
            supervisor_pid=os.getpid(),
            gpus=self._gpus,
            gpu_wait=self._gpu_wait,
        )
        moves_queue = (state.gpus, bool(state.gpu_wait)) != (self._stored.gpus, bool(self._stored.gpu_wait))
        self._is_recorded = False
        with disk.ignore_no_space():
            if state != self._stored:
                self._job_dir.write_state(state)
            self._stored, self._is_recorded = state, True
            if moves_queue:
                self._gpu_queue.wake_others()
            self._job_dir.reserve.refill()
