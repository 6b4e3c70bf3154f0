"""The blocking client's HTTP transport: pooled `http.client` connections, with retries."""

import selectors
import socket
import ssl
import threading
import time
import zlib
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPResponse, IncompleteRead

from torchrelay.kube.config import Config
from torchrelay.kube.config.address import ServerUrl
from torchrelay.kube.config.credentials import Credential
from torchrelay.kube.request import ProxyRefused, Request, WarningHandler, api_error

_TRANSPORT_ERRORS = (OSError, ValueError, HTTPException)
_MAX_IDLE_CONNECTIONS = 16
_MAX_IDLE_SECONDS = 30.0
# A load balancer may drop an idle connection silently. A request that cannot be resent does not risk that.
_MAX_IDLE_SECONDS_UNLESS_IDEMPOTENT = 2.0
# These keep a quiet log stream open through NAT, and end it within about a minute if the peer is gone.
_TCP_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class Transport:
    """Sends requests, renewing credentials after a 401 and waiting out Retry-After. Thread-safe."""

    def __init__(self, config: Config, warnings: WarningHandler) -> None:
        self._config = config
        self._warnings = warnings
        self._lock = threading.Lock()
        self._idle: list[_Connection] = []

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def fetch(self, request: Request) -> bytes:
        """Return the whole body of a successful response."""
        return self._read_all(request, self._open(request, streaming=False))

    def stream(self, request: Request, timeout: Callable[[], float | None]) -> Generator[bytes, None, None]:
        """Yield an empty chunk once the server accepts, then the body. `timeout()` limits each read."""
        with closing(self._open(request, streaming=True)) as connection:
            yield b""
            try:
                while chunk := connection.read(timeout()):
                    yield chunk
            except _TRANSPORT_ERRORS as error:
                raise request.unreachable(error) from error

    def _open(self, request: Request, *, streaming: bool) -> "_Connection":
        """Return a connection that holds a 2xx response with its body unread."""
        credential = self._config.credentials.current()
        while True:
            connection = self._attempt(request, credential, streaming=streaming)
            response = connection.response
            self._warnings.handle(response.getheader("Warning", "").encode("latin-1"))
            if 200 <= response.status < 300:
                return connection
            body = self._read_all(request, connection)
            error = api_error(body, response.status, response.getheader("Retry-After"))
            if request.should_renew(error):
                rejected, credential = credential, self._config.credentials.current(rejected=credential)
                if credential.has_same_identity(rejected):
                    raise error
            elif (delay := request.throttle_delay(error)) is not None:
                time.sleep(delay)
            else:
                raise error

    def _attempt(self, request: Request, credential: Credential, *, streaming: bool) -> "_Connection":
        """Send the request. If a pooled connection proves stale, resend it where that is safe."""
        tls = self._config.tls_context(credential.key_pair)
        headers = request.headers(credential, compressed=not streaming)
        pooled = None if streaming else self._take_idle(tls, request)
        while True:
            connection, sent = pooled, False
            try:
                connection = connection or _Connection(self._config, tls, request.seconds_left())
                connection.send(request, headers)
                sent = True
                connection.receive(request.seconds_left())
                return connection
            except BaseException as error:
                if connection:
                    connection.close()
                if not isinstance(error, _TRANSPORT_ERRORS):
                    raise
                if not pooled or isinstance(error, TimeoutError) or (sent and not request.idempotent):
                    raise request.unreachable(error, sent=sent) from error
                pooled = None

    def _read_all(self, request: Request, connection: "_Connection") -> bytes:
        """Read the response's body, and return the connection to the pool."""
        try:
            body = b"".join(iter(lambda: connection.read(request.seconds_left()), b""))
            if body and connection.response.getheader("Content-Encoding") == "gzip":
                body = zlib.decompress(body, wbits=zlib.MAX_WBITS | 16)
        except BaseException as error:
            connection.close()
            if isinstance(error, (*_TRANSPORT_ERRORS, zlib.error)):
                raise request.unreachable(error, sent=True) from error
            raise
        connection.response.close()
        connection.idle_since = time.monotonic()
        with self._lock:
            self._idle.append(connection)
            if len(self._idle) > _MAX_IDLE_CONNECTIONS:
                self._idle.pop(0).close()
        return body

    def _take_idle(self, tls: ssl.SSLContext | None, request: Request) -> "_Connection | None":
        max_idle = _MAX_IDLE_SECONDS if request.idempotent else _MAX_IDLE_SECONDS_UNLESS_IDEMPOTENT
        oldest = time.monotonic() - max_idle
        with self._lock:
            while self._idle:
                connection = self._idle.pop()
                if connection.tls is tls and connection.idle_since > oldest and connection.is_reusable():
                    return connection
                connection.close()
        return None


class _Connection:
    """One connection to the API server or its proxy, with its latest response."""

    response: HTTPResponse

    def __init__(self, config: Config, tls: ssl.SSLContext | None, timeout: float) -> None:
        self.tls = tls
        self.idle_since = 0.0
        self._host = config.address.origin.partition("://")[2]
        self._target_prefix = config.address.origin if config.proxy and not tls else ""
        self._http = HTTPConnection(config.address.host, config.address.port)
        # HTTPSConnection cannot check a certificate against tls-server-name, so it is given a ready socket.
        self._socket = self._http.sock = _connect(config, tls, timeout)

    def send(self, request: Request, headers: Iterable[tuple[str, str]]) -> None:
        self._socket.settimeout(request.seconds_left())
        target = self._target_prefix + request.target
        self._http.putrequest(request.method, target, skip_host=True, skip_accept_encoding=True)
        for name, value in [("Host", self._host), *headers]:
            self._http.putheader(name, value.encode())
        if request.body is not None or request.method in ("POST", "PUT", "PATCH"):
            self._http.putheader("Content-Length", len(request.body or b""))
        self._http.endheaders(request.body)

    def receive(self, timeout: float) -> None:
        """Wait for the response's headers."""
        self._socket.settimeout(timeout)
        self.response = self._http.getresponse()

    def read(self, timeout: float | None) -> bytes:
        """Return the next bytes of the body as soon as there are any, or b"" at its end."""
        if self.response.isclosed():
            return b""
        self._socket.settimeout(timeout)
        chunk = self.response.read1(1 << 16)
        if not chunk and self.response.length:  # Unlike `read`, `read1` accepts a truncated body.
            raise IncompleteRead(b"")
        return chunk

    def is_reusable(self) -> bool:
        """Return whether the connection is open and has no unread bytes. A closed one is readable too."""
        if self.response.will_close or (isinstance(self._socket, ssl.SSLSocket) and self._socket.pending()):
            return False
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            return not selector.select(0)

    def close(self) -> None:
        if hasattr(self, "response"):
            self.response.close()
        self._http.close()


def _connect(config: Config, tls: ssl.SSLContext | None, timeout: float) -> socket.socket:
    first_hop = config.proxy or config.address
    plain = socket.create_connection((first_hop.host, first_hop.port), timeout)
    try:
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_KEEPALIVE.items():
            if hasattr(socket, name):
                plain.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        if tls is None:
            return plain
        if config.proxy:
            _open_tunnel(plain, config.proxy, config.address)
        return tls.wrap_socket(plain, server_hostname=config.trust.server_name or config.address.host)
    except BaseException:
        plain.close()
        raise


def _open_tunnel(plain: socket.socket, proxy: ServerUrl, server: ServerUrl) -> None:
    """Send CONNECT to the proxy. `set_tunnel` would report a refusal's status only as text."""
    headers = {"Host": server.host_and_port}
    if proxy.authorization:
        headers["Proxy-Authorization"] = proxy.authorization
    http = HTTPConnection(proxy.host, proxy.port)
    http.sock = plain
    http.request("CONNECT", server.host_and_port, headers=headers)
    with HTTPResponse(plain) as response:  # `getresponse` would close the socket.
        response.begin()
    if response.status != 200:
        raise ProxyRefused(response.status)
