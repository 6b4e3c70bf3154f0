"""Blocking connections to the API server, and the pool that keeps them alive."""

import selectors
import socket
import ssl
import threading
import time
from collections.abc import Iterable
from typing import Any

from torchrelay.kube.config import Config
from torchrelay.kube.config.address import ServerUrl
from torchrelay.kube.http1 import Answer, tunnel_request
from torchrelay.kube.http1 import request as encode
from torchrelay.kube.request import ProxyRefused, Request

TRANSPORT_ERRORS = (OSError, ValueError)
MAX_IDLE_CONNECTIONS = 16
MAX_IDLE_SECONDS = 30.0
# A load balancer may drop an idle connection unannounced. What cannot be sent twice does not risk that.
MAX_IDLE_SECONDS_IF_UNREPEATABLE = 2.0


class Connection:
    def __init__(self, config: Config, tls: ssl.SSLContext | None, timeout: float) -> None:
        self.tls = tls
        self.idle_since = 0.0
        self._config = config
        self._socket = _connect(config, tls, timeout)
        self._answer: Answer | None = None

    def send(self, request: Request, headers: Iterable[tuple[str, str]]) -> None:
        self._answer = None
        self._socket.settimeout(request.seconds_left())
        self._socket.sendall(encode(self._config, request, headers, has_tls=bool(self.tls)))

    def receive(self, timeout: float) -> Answer:
        self._socket.settimeout(timeout)
        self._answer = _await_answer(self._socket)
        return self._answer

    def read(self, timeout: float | None) -> bytes:
        """The next bytes of the answer as soon as there are any; empty at its end."""
        self._socket.settimeout(timeout)
        return self._answer.read() if self._answer else b""

    def is_reusable(self) -> bool:
        """An idle connection with something to read has been closed by the other end."""
        if not (self._answer and self._answer.leaves_connection_open):
            return False
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            return not selector.select(0)

    def close(self) -> None:
        self._socket.close()


class Pool:
    """Idle connections. One that is taken belongs to a single thread until it is given back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[Connection] = []

    def take(self, tls: ssl.SSLContext | None, *, idempotent: bool) -> Connection | None:
        oldest = time.monotonic() - (MAX_IDLE_SECONDS if idempotent else MAX_IDLE_SECONDS_IF_UNREPEATABLE)
        with self._lock:
            while self._idle:
                connection = self._idle.pop()
                if connection.tls is tls and connection.idle_since > oldest and connection.is_reusable():
                    return connection
                connection.close()
        return None

    def give_back(self, connection: Connection) -> None:
        connection.idle_since = time.monotonic()
        with self._lock:
            self._idle.append(connection)
            if len(self._idle) > MAX_IDLE_CONNECTIONS:
                self._idle.pop(0).close()

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()


def _connect(config: Config, tls: ssl.SSLContext | None, timeout: float) -> socket.socket:
    first_hop = config.proxy or config.address
    plain = socket.create_connection((_ascii(first_hop.host), first_hop.port), timeout)
    try:
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _enable_keepalive(plain)
        if tls is None:
            return plain
        if config.proxy:
            _open_tunnel(plain, config.proxy, config.address)
        return tls.wrap_socket(plain, server_hostname=_ascii(config.trust.server_name or config.address.host))
    except BaseException:
        plain.close()
        raise


def _enable_keepalive(connection: socket.socket) -> None:
    """Keeps a quiet log stream open through NAT, and ends it within about a minute if the peer is gone."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (
        ("TCP_KEEPIDLE", 30),
        ("TCP_KEEPALIVE", 30),
        ("TCP_KEEPINTVL", 10),
        ("TCP_KEEPCNT", 3),
    ):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _open_tunnel(connection: socket.socket, proxy: ServerUrl, server: ServerUrl) -> None:
    connection.sendall(tunnel_request(proxy, server))
    if (status := _await_answer(connection).status) != 200:
        raise ProxyRefused(status)


def _await_answer(connection: socket.socket) -> Answer:
    return Answer(lambda: connection.recv(1 << 16))


def _ascii(host: str) -> Any:
    """Given text, `socket` and `ssl` load the IDNA codec, which few names need."""
    return host.encode() if host.isascii() else host
