"""Run a pod on this machine: its containers run in turn under shims, and it reports as a kubelet would."""

import asyncio
import json
import math
import os
import signal
import socket
import sys
import time
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

import msgspec
from msgspec.structs import replace

from torchrelay.agent import processes
from torchrelay.agent.processes import OWNER_VARIABLE
from torchrelay.agent.rank.shared_memory import SharedMemoryTracker
from torchrelay.local.host_resources import reserve_port
from torchrelay.local.shim import ExitStatus, ProcessSpec, encode
from torchrelay.local.store.jobs import JobDirectory
from torchrelay.local.store.logs import LogWriter
from torchrelay.model import pod as model
from torchrelay.model.job import MAIN_CONTAINER, Job
from torchrelay.model.meta import Manifest, Meta
from torchrelay.plan.completion import backoff_seconds
from torchrelay.plan.render.common import LOOPBACK, owned_metadata
from torchrelay.protocol.launch import TERMINATION_FILE

_DRAIN_SECONDS = 2
_KILL_SECONDS = 10

_shims: set[int] = set()
"""The supervisor is a subreaper, so any other child of its own is an orphan that a dead shim has left."""
_starting_shim = asyncio.Lock()


class LocalPod:
    def __init__(
        self,
        manifest: Manifest,
        specs: dict[str, ProcessSpec],
        *,
        grace_seconds: float,
        predecessors: int,
        job_dir: JobDirectory,
        lock: int,
        on_change: Callable[[], None],
        prepare: Callable[[], None] = lambda: None,
    ) -> None:
        self.grace_seconds = grace_seconds
        self.may_restart = True
        self._metadata = replace(msgspec.convert(manifest["metadata"], Meta), creation_timestamp=_now())
        self._policy: str = manifest["spec"]["restartPolicy"]
        self._specs = specs
        *_, self._main_name = specs
        self._job_dir = job_dir
        self._lock = lock
        self._on_change = on_change
        self._phase = model.PENDING
        self._fault = ""
        self._statuses = {name: model.ContainerStatus(name=name) for name in specs}
        self._current: Container | None = None
        self._stopping = asyncio.Event()
        self._shortest_grace = math.inf
        self._task = asyncio.create_task(self._run(predecessors, prepare))
        self._task.add_done_callback(lambda _: on_change())

    @property
    def alive(self) -> bool:
        return not self._task.done()

    @property
    def gone(self) -> bool:
        return self._metadata.deleting and not self.alive

    def observe(self) -> model.Pod:
        *init, main = self._statuses.values()
        status = model.PodStatus(
            phase=self._phase,
            reason="StartError" if self._fault else "",
            message=self._fault,
            host_ip=LOOPBACK,
            pod_ip=LOOPBACK,
            init_container_statuses=tuple(init),
            container_statuses=(main,),
        )
        return model.Pod(
            metadata=self._metadata,
            spec=model.PodSpec(node_name=socket.gethostname(), restart_policy=self._policy),
            status=status,
        )

    def stop(self, grace_seconds: float) -> None:
        self._stopping.set()
        if self._current and grace_seconds < self._shortest_grace:
            self._shortest_grace = grace_seconds
            self._current.stop(grace_seconds)

    def delete(self) -> None:
        """Stop the pod. As on a cluster it shows its grace period, by which the planner knows it has time."""
        grace = math.ceil(self.grace_seconds) if self.alive else 0
        self._metadata = replace(
            self._metadata, deletion_timestamp=_now(), deletion_grace_period_seconds=grace
        )
        self.stop(self.grace_seconds)
        self._on_change()

    def evict_if_among(self, uids: tuple[str, ...]) -> None:
        if self._metadata.uid in uids and not self._metadata.deleting:
            self.delete()

    async def _run(self, predecessors: int, prepare: Callable[[], None]) -> None:
        succeeded = False
        try:
            prepare()
            succeeded = await self._pause(backoff_seconds(predecessors))
            for name in self._specs:
                succeeded = succeeded and not self._stopping.is_set() and await self._run_container(name)
        except Exception as error:
            # Out of processes, files or disk, say. The pod must never pass for one that runs.
            succeeded, self._fault = False, f"this machine could not run it: {error}"
            if not isinstance(error, OSError):
                traceback.print_exc()
        self._phase = model.SUCCEEDED if succeeded else model.FAILED

    async def _run_container(self, name: str) -> bool:
        log = LogWriter(self._job_dir.log(self._metadata.name, name), self._job_dir.reserve)
        if name == self._main_name:
            self._phase = model.RUNNING
        restarts = 0
        while True:
            owner = self._metadata.controller
            assert owner
            self._current = Container(
                self._spec_of(name), log=log, owner=f"{owner.uid}/{self._metadata.uid}", lock=self._lock
            )
            self._report(name, restarts, running=model.Started(started_at=_now()))
            ended = await self._current.run()
            # An agent that was killed has not done this itself.
            SharedMemoryTracker(self._job_dir.scratch(self._metadata.name)).remove_all()
            reason = "Error" if ended.exit_code else "Completed"
            message = ended.detail
            with suppress(OSError):
                message = message or self._termination_file(name).read_text(errors="replace")
            ending = model.Terminated(
                exit_code=ended.exit_code, reason=reason, message=message, finished_at=_now()
            )
            if self.may_restart and model.restarts_in_place(
                self._policy, ended.exit_code, init=name != self._main_name
            ):
                pause = backoff_seconds(restarts + 1)
                if pause:
                    message = f"it exited with code {ended.exit_code}, and starts again in {pause} s"
                    self._report(
                        name, restarts, waiting=model.Waiting(reason="CrashLoopBackOff", message=message)
                    )
                if await self._pause(pause) and self.may_restart:
                    restarts += 1
                    continue
            self._report(name, restarts, terminated=ending)
            return ended.exit_code == 0

    def _spec_of(self, name: str) -> ProcessSpec:
        """Return a container's process.

        An init container gets a file that stands in for /dev/termination-log.
        """
        spec, file = self._specs[name], self._termination_file(name)
        if name == self._main_name:
            return spec
        with suppress(OSError):  # On a full disk it goes without.
            file.write_bytes(b"")
        return spec._replace(env=spec.env | {"TORCHRELAY_TERMINATION_LOG": str(file)})

    def _termination_file(self, name: str) -> Path:
        if name == self._main_name:
            return self._job_dir.scratch(self._metadata.name) / TERMINATION_FILE
        return self._job_dir.volumes / f"{self._metadata.name}.{TERMINATION_FILE}"

    async def _pause(self, seconds: float) -> bool:
        """Sleep, and return False if the pod was told to stop."""
        if seconds:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), seconds)
        return not self._stopping.is_set()

    def _report(self, name: str, restarts: int, **state: object) -> None:
        self._statuses[name] = model.ContainerStatus(
            name=name, restart_count=restarts, state=replace(model.ContainerState(), **state)
        )
        self._on_change()


def _now() -> datetime:
    return datetime.now(timezone.utc).replace(microsecond=0)


class TensorBoard(LocalPod):
    """A job's TensorBoard on loopback, as a pod that outlasts the training."""

    def __init__(
        self, job: Job, logdir: str, job_dir: JobDirectory, lock: int, on_change: Callable[[], None]
    ) -> None:
        self._port = reserve_port()
        port = self._port.getsockname()[1]
        self.url = f"http://{LOOPBACK}:{port}"
        command = ["tensorboard", f"--logdir={logdir}", f"--host={LOOPBACK}", f"--port={port}"]
        command.append("--load_fast=false")  # That would be a second server, on a port of its own choosing.
        metadata = owned_metadata(job, job.tensorboard_name, {}) | {"uid": str(uuid.uuid4())}
        super().__init__(
            {"metadata": metadata, "spec": {"restartPolicy": "Always"}},
            {MAIN_CONTAINER: ProcessSpec(command, dict(os.environ), str(job_dir.path))},
            grace_seconds=0,
            predecessors=0,
            job_dir=job_dir,
            lock=lock,
            on_change=on_change,
        )

    def delete(self) -> None:
        if not self._metadata.deleting:
            super().delete()
            self._port.close()


class Container:
    """Runs a container's command once under a shim, and copies its output to the log."""

    def __init__(self, spec: ProcessSpec, *, log: LogWriter, owner: str, lock: int) -> None:
        self._spec = spec._replace(env=spec.env | {OWNER_VARIABLE: owner})
        self._log = log
        self._lock = lock
        self._messages: asyncio.Queue[ProcessSpec | float] = asyncio.Queue()
        self._messages.put_nowait(self._spec)

    def stop(self, grace_seconds: float) -> None:
        self._messages.put_nowait(grace_seconds)

    async def run(self) -> ExitStatus:
        """Run the container, and return its exit status once none of its processes is left."""
        ours, theirs = socket.socketpair()
        output, sink = os.pipe()
        with theirs, os.fdopen(sink, "wb") as shims_output:
            async with _starting_shim:
                # The shim holds the job's lock too: the job is not over until it has killed its processes.
                shim = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-m", "torchrelay.local.shim", str(theirs.fileno())),
                    pass_fds=(theirs.fileno(), self._lock),
                    stdout=shims_output,
                    stderr=shims_output,
                    start_new_session=True,
                )
                _shims.add(shim.pid)
        reports, control = await asyncio.open_connection(sock=ours)
        copying = asyncio.create_task(self._copy_output(output))
        sending = asyncio.create_task(self._send_messages(control))
        try:
            report = await reports.readline()
        except ConnectionError:
            report = b""
        await shim.wait()
        _shims.discard(shim.pid)
        if report.endswith(b"\n"):
            ended = ExitStatus(*json.loads(report))
        else:
            await _kill_orphans()
            ended = ExitStatus(137, "its shim died")
        # A process that escaped could hold the pipe open for ever.
        await asyncio.wait([copying], timeout=_DRAIN_SECONDS)
        copying.cancel()
        sending.cancel()
        control.close()
        return ended

    async def _send_messages(self, control: asyncio.StreamWriter) -> None:
        while True:
            control.write(encode(await self._messages.get()))

    async def _copy_output(self, pipe: int) -> None:
        reader = asyncio.StreamReader()
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(pipe, "rb")
        )
        try:
            while output := await reader.read(1 << 16):
                self._log.append(output, time.time())
        finally:
            transport.close()


async def _kill_orphans() -> None:
    """Kill and reap what dead shims have left. Each round catches what was forked during the last."""
    deadline = time.monotonic() + _KILL_SECONDS
    while time.monotonic() < deadline:
        async with _starting_shim:
            orphans = set(processes.children(os.getpid())) - _shims
        if not orphans:
            return
        for orphan in orphans:
            for pid in processes.process_tree(orphan):
                processes.send(pid, signal.SIGKILL)
            with suppress(ChildProcessError):
                os.waitpid(orphan, os.WNOHANG)
        await asyncio.sleep(0.005)
