"""The agent's connection to the coordinator, and the size limit on its reports."""

from __future__ import annotations

import random
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Callable

from torchrelay.agent.logs.tail import last_lines
from torchrelay.agent.wakeup import WakeupPipe
from torchrelay.protocol import log_markers
from torchrelay.protocol.launch import AgentSettings
from torchrelay.protocol.messages import MAX_REPORT_BYTES, Hello, Order, Report, Tail, decode_order, encode

_MIN_BACKOFF_SECONDS = 0.02
_MAX_BACKOFF_SECONDS = 1
_CONNECT_SECONDS = 3
_WARN_AFTER_SECONDS = 2
_MISSED_HEARTBEATS = 4
_MIN_REPLY_SECONDS = 2
_MAX_ORDER_BYTES = 1024 * 1024
_LAST_REPORT_SECONDS = 1
_TEXT_CHARACTERS = 4096
_CHARACTERS_PER_FRAME = 64
_CHARACTERS_PER_GROUP = 16
_MIN_CHARACTERS = 64


class CoordinatorConnection:
    """Sends reports and receives orders on a background thread, and reconnects with backoff."""

    def __init__(
        self, settings: AgentSettings, hello: Hello, on_order: Callable[[], None], say: Callable[[str], None]
    ) -> None:
        self.orders: deque[Order] = deque()
        """Each order that differed from the one before. The main loop empties it."""
        self._settings = settings
        self._hello = encode(hello)
        self._on_order = on_order
        self._say = say
        self._wakeup = WakeupPipe()
        self._lock = threading.Lock()
        self._latest = b""
        self._waiting: deque[bytes] = deque(maxlen=1)
        self._delivered = threading.Event()
        self._last_order: Order | None = None
        self.answered_at = time.monotonic()
        self._pause = _MIN_BACKOFF_SECONDS
        self._has_warned = False
        self._would_block: tuple[type[OSError], ...] = (BlockingIOError,)
        threading.Thread(target=self._run, name="connection", daemon=True).start()

    def send(self, report: bytes) -> None:
        """Queue a report. Each is the whole state, so it replaces one that has not been sent yet."""
        with self._lock:
            self._latest = report
            self._waiting.append(report)
            self._delivered.clear()
        self._wakeup.wake()

    def wait_for_delivery(self) -> None:
        self._delivered.wait(_LAST_REPORT_SECONDS)

    def _run(self) -> None:
        while True:
            try:
                with self._connect() as connection:
                    self._exchange(connection)
            except (OSError, ValueError, TypeError, ImportError) as error:
                # A change of leader is routine, and not worth a line.
                if not self._has_warned and time.monotonic() - self.answered_at > _WARN_AFTER_SECONDS:
                    self._has_warned = True
                    address = f"{self._settings.host}:{self._settings.port}"
                    self._say(log_markers.unreachable_line(address, str(error)))
            time.sleep(self._pause * random.uniform(0.5, 1))
            self._pause = min(self._pause * 1.5, _MAX_BACKOFF_SECONDS)

    def _connect(self) -> socket.socket:
        connection = socket.create_connection((self._settings.host, self._settings.port), _CONNECT_SECONDS)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return self._secure(connection) if self._settings.fingerprint else connection
        except BaseException:
            connection.close()
            raise

    def _secure(self, connection: socket.socket) -> socket.socket:
        import hashlib
        import ssl

        self._would_block = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        # The pin stands in for both a name and an authority.
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        secured = context.wrap_socket(connection)
        if hashlib.sha256(secured.getpeercert(True) or b"").hexdigest() != self._settings.fingerprint.lower():
            secured.close()
            raise ConnectionError("its certificate is not the one that this job was given")
        return secured

    def _exchange(self, connection: socket.socket) -> None:
        """Send reports and read orders until the connection fails, which raises."""
        connection.setblocking(False)
        with self._lock:
            self._waiting.append(self._latest)
        unsent, received, unanswered = self._hello, b"", 0
        asked_at: float | None = None
        while True:
            if not unsent and self._waiting:
                unsent = self._waiting.pop()
                unanswered += bool(unsent)
                asked_at = asked_at or time.monotonic()
            with suppress(*self._would_block):
                unsent = unsent[connection.send(unsent) :] if unsent else unsent
            with suppress(*self._would_block):
                while True:
                    data = connection.recv(65536)
                    if not data or len(received) > _MAX_ORDER_BYTES:
                        raise ConnectionError("it closed the connection" if not data else "it sent too much")
                    *lines, received = (received + data).split(b"\n")
                    for line in lines:
                        self._handle_order(decode_order(line))
                        unanswered, asked_at = max(unanswered - 1, 0), None
            with self._lock:
                if not (unsent or unanswered or self._waiting):
                    self._delivered.set()
            if unsent or unanswered:
                asked_at = asked_at or time.monotonic()
            timeout = None if asked_at is None else asked_at + self._reply_timeout() - time.monotonic()
            if timeout is not None and timeout <= 0:
                raise TimeoutError("it does not answer")
            if unsent or not self._waiting:
                self._wakeup.wait(timeout, [connection.fileno()], [connection.fileno()] if unsent else [])

    def _reply_timeout(self) -> float:
        return max(_MISSED_HEARTBEATS * (self._last_order or Order()).heartbeat_seconds, _MIN_REPLY_SECONDS)

    def _handle_order(self, order: Order) -> None:
        self.answered_at, self._pause = time.monotonic(), _MIN_BACKOFF_SECONDS
        if self._has_warned:
            self._has_warned = False
            self._say(log_markers.CONNECTED_LINE)
        if order != self._last_order:
            self._last_order = order
            self.orders.append(order)
            self._on_order()


def encode_within_limit(report: Report) -> bytes:
    """Encode a report in under MAX_REPORT_BYTES.

    Texts are shortened first. Only then are ranks left out, starting with those that succeeded.
    """
    # Starting near the answer keeps a large report from holding up the agent's loop.
    ranks = min(report.ranks, MAX_REPORT_BYTES // _MIN_CHARACTERS)
    characters = min(_TEXT_CHARACTERS, MAX_REPORT_BYTES // ranks)
    while len(line := encode(_trim(report, characters, ranks))) >= MAX_REPORT_BYTES:
        if characters > _MIN_CHARACTERS:
            characters //= 2
        else:
            ranks //= 2
    return line


def _trim(report: Report, characters: int, ranks: int) -> Report:
    endings = report.endings
    if len(endings) > ranks:
        endings = sorted(endings, key=lambda each: (each.exit_code == 0, not each.signal))[:ranks]
    tails = report.progress.tails
    if len(tails) > ranks:
        failed = {each.rank for each in endings if each.exit_code != 0}
        tails = sorted(tails, key=lambda each: each.rank not in failed)[:ranks]
    depth = characters // _CHARACTERS_PER_FRAME
    return replace(
        report,
        cold_reason=report.cold_reason[:_TEXT_CHARACTERS],
        endings=[
            replace(
                each,
                error=each.error[:characters],
                error_type=each.error_type[:characters],
                detail=each.detail[:characters],
                place=each.place[-characters:],
                traceback=each.traceback[-characters:],
            )
            for each in endings
        ],
        stacks=report.stacks
        and [
            replace(
                each,
                frames=[frame[-characters:] for frame in each.frames[:depth]],
                text="",
                collectives=dict(islice(each.collectives.items(), characters // _CHARACTERS_PER_GROUP)),
            )
            for each in report.stacks[:ranks]
        ],
        kept_files=[each[-_TEXT_CHARACTERS:] for each in report.kept_files],
        ungrouped_ranks=report.ungrouped_ranks[:ranks],
        progress=replace(
            report.progress,
            ranks=report.progress.ranks[:ranks],
            profiles=report.progress.profiles[:ranks],
            gpus=report.progress.gpus[:ranks],
            tails=[Tail(each.rank, last_lines(each.text, characters)) for each in tails],
        ),
    )
