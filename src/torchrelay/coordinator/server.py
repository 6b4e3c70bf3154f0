"""Authenticate agents, keep the last report of each, and send them their orders."""

import asyncio
import hashlib
import hmac
import logging
import secrets
import socket
import ssl
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta, timezone
from functools import partial
from operator import attrgetter

import msgspec

from torchrelay.coordinator.connection import (
    LineConnection,
    ProtocolError,
    accept_all,
    read_hello,
    read_report,
)
from torchrelay.protocol import bundle, launch
from torchrelay.protocol.messages import MAX_HELLO_BYTES, MAX_REPORT_BYTES, LastReport, Order, Report, encode

log = logging.getLogger(__name__)

STANDBY = ""
"""The job UID in a standby's hello. After that, the standby sends an empty line every TICK_SECONDS."""
TICK_SECONDS = 0.5

_STALL_SECONDS = 1.5
_HELLO_SECONDS = 10
_MAX_UNAUTHENTICATED = 256
_IDLE_SECONDS = 120
_RECONNECT_GRACE = timedelta(seconds=60)
"""By then Kubernetes has taken a frozen pod, or that of a dead node, out of its Service."""
_QUIET = timedelta(seconds=5)
"""Several heartbeats."""
_NO_ORDER = encode(Order())

_all_but_progress = attrgetter(*(each.name for each in fields(Report) if each.name != "progress"))


@dataclass
class _JobState:
    credential: str
    on_change: Callable[[], None]
    admitted_at: datetime
    pods: Collection[str] = ()
    nodes: Mapping[str, str] = field(default_factory=dict)
    """The node of each pod whose agent should be running."""
    contacts: dict[str, LastReport] = field(default_factory=dict)
    departed: dict[str, LastReport] = field(default_factory=dict)
    """The final reports of deleted pods, all from one attempt."""
    orders: dict[str, bytes] = field(default_factory=dict)
    """Each pod's order, already encoded, since every heartbeat is answered with it."""
    connections: dict[str, LineConnection] = field(default_factory=dict)
    unreported: dict[str, LineConnection] = field(default_factory=dict)
    """Connections that have yet to report. Each pod gets one, so that no job can use up the sockets."""


class Coordinator:
    """The server that agents connect to. Jobs and pods are identified by UID.

    An agent can affect only the job whose token it holds. An order is sent only while `may_send_orders()` is
    true.
    """

    def __init__(
        self,
        listener: socket.socket,
        tls: ssl.SSLContext | None = None,
        *,
        may_send_orders: Callable[[], bool] = lambda: True,
        standby_token: str = "",
    ) -> None:
        self._listener = listener
        self._tls = tls
        self._may_send_orders = may_send_orders
        self._standby_credential = standby_token and _digest(standby_token)
        self._jobs: dict[str, _JobState] = {}
        self._unauthenticated: dict[LineConnection, str] = {}
        """Connections with no valid hello yet, oldest first, with their addresses."""
        self._agents: dict[LineConnection, tuple[_JobState, str]] = {}
        self._standbys: set[LineConnection] = set()
        self._ticked_at = _now()
        self._listening_since = _now()
        self._reconnects_from: datetime | None = None
        self._is_cut_off: bool | None = None
        """Cached until the next tick, as is `_load`."""
        self._load: tuple[int, int] | None = None

    def listening_since(self, job_uid: str) -> datetime:
        """Return the time from which an agent's silence counts against it."""
        self._detect_pauses()
        job = self._jobs.get(job_uid)
        if job is None:
            return _now()
        since = max(self._listening_since, job.admitted_at)
        if self._reconnects_from and not _has_heard_all(job, self._reconnects_from):
            return max(since, min(_now(), self._reconnects_from + _RECONNECT_GRACE))
        return since

    def is_cut_off(self) -> bool:
        """Return whether the agents of most nodes are silent, over all jobs."""
        if self._is_cut_off is None:
            since, nodes, heard = _now() - _QUIET, set(), set()
            for job in self._jobs.values():
                for pod, node in job.nodes.items():
                    nodes.add(node)
                    if (job.contacts[pod].heard_at if pod in job.contacts else job.admitted_at) > since:
                        heard.add(node)
            self._is_cut_off = len(nodes - heard) > max(len(heard), 1)
        return self._is_cut_off

    def load(self) -> tuple[int, int]:
        """Return how many jobs have agents connected, and how many agents those are."""
        if self._load is None:
            self._load = sum(bool(job.connections) for job in self._jobs.values()), len(self._agents)
        return self._load

    def reset_silence(self) -> None:
        """Count all silences from now, because this process may be the one that was cut off."""
        self._listening_since = _now()

    def expect_reconnects(self) -> None:
        """Ignore missed heartbeats while agents may be dialling a replica that does not answer.

        A job's silence counts again once all its pods have been heard, or after a minute.
        """
        self._reconnects_from = _now()

    def admit(
        self, job_uid: str, credential: str, pods: Collection[str], on_change: Callable[[], None]
    ) -> None:
        """Accept agents from these pods of a job.

        `on_change` runs when an agent connects, disconnects or reports a change, and never for a mere
        heartbeat.
        """
        job = self._jobs.setdefault(job_uid, _JobState(credential, on_change, _now()))
        job.credential, job.pods = credential, pods
        for pod in [pod for pod in job.contacts if pod not in pods]:
            _keep_final_report(job, pod, job.contacts.pop(pod))
            if connection := job.connections.pop(pod, None):
                connection.close("the pod was deleted")

    def set_nodes(self, job_uid: str, nodes: Mapping[str, str]) -> None:
        """Note the node of each of an admitted job's pods whose agent should be running."""
        self._jobs[job_uid].nodes = nodes

    def forget(self, job_uid: str) -> None:
        if job := self._jobs.pop(job_uid, None):
            job.pods = ()
            for connections in (job.connections, job.unreported):
                while connections:
                    connections.popitem()[1].close("the job is no longer served")

    def contacts(self, job_uid: str) -> dict[str, LastReport]:
        return dict(self._jobs[job_uid].contacts) if job_uid in self._jobs else {}

    def departed(self, job_uid: str) -> dict[str, LastReport]:
        return dict(self._jobs[job_uid].departed) if job_uid in self._jobs else {}

    def set_orders(self, job_uid: str, orders: Mapping[str, Order]) -> None:
        """Replace a job's orders, and send those that changed."""
        if job := self._jobs.get(job_uid):
            before, job.orders = job.orders, {pod: _encode(order) for pod, order in orders.items()}
            for pod, order in job.orders.items():
                if pod in job.connections and order != before.get(pod):
                    self._send(job.connections[pod], order)

    async def run(self) -> None:
        """Serve until cancelled, then forget every job, as another leader may give newer orders.

        It can run again.
        """
        self.reset_silence()
        ticking = asyncio.create_task(self._tick())
        try:
            await accept_all(self._listener, self._on_peer)
        finally:
            ticking.cancel()
            for job_uid in list(self._jobs):
                self.forget(job_uid)
            for connection in [*self._unauthenticated, *self._agents, *self._standbys]:
                connection.close("the coordinator has stopped")

    async def _tick(self) -> None:
        while True:
            self._is_cut_off = self._load = None
            self._detect_pauses()
            _close_silent(self._unauthenticated, _HELLO_SECONDS)
            _close_silent(self._agents, _IDLE_SECONDS)
            await asyncio.sleep(TICK_SECONDS)

    def _detect_pauses(self) -> None:
        """Detect that this process or a standby was paused.

        It uses the wall clock, so a laptop's sleep counts.
        """
        if abs((_now() - self._ticked_at).total_seconds()) > _STALL_SECONDS:
            self.reset_silence()
        self._ticked_at = _now()
        if self._standbys:
            _close_silent(self._standbys, _STALL_SECONDS)

    def _on_peer(self, peer: socket.socket, address: str) -> None:
        try:
            connection = LineConnection(peer, self._tls, self._on_close)
        except OSError:
            peer.close()  # It has gone already.
            return
        connection.on_line, connection.max_line_bytes = partial(self._on_hello, connection), MAX_HELLO_BYTES
        self._unauthenticated[connection] = address
        if len(self._unauthenticated) > _MAX_UNAUTHENTICATED:
            # Evict from the busiest address, so that a flood crowds out only peers that share its address.
            [(busiest, _)] = Counter(self._unauthenticated.values()).most_common(1)
            oldest = next(each for each, source in self._unauthenticated.items() if source == busiest)
            oldest.close("too many unauthenticated connections")

    def _on_hello(self, connection: LineConnection, line: bytes) -> None:
        hello = read_hello(line)
        job = self._jobs.get(hello.job_uid)
        if hello.job_uid == STANDBY and _token_matches(hello.token, self._standby_credential):
            self._standbys.add(connection)
            connection.on_line = lambda _: None
        elif job and _token_matches(hello.token, job.credential):
            _check_membership(job, hello.pod_uid)
            if older := job.unreported.get(hello.pod_uid):
                older.close("the agent reconnected")
            job.unreported[hello.pod_uid] = connection
            self._agents[connection] = job, hello.pod_uid
            connection.on_line = partial(self._on_report, connection, job, hello.pod_uid)
            connection.max_line_bytes = MAX_REPORT_BYTES
        else:
            raise ProtocolError("unknown job or invalid token")
        del self._unauthenticated[connection]

    def _on_report(self, connection: LineConnection, job: _JobState, pod: str, line: bytes) -> None:
        report = read_report(line)
        _check_membership(job, pod)
        if job.unreported.get(pod) is connection:
            # Only now, so that garbage cannot displace the agent's real connection.
            older, job.connections[pod] = job.connections.get(pod), job.unreported.pop(pod)
            if older:
                older.close("the agent reconnected")
        before, job.contacts[pod] = job.contacts.get(pod), LastReport(report, _now())
        if not (
            before and before.connected and _significant_fields(before.report) == _significant_fields(report)
        ):
            job.on_change()
        self._send(connection, job.orders.get(pod, _NO_ORDER))

    def _send(self, connection: LineConnection, order: bytes) -> None:
        if self._may_send_orders():
            connection.send(order)
        else:
            connection.close("this replica no longer leads")

    def _on_close(self, connection: LineConnection, cause: str) -> None:
        if connection in self._standbys:
            # The agents that it was forwarding must reconnect.
            self._standbys.remove(connection)
            self.expect_reconnects()
            log.info("lost touch with a standby", extra={"cause": cause})
        elif connection in self._agents:
            job, pod = self._agents.pop(connection)
            log.debug("connection closed", extra={"pod_uid": pod, "cause": cause})
            if job.unreported.get(pod) is connection:
                del job.unreported[pod]
            elif job.connections.get(pod) is connection:
                del job.connections[pod]
                job.contacts[pod] = job.contacts[pod]._replace(connected=False)
                job.on_change()
        else:
            log.debug(
                "connection closed", extra={"address": self._unauthenticated.pop(connection), "cause": cause}
            )


def _encode(order: Order) -> bytes:
    """Encode an order as `protocol.messages.encode` does, but with msgspec, which is ten times as fast."""
    return msgspec.json.encode(order) + b"\n"


def _significant_fields(report: Report) -> object:
    """Return the parts of a report whose change should wake the planner.

    Of its progress, those are the end of start-up, the start or end of failing saves, and a collective
    timeout below the phase's limit.
    """
    progress = report.progress
    timeout = progress.collective_timeout
    start_up = (progress.has_printed,) if progress.began_at is None else None
    changes = (start_up, progress.failed_save_step is None)
    return _all_but_progress(report), changes, timeout, 0 < timeout < progress.phase_limit


def _keep_final_report(job: _JobState, pod: str, contact: LastReport) -> None:
    kept = next((each.report.attempt for each in job.departed.values()), 1)
    if contact.report.attempt > kept:
        job.departed.clear()
    if contact.report.attempt >= kept:
        job.departed[pod] = contact


def _check_membership(job: _JobState, pod: str) -> None:
    if pod not in job.pods:
        # It is gone, and its kubelet will end it; or not yet seen, and it will try again.
        raise ProtocolError("the pod does not belong to the job")


def _has_heard_all(job: _JobState, since: datetime) -> bool:
    return all(pod in job.contacts and job.contacts[pod].heard_at > since for pod in job.pods)


def _close_silent(connections: Collection[LineConnection], seconds: float) -> None:
    cutoff = asyncio.get_running_loop().time() - seconds
    for connection in [each for each in connections if each.heard_at < cutoff]:
        connection.close("timed out")


def _now() -> datetime:
    return datetime.now(timezone.utc)


def new_credential() -> tuple[str, dict[str, bytes]]:
    """Create a job's token. Return its hash, and the files that an agent needs: the token and its code.

    Only the hash goes in the job's status, so reading the status gives no access.
    """
    token = secrets.token_hex(32)
    return _digest(token), {launch.TOKEN_FILE: token.encode(), launch.BUNDLE_FILE: bundle.build()}


def _token_matches(token: str, credential: str) -> bool:
    return hmac.compare_digest(_digest(token).encode(), credential.encode())


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
