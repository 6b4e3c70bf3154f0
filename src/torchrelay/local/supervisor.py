"""Runs one local job: plan, record, act, and wait for the next change."""

import asyncio
import os
import signal
import uuid
from collections import Counter
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial

from msgspec.structs import replace

from torchrelay import plan
from torchrelay.dialects import kubeflow
from torchrelay.local.launch import launches
from torchrelay.local.pod import LocalPod
from torchrelay.local.ports import reserve_port
from torchrelay.local.tensorboard import TensorBoard
from torchrelay.local.volumes import Volumes, provide
from torchrelay.model.job import MAIN_CONTAINER, Job, Replica
from torchrelay.model.status import Event
from torchrelay.plan.objects import render_pod
from torchrelay.store import JobFolder, LoggedEvent, Shell, StopRequest, Submission

_KEPT_EVENTS = 200


async def supervise(folder: JobFolder, lock: int, lifeline: int | None) -> None:
    """Returns when nothing of the job runs. The end of `lifeline` means that its `run` command died."""
    loop = asyncio.get_running_loop()
    # Opened before the submission is read, so that no change is missed; for writing too, so it never ends.
    doorbell = os.open(folder.doorbell, os.O_RDWR | os.O_NONBLOCK)
    with reserve_port() as store_port, reserve_port() as rendezvous_port, Volumes(folder) as volumes:
        site = plan.Site(loopback_ports=(store_port.getsockname()[1], rendezvous_port.getsockname()[1]))
        supervisor = Supervisor(folder, lock, site, volumes)

        def answer_doorbell() -> None:
            os.read(doorbell, 4096)
            supervisor.changed.set()

        def lose_lifeline(lifeline: int) -> None:
            loop.remove_reader(lifeline)
            supervisor.stop("the command that ran it has ended")

        loop.add_reader(doorbell, answer_doorbell)
        if lifeline is not None:
            loop.add_reader(lifeline, lose_lifeline, lifeline)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, supervisor.stop, f"its supervisor got {number.name}")
        await supervisor.run()


class Supervisor:
    def __init__(self, folder: JobFolder, lock: int, site: plan.Site, volumes: Volumes) -> None:
        self.changed = asyncio.Event()
        self._folder = folder
        self._lock = lock
        self._site = site
        self._volumes = volumes
        self._tensorboard: TensorBoard | None = None
        self._shells: dict[str, Shell] = {}
        self._stored = folder.state()
        self._status = self._stored.status
        self._events: dict[Event, datetime] = {}
        self._pods: dict[str, LocalPod] = {}
        self._pods_made = Counter[str]()
        self._stop: StopRequest | None = None

    def stop(self, cause: str) -> None:
        self._stop = self._stop or StopRequest(cause=cause)
        self.changed.set()

    async def run(self) -> None:
        while True:
            self.changed.clear()
            wake_at = self._step(datetime.now(timezone.utc))
            if self._stored.status.finished and not self._tensorboard and not self.changed.is_set():
                return
            timeout = (wake_at - datetime.now(timezone.utc)).total_seconds() if wake_at else None
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.changed.wait(), timeout)

    @property
    def _has_processes(self) -> bool:
        return any(pod.alive for pod in self._pods.values())

    def _step(self, now: datetime) -> datetime | None:
        submission = self._folder.submission()
        self._pods = {name: pod for name, pod in self._pods.items() if not pod.gone}
        if self._tensorboard and not self._tensorboard.alive:
            self._tensorboard = None
        job = replace(kubeflow.to_job(submission.manifest), status=self._status)
        if stop := submission.stop or self._stop:
            for pod in self._pods.values():
                pod.stop(0 if stop.at_once else pod.grace_seconds)
            self._stop_tensorboard()
            if not self._has_processes:
                self._status = plan.abort(job, stop.cause, now)
            self._record()
            return None

        pods = [pod.observe() for pod in self._pods.values()]
        observed = plan.Observed(pods, tensorboard=self._tensorboard.observe() if self._tensorboard else None)
        decided = plan.plan(job, observed, now, self._site)
        self._status = decided.status
        for event in decided.events:
            self._events.setdefault(event, now)
        for pod in self._pods.values():
            pod.may_restart = not self._status.finished
        for action in decided.actions:
            self._carry_out(action, job, submission)
        self._record()
        return decided.wake_at

    def _carry_out(self, action: plan.Action, job: Job, submission: Submission) -> None:
        match action:
            case plan.CreatePod(replica):
                self._create_pod(job, replica, submission)
            case plan.DeletePod(pod):
                self._pods[pod.name].delete()
            case plan.StopPod(pod, grace_seconds):
                self._pods[pod.name].stop(grace_seconds)
            case plan.CreateTensorBoard():
                logdir = self._volumes.layout(job, job.chief, submission).logdir
                self._tensorboard = TensorBoard(job, logdir, self._folder, self._lock, self.changed.set)
            case plan.DeleteTensorBoard() | plan.DeleteJob():
                # The folder falls to the first client that reads it, so that no process waits out a TTL.
                self._stop_tensorboard()

    def _stop_tensorboard(self) -> None:
        if self._tensorboard:
            self._tensorboard.stop()

    def _create_pod(self, job: Job, replica: Replica, submission: Submission) -> None:
        manifest = render_pod(job, replica, self._site)
        manifest["metadata"]["uid"] = str(uuid.uuid4())
        layout = self._volumes.layout(job, replica, submission)
        starts = launches(job, replica, manifest, submission.caller, self._site, layout)
        self._pods[replica.name] = LocalPod(
            manifest,
            starts,
            grace_seconds=replica.role.grace_seconds,
            predecessors=self._pods_made[replica.name],
            folder=self._folder,
            lock=self._lock,
            on_change=self.changed.set,
            prepare=partial(provide, layout),
        )
        self._pods_made[replica.name] += 1
        own = {
            name: value for name, value in starts[MAIN_CONTAINER].env.items() if os.environ.get(name) != value
        }
        self._shells[replica.name] = Shell(folder=layout.folder, env=own)

    def _record(self) -> None:
        """A final status is held back until the last process is gone: finished means that nothing runs."""
        self._events = dict(list(self._events.items())[-_KEPT_EVENTS:])
        state = replace(
            self._stored,
            status=self._stored.status if self._status.finished and self._has_processes else self._status,
            pods=tuple(pod.observe() for pod in self._pods.values()),
            events=tuple(LoggedEvent(time=time, event=event) for event, time in self._events.items()),
            shells=dict(self._shells),
            tensorboard_url=self._tensorboard.url if self._tensorboard else "",
            supervisor_pid=os.getpid(),
        )
        if state != self._stored:
            self._folder.write_state(state)
            self._stored = state
