"""Run a container's command once under a shim, and copy its output to the log."""

import asyncio
import json
import os
import signal
import socket
import sys
import time
from contextlib import suppress

from torchrelay.agent import processes
from torchrelay.agent.processes import OWNER_VARIABLE
from torchrelay.local.shim import ExitStatus, ProcessSpec, encode
from torchrelay.local.store.logs import LogWriter

_DRAIN_SECONDS = 2
_KILL_SECONDS = 10

_shims: set[int] = set()
"""The supervisor is a subreaper, so any other child of its own is an orphan that a dead shim has left."""
_starting_shim = asyncio.Lock()


class Container:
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
