"""The asyncio Kubernetes client, on aiohttp."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from torchrelay.kube.config import Config
from torchrelay.kube.config.credentials import Credential
from torchrelay.kube.errors import ApiError, Unreachable
from torchrelay.kube.request import (
    DEFAULT_TIMEOUT,
    JSON,
    Params,
    ProxyRefused,
    Request,
    WarningHandler,
    api_error,
    not_the_api,
)

_TRANSPORT_ERRORS = (
    aiohttp.ClientError,
    aiohttp.http.HttpProcessingError,
    asyncio.TimeoutError,
    OSError,
    ValueError,
)
_POLL_SECONDS = 0.05


class AsyncApi:
    """An API client to use in `async with`. Every failure is a KubeError.

    `qps` limits the requests per second, after a first `burst`. Streams do not count. `notify` gets the
    server's warnings. Every request but a GET is held back while `may_write()` is false.
    """

    def __init__(
        self,
        config: Config,
        qps: float | None = None,
        burst: int | None = None,
        *,
        notify: Callable[[str], None] | None = None,
        may_write: Callable[[], bool] = lambda: True,
    ) -> None:
        self.config = config
        self.may_write = may_write
        self._warnings = WarningHandler(notify)
        self._limiter = RateLimiter(qps, burst or math.ceil(qps)) if qps else None
        self._renewing = asyncio.Lock()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # Callers limit themselves, and watches never end.
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )

    async def __aenter__(self) -> "AsyncApi":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def request(self, method: str, path: str, **options: Any) -> bytes:
        """Send a request and return the response's raw body. `options` are those of `Request`."""
        request = Request(self.config, method, path, **options)
        response = await self._open(request)
        content = await _read_all(request, response)
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise not_the_api(self.config.server)
        return content

    async def stream(
        self, path: str, *, params: Params | None = None, timeout: float
    ) -> AsyncGenerator[bytes, None]:
        """Yield an empty chunk once the server accepts, then the body. `timeout` limits each read."""
        request = Request(self.config, "GET", path, params=params, timeout=min(timeout, DEFAULT_TIMEOUT))
        async with await self._open(request, read_timeout=timeout) as response:
            yield b""
            try:
                while chunk := await response.content.readany():
                    yield chunk
            except _TRANSPORT_ERRORS as error:
                raise _unreachable(request, error) from None

    @asynccontextmanager
    async def websocket(
        self, path: str, *, params: Sequence[tuple[str, str]], protocols: Sequence[str]
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        request = Request(self.config, "GET", path, params=params)
        options = self._options(request, await self._credential(), compressed=False)
        try:
            opening = self._session.ws_connect(protocols=protocols, max_msg_size=0, **options)
            socket = await asyncio.wait_for(opening, request.seconds_left())
        except aiohttp.WSServerHandshakeError as error:
            refused = request.target.partition("?")[0]
            raise ApiError(error.status, message=f"the server refused to open {refused}") from None
        except _TRANSPORT_ERRORS as error:
            raise _unreachable(request, error) from None
        async with socket:
            yield socket

    async def _open(self, request: Request, read_timeout: float | None = None) -> aiohttp.ClientResponse:
        """Return a 2xx response with its body unread. Only a stream has a `read_timeout`."""
        credential = await self._credential()
        while True:
            if self._limiter and read_timeout is None:
                await self._limiter.wait()
            response = await self._attempt(request, credential, read_timeout)
            warnings = ", ".join(response.headers.getall("Warning", ()))
            self._warnings.handle(warnings.encode(errors="surrogateescape"))
            if 200 <= response.status < 300:
                return response
            body = await _read_all(request, response)
            error = api_error(body, response.status, response.headers.get("Retry-After"))
            if request.should_renew(error):
                rejected, credential = credential, await self._credential(rejected=credential)
                if credential.has_same_identity(rejected):
                    raise error
            elif (delay := request.throttle_delay(error)) is not None:
                await asyncio.sleep(delay)
            else:
                raise error

    async def _attempt(
        self, request: Request, credential: Credential, read_timeout: float | None
    ) -> aiohttp.ClientResponse:
        """Send the request. aiohttp resends an idempotent one once if the connection closes."""
        options = self._options(request, credential, compressed=read_timeout is None)
        body = None if request.method == "GET" else _FencedBody(request.body or b"", self.may_write)
        if read_timeout is None:
            timeout = aiohttp.ClientTimeout(total=request.seconds_left(), ceil_threshold=math.inf)
        else:
            timeout = aiohttp.ClientTimeout(connect=request.seconds_left(), sock_read=read_timeout)
        try:
            return await self._session.request(
                request.method, data=body, timeout=timeout, allow_redirects=False, **options
            )
        except _TRANSPORT_ERRORS as error:
            raise _unreachable(request, error, sent=bool(body and body.was_sent)) from None

    def _options(self, request: Request, credential: Credential, *, compressed: bool) -> dict[str, Any]:
        """Return aiohttp's arguments for the URL, headers, TLS and proxy."""
        proxy, tls = self.config.proxy, self.config.tls_context(credential.key_pair)
        tunnel_authorization = proxy.authorization if proxy and tls else None
        return {
            "url": URL(self.config.address.origin + request.target, encoded=True),
            "headers": request.headers(credential, compressed=compressed),
            "ssl": tls or True,
            "server_hostname": self.config.trust.server_name if tls else None,
            "proxy": proxy.origin if proxy else None,
            "proxy_headers": {"Proxy-Authorization": tunnel_authorization} if tunnel_authorization else None,
        }

    async def _credential(self, rejected: Credential | None = None) -> Credential:
        if rejected is None and (cached := self.config.credentials.cached()):
            return cached
        # The lock keeps a slow plug-in from tying up a thread for every waiting request.
        async with self._renewing:
            cached = self.config.credentials.cached()
            if cached is not None and cached is not rejected:
                return cached
            return await asyncio.to_thread(self.config.credentials.current, rejected)


class RateLimiter:
    """A token bucket that admits `burst` requests at once and `per_second` after that, in order."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._interval = 1 / per_second
        self._head_start = (burst - 1) * self._interval
        self._next_at = float("-inf")

    async def wait(self) -> None:
        now = time.monotonic()
        admitted_at = max(self._next_at, now - self._head_start)
        self._next_at = admitted_at + self._interval
        if admitted_at > now:
            await asyncio.sleep(admitted_at - now)


async def wait_until(allowed: Callable[[], bool]) -> None:
    """Wait until `allowed()` is true, and return in that same step of the event loop."""
    while not allowed():
        await asyncio.sleep(_POLL_SECONDS)


class _FencedBody(aiohttp.Payload):
    """A request body that is written only while `allowed()` is true.

    aiohttp sends the headers together with the body, so this check comes after connecting and just before the
    first byte leaves. An operator that lost its Lease during a slow handshake therefore sends nothing.
    """

    def __init__(self, content: bytes, allowed: Callable[[], bool]) -> None:
        super().__init__(content, content_type=JSON)
        self._size = len(content)
        self._allowed = allowed
        self.was_sent = False

    async def write(self, writer: AbstractStreamWriter) -> None:
        await wait_until(self._allowed)
        self.was_sent = True
        await writer.write(self._value)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._value, encoding, errors)


async def _read_all(request: Request, response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.read()
    except _TRANSPORT_ERRORS as error:
        raise _unreachable(request, error, sent=True) from None


def _unreachable(request: Request, error: BaseException, *, sent: bool = False) -> Unreachable:
    """Translate aiohttp's error. Do not chain it: its repr can hold the request's credentials."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        error = ProxyRefused(error.status)
    elif isinstance(error, aiohttp.ClientConnectorCertificateError):
        error = error.certificate_error
    elif isinstance(error, aiohttp.ClientConnectorError):
        error = error.os_error
    elif isinstance(error, asyncio.TimeoutError):
        error = TimeoutError()
    return request.unreachable(error, sent=sent)
