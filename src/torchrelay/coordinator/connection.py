"""Accept agents' connections, split them into lines, and decode and validate their messages.

It avoids asyncio's streams: under TLS they hold 256 KiB for each connection, and wake a task for each line.
An agent runs beside the user's code, so nothing that it sends is trusted.
"""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable

import msgspec

from torchrelay.protocol.messages import VERSION, Hello, Report

log = logging.getLogger(__name__)

_READ_BYTES = 1 << 16
"""More than a TLS record, so that none is left half-read where the event loop cannot see it."""
_MAX_UNSENT_BYTES = 1 << 19
"""Room for a few orders that carry the job's status."""
_BURST_SECONDS = 0.02
_PAUSE_SECONDS = 0.5
_HELLO = msgspec.json.Decoder(Hello)
_REPORT = msgspec.json.Decoder(Report)
_MAX_SECONDS = 10**9
_MAX_UNIX_TIME = 10**10


class LineConnection:
    """A rate-limited connection that delivers whole lines.

    Its owner sets `on_line`, which may raise ProtocolError, and `max_line_bytes`. `on_close` runs once.
    """

    on_line: Callable[[bytes], None]
    max_line_bytes: int

    def __init__(
        self,
        peer: socket.socket,
        tls: ssl.SSLContext | None,
        on_close: Callable[["LineConnection", str], None],
    ) -> None:
        peer.setblocking(False)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The first reads make the handshake.
        self._socket = tls.wrap_socket(peer, server_side=True, do_handshake_on_connect=False) if tls else peer
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._unread, self._unsent = bytearray(), b""
        self._busy_until = 0.0
        self._closed = False
        self.heard_at = self._loop.time()
        """When its last whole line came, by the event loop's clock."""
        self._loop.add_reader(self._socket.fileno(), self._read)

    def send(self, line: bytes) -> None:
        """Send a line. A peer that leaves too much unread is disconnected."""
        is_waiting = bool(self._unsent)
        self._unsent += line
        if not is_waiting:
            self._write()
        elif len(self._unsent) > _MAX_UNSENT_BYTES:
            self.close("the peer's buffer is full")

    def close(self, cause: str) -> None:
        if not self._closed:
            self._closed = True
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
            del self.on_line  # It refers back to this connection.
            self._on_close(self, cause)

    def _write(self) -> None:
        try:
            while self._unsent:
                self._unsent = self._unsent[self._socket.send(self._unsent) :]
        except (BlockingIOError, ssl.SSLWantWriteError):
            self._loop.add_writer(self._socket.fileno(), self._write_rest)
        except OSError as error:
            self.close(repr(error))

    def _write_rest(self) -> None:
        self._loop.remove_writer(self._socket.fileno())
        self._write()

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except (BlockingIOError, ssl.SSLWantReadError):
            return
        except OSError as error:
            self.close(repr(error))
            return
        if not data:
            self.close("closed by the peer")
            return
        self._unread += data
        if b"\n" in data or len(self._unread) >= self.max_line_bytes:
            self._dispatch_lines()

    def _dispatch_lines(self) -> None:
        while not self._closed and (length := self._unread.find(b"\n", 0, self.max_line_bytes) + 1):
            now = self._loop.time()
            if self._busy_until - now > _BURST_SECONDS:  # No one peer can have much of the loop.
                self._loop.remove_reader(self._socket.fileno())
                self._loop.call_at(self._busy_until, self._resume)
                return
            self._busy_until, self.heard_at = max(self._busy_until, now) + 0.001 + length / 1e7, now
            line = bytes(self._unread[:length])
            del self._unread[:length]
            try:
                self.on_line(line)
            except ProtocolError as error:
                self.close(str(error))
        if len(self._unread) >= self.max_line_bytes:
            self.close("line too long")

    def _resume(self) -> None:
        if not self._closed:
            self._loop.add_reader(self._socket.fileno(), self._read)
            self._dispatch_lines()


async def accept_all(listener: socket.socket, on_peer: Callable[[socket.socket, str], None]) -> None:
    """Give each new connection and its address to `on_peer`, until cancelled. The socket stays open."""
    listener.setblocking(False)
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    while True:
        try:
            peer, (address, *_) = listener.accept()
        except BlockingIOError:
            # Not sock_accept: cancelled at the wrong moment, that drops a peer and logs a traceback.
            readable.clear()
            loop.add_reader(descriptor := listener.fileno(), readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(descriptor)
        except OSError as error:
            # A local supervisor's log shows no fields, so the message has the cause too.
            log.warning("cannot accept an agent (%s)", error.strerror, extra={"error": error})
            await asyncio.sleep(_PAUSE_SECONDS)
        else:
            on_peer(peer, address)
            await asyncio.sleep(0)


class ProtocolError(Exception):
    """The peer sent something invalid. Its connection is closed, and the message has no effect."""


def read_hello(line: bytes) -> Hello:
    try:
        hello = _HELLO.decode(line)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ProtocolError("invalid hello") from error
    if hello.version > VERSION:
        raise ProtocolError(f"unsupported protocol version {hello.version}; upgrade the operator")
    return hello


def read_report(line: bytes) -> Report:
    """Decode a report, and check that each of its numbers fits the status and the clock."""
    try:
        report = _REPORT.decode(line)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ProtocolError("invalid report") from error
    progress = report.progress
    moments = (
        progress.output_at,
        progress.printed_at,
        progress.stepped_at,
        progress.ended_at,
        progress.began_at,
        progress.finished_at,
    )
    spans = (progress.saving_seconds, progress.redone_seconds, progress.longest_pause)
    steps = (progress.step, progress.saved_step, progress.first_step, progress.failed_save_step)
    if not (
        1 <= report.ranks <= 9999
        and 0 <= report.port <= 65535
        and 0 <= report.attempt < 2**31
        and _are_within(
            _MAX_SECONDS, progress.elapsed, progress.phase_limit, progress.saved_at, *moments, *spans
        )
        and _are_within(
            2**63 - 1,
            *steps,
            progress.snapshot_step,
            progress.optimizer_steps,
            progress.largest_bytes,
            progress.total_steps,
        )
        and _are_within(2**63 / 1000, progress.collective_timeout)
        and _are_within(2**63, progress.steps_per_second)
        and all(_are_within(2**32, *vars(each).values()) for each in (*progress.profiles, *progress.gpus))
        and _are_within(_MAX_UNIX_TIME, progress.training_since)
        and _are_within(255, *[ending.exit_code for ending in report.endings])
    ):
        raise ProtocolError("a number in the report is out of range")
    return report


def _are_within(highest: float, *values: float | None) -> bool:
    for value in values:  # noqa: SIM110 (every heartbeat comes here, and a generator is slow)
        if value and not 0 <= value <= highest:
            return False
    return True
