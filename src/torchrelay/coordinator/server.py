"""Accept agents, keep the last report of each, and hand them their orders."""

import asyncio
import logging
import socket
import ssl
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone

from torchrelay.coordinator.credentials import proves
from torchrelay.coordinator.reading import Refused, read_hello, read_report
from torchrelay.wire.contact import Contact
from torchrelay.wire.messages import MAX_HELLO_BYTES, MAX_REPORT_BYTES, Order, Progress, Report, encode

log = logging.getLogger(__name__)

_HELLO_SECONDS = 10
_MAX_STRANGERS = 256
_IDLE_SECONDS = 120
_MAX_UNSENT_BYTES = 1 << 16
_TICK_SECONDS = 0.5
_STALL_SECONDS = 1.5
_NO_ORDER = encode(Order())


@dataclass
class _Job:
    credential: str
    on_change: Callable[[], None]
    admitted_at: datetime
    pods: Collection[str] = ()
    contacts: dict[str, Contact] = field(default_factory=dict)
    orders: Mapping[str, Order] = field(default_factory=dict)
    writers: dict[str, asyncio.StreamWriter] = field(default_factory=dict)


class Coordinator:
    """Jobs and pods are known by their UIDs. An agent can affect only the job whose token it holds."""

    def __init__(self, listener: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        self._listener = listener
        self._tls = tls
        self._jobs: dict[str, _Job] = {}
        self._connections: set[asyncio.Task[None]] = set()
        self._strangers: dict[asyncio.Task[None], str] = {}
        """Connections that have proved nothing yet, oldest first, with their addresses."""
        self._ticked_at = _now()
        self._listening_since = _now()

    def listening_since(self, job_uid: str) -> datetime:
        """Since when the job's agents would have been heard."""
        self._notice_freeze()
        return (
            max(self._listening_since, self._jobs[job_uid].admitted_at) if job_uid in self._jobs else _now()
        )

    def doubt_silence(self) -> None:
        """For when it may be this process that is cut off."""
        self._listening_since = _now()

    def admit(
        self, job_uid: str, credential: str, pods: Collection[str], on_change: Callable[[], None]
    ) -> None:
        """`on_change` runs when an agent comes, goes or has news, and never for a heartbeat."""
        job = self._jobs.setdefault(job_uid, _Job(credential, on_change, _now()))
        job.credential, job.pods = credential, pods
        job.contacts = {pod: contact for pod, contact in job.contacts.items() if pod in pods}
        for pod in [pod for pod in job.writers if pod not in pods]:
            job.writers.pop(pod).transport.abort()

    def forget(self, job_uid: str) -> None:
        if job := self._jobs.pop(job_uid, None):
            for writer in job.writers.values():
                writer.transport.abort()

    def contacts(self, job_uid: str) -> dict[str, Contact]:
        return dict(self._jobs[job_uid].contacts) if job_uid in self._jobs else {}

    def direct(self, job_uid: str, orders: Mapping[str, Order]) -> None:
        if job := self._jobs.get(job_uid):
            before, job.orders = job.orders, orders
            for pod, order in orders.items():
                if pod in job.writers and order != before.get(pod):
                    _send(job.writers[pod], encode(order))

    async def run(self) -> None:
        self.doubt_silence()
        try:
            await asyncio.gather(self._accept(), self._tick())
        finally:
            for connection in self._connections:
                connection.cancel()

    async def _tick(self) -> None:
        while True:
            self._notice_freeze()
            await asyncio.sleep(_TICK_SECONDS)

    def _notice_freeze(self) -> None:
        """By the clock that silence is measured on, so that a laptop's sleep counts too."""
        if abs((_now() - self._ticked_at).total_seconds()) > _STALL_SECONDS:
            self.doubt_silence()
        self._ticked_at = _now()

    async def _accept(self) -> None:
        self._listener.setblocking(False)
        while True:
            try:
                peer, (address, *_) = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:
                log.warning("cannot accept an agent: error=%s", error)
                await asyncio.sleep(_TICK_SECONDS)
                continue
            connection = asyncio.create_task(self._serve(peer, address))
            self._connections.add(connection)
            connection.add_done_callback(self._connections.discard)
            self._strangers[connection] = address
            if len(self._strangers) > _MAX_STRANGERS:
                # The address with the most pays, so that a flood crowds out no one but itself.
                [(busiest, _)] = Counter(self._strangers.values()).most_common(1)
                oldest = next(each for each, source in self._strangers.items() if source == busiest)
                del self._strangers[oldest]
                oldest.cancel()
            await asyncio.sleep(0)

    async def _serve(self, peer: socket.socket, address: str) -> None:
        reader, writer = asyncio.StreamReader(MAX_REPORT_BYTES), None
        try:
            try:
                writer = await asyncio.wait_for(self._open(peer, reader), _HELLO_SECONDS)
                job, pod = await asyncio.wait_for(self._identify(reader), _HELLO_SECONDS)
            finally:
                self._strangers.pop(asyncio.current_task(), None)  # type: ignore[arg-type]
            await self._converse(job, pod, reader, writer)
        except (Refused, OSError, EOFError, asyncio.TimeoutError, asyncio.LimitOverrunError) as error:
            log.debug("connection closed: address=%s cause=%r", address, error)
        finally:
            if writer:
                writer.transport.abort()
            else:
                peer.close()

    async def _open(self, peer: socket.socket, reader: asyncio.StreamReader) -> asyncio.StreamWriter:
        loop, protocol = asyncio.get_running_loop(), asyncio.StreamReaderProtocol(reader)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        transport, _ = await loop.connect_accepted_socket(lambda: protocol, peer, ssl=self._tls)
        return asyncio.StreamWriter(transport, protocol, reader, loop)

    async def _identify(self, reader: asyncio.StreamReader) -> tuple[_Job, str]:
        line = await reader.readuntil()
        hello = read_hello(line if len(line) <= MAX_HELLO_BYTES else b"")
        job = self._jobs.get(hello.job_uid)
        if job is None or not proves(hello.token, job.credential):
            raise Refused("it lacks the credential of a job that runs")
        return job, hello.pod_uid

    async def _converse(
        self, job: _Job, pod: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        try:
            while not writer.is_closing():
                line = await asyncio.wait_for(reader.readuntil(), _IDLE_SECONDS)
                report = read_report(line)
                # Such a pod is gone, and its kubelet will end it; or not yet seen, and it will try again.
                if writer.is_closing() or pod not in job.pods:
                    return
                # Only now, so that garbage cannot displace the agent's real connection.
                if (older := job.writers.setdefault(pod, writer)) is not writer:
                    older.transport.abort()
                    job.writers[pod] = writer
                before, job.contacts[pod] = job.contacts.get(pod), Contact(report, _now())
                if not (before and before.connected and _news(before.report) == _news(report)):
                    job.on_change()
                _send(writer, encode(job.orders[pod]) if pod in job.orders else _NO_ORDER)
                await asyncio.sleep(0.001 + len(line) / 1e7)  # No one agent can have much of the loop.
        finally:
            if job.writers.get(pod) is writer:
                del job.writers[pod]
                job.contacts[pod] = job.contacts[pod]._replace(connected=False)
                job.on_change()


def _news(report: Report) -> Report:
    return replace(report, progress=Progress())


def _send(writer: asyncio.StreamWriter, line: bytes) -> None:
    if writer.transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
        writer.transport.abort()
    elif not writer.is_closing():
        writer.write(line)


def _now() -> datetime:
    return datetime.now(timezone.utc)
