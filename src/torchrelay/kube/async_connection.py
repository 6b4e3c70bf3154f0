"""Connections to the API server, and the pool that keeps them alive.

The operator's work is mostly small requests, and through aiohttp each takes nearly twice the CPU.
"""

import asyncio
import ssl
import time
from collections.abc import Iterable
from typing import cast

from torchrelay.kube.config import Config
from torchrelay.kube.http1 import BadAnswer, Reading, tunnel_request
from torchrelay.kube.http1 import request as encode
from torchrelay.kube.request import ProxyRefused, Request

_MAX_UNREAD_BYTES = 1 << 20
_MAX_IDLE_CONNECTIONS = 100
_MAX_IDLE_SECONDS = 15.0


class Connection(asyncio.Protocol):
    """One request at a time. Every failure is an OSError or a ValueError."""

    def __init__(self, config: Config, tls: ssl.SSLContext | None) -> None:
        self.tls = tls
        self.idle_since = 0.0
        self._answer = Reading()
        self._config = config
        self._transport: asyncio.Transport | None = None
        self._unread = 0
        self._failure: OSError | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def status(self) -> int:
        """Of the answer, once its head has come."""
        return self._answer.status

    @property
    def is_reusable(self) -> bool:
        return self._answer.leaves_connection_open and not self._failure

    async def open(self, timeout: float) -> None:
        # Before Python 3.12, `wait_for` may swallow a cancellation, and a watch would then never end.
        opening = asyncio.create_task(self._connect())
        try:
            await asyncio.wait([opening], timeout=timeout)
        finally:
            is_late = opening.cancel()
        if is_late:
            raise TimeoutError
        opening.result()

    async def _connect(self) -> None:
        loop, address, proxy = asyncio.get_running_loop(), self._config.address, self._config.proxy
        name = self._config.trust.server_name or address.host
        if self.tls and not proxy:
            await loop.create_connection(
                lambda: self, address.host, address.port, ssl=self.tls, server_hostname=name
            )
        else:
            await loop.create_connection(lambda: self, (proxy or address).host, (proxy or address).port)
        if self.tls and proxy:
            self._write(tunnel_request(proxy, address))
            await self.receive(None)
            if self.status != 200:
                raise ProxyRefused(self.status)
            self._transport = await loop.start_tls(
                self._live_transport(), self, self.tls, server_hostname=name
            )

    def send(self, request: Request, headers: Iterable[tuple[str, str]]) -> None:
        self._write(encode(self._config, request, headers, has_tls=bool(self.tls)))

    async def receive(self, timeout: float | None) -> None:
        """Wait for the answer's head."""
        while not self.status:
            await self._wait(timeout)

    async def read(self, timeout: float) -> bytes:
        """The next bytes of the answer as soon as there are any; empty at its end."""
        while not (self._answer.body or self._answer.is_complete):
            await self._wait(timeout)
        if self._unread > _MAX_UNREAD_BYTES and self._transport:
            self._transport.resume_reading()
        self._unread = 0
        return self._answer.take_body()

    def header(self, name: bytes) -> str:
        return self._answer.header(name)

    def close(self) -> None:
        self._fail(BadAnswer("the connection was closed"))

    def _write(self, message: bytes) -> None:
        self._answer, self._unread = Reading(), 0
        self._live_transport().write(message)

    def _live_transport(self) -> asyncio.Transport:
        if self._failure or self._transport is None:
            raise self._failure or BadAnswer("the server closed the connection")
        return self._transport

    async def _wait(self, timeout: float | None) -> None:
        if self._failure:
            raise self._failure
        loop = asyncio.get_running_loop()
        self._waiter = loop.create_future()
        timer = None if timeout is None else loop.call_later(timeout, self._fail, TimeoutError())
        try:
            await self._waiter
        finally:
            if timer:
                timer.cancel()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, failure: OSError) -> None:
        self._failure = self._failure or failure
        if self._transport:
            self._transport.abort()
            self._transport = None
        self._wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        answer = self._answer
        self._unread += len(data)
        try:
            answer.feed(data)
        except BadAnswer as failure:
            self._fail(failure)
        if answer.has_excess:
            self.close()
        if self._transport and self._unread > _MAX_UNREAD_BYTES and answer.body and not answer.is_complete:
            self._transport.pause_reading()
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        if not (error or self._failure):
            try:
                self._answer.feed_end()
            except BadAnswer as failure:
                error = failure
        self._fail(error if isinstance(error, OSError) else BadAnswer("the server closed the connection"))


class Pool:
    """Idle connections. The one last used is taken first, so a burst's extra ones expire."""

    def __init__(self) -> None:
        self._idle: list[Connection] = []

    def take(self, tls: ssl.SSLContext | None) -> Connection | None:
        oldest = time.monotonic() - _MAX_IDLE_SECONDS
        while self._idle:
            connection = self._idle.pop()
            if connection.is_reusable and connection.tls is tls and connection.idle_since > oldest:
                return connection
            connection.close()
        return None

    def give_back(self, connection: Connection) -> None:
        connection.idle_since = time.monotonic()
        self._idle.append(connection)
        if len(self._idle) > _MAX_IDLE_CONNECTIONS:
            self._idle.pop(0).close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
