"""One run of a container: a shim, its orders and its output."""

import asyncio
import json
import os
import socket
import sys
import time

from torchrelay.agent.processes import OWNER_VARIABLE, kill_owned_by
from torchrelay.local.shim import Ended, Start, encode
from torchrelay.store.logs import LogWriter

_DRAIN_SECONDS = 2


class Container:
    def __init__(self, start: Start, *, log: LogWriter, owner: str, lock: int) -> None:
        self._start = start._replace(env=start.env | {OWNER_VARIABLE: owner})
        self._log = log
        self._owner = owner
        self._lock = lock
        self._orders: asyncio.Queue[Start | float] = asyncio.Queue()
        self._orders.put_nowait(self._start)

    def stop(self, grace_seconds: float) -> None:
        self._orders.put_nowait(grace_seconds)

    async def run(self) -> Ended:
        """Returns once no process of the container is left."""
        ours, theirs = socket.socketpair()
        output, sink = os.pipe()
        with theirs, os.fdopen(sink, "wb") as shims_output:
            # The shim holds the job's lock too: the job is not over until it has killed its processes.
            shim = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "torchrelay.local.shim", str(theirs.fileno())),
                pass_fds=(theirs.fileno(), self._lock),
                stdout=shims_output,
                stderr=shims_output,
                start_new_session=True,
            )
        reports, control = await asyncio.open_connection(sock=ours)
        copying = asyncio.create_task(self._copy_output(output))
        directing = asyncio.create_task(self._send_orders(control))
        try:
            report = await reports.readline()
        except ConnectionError:
            report = b""
        await shim.wait()
        if report.endswith(b"\n"):
            ended = Ended(*json.loads(report))
        else:
            await asyncio.to_thread(kill_owned_by, self._owner)
            ended = Ended(137, "its shim died")
        # A process that escaped could hold the pipe open for ever.
        await asyncio.wait([copying], timeout=_DRAIN_SECONDS)
        copying.cancel()
        directing.cancel()
        control.close()
        return ended

    async def _send_orders(self, control: asyncio.StreamWriter) -> None:
        while True:
            control.write(encode(await self._orders.get()))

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
