"""The asyncio client."""

import asyncio
import math
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from torchrelay.kube.async_connection import Connection, Pool
from torchrelay.kube.config import Config
from torchrelay.kube.config.credentials import Credential
from torchrelay.kube.connection import TRANSPORT_ERRORS
from torchrelay.kube.errors import KubeError
from torchrelay.kube.pacing import RateLimit, wait_until
from torchrelay.kube.request import (
    ANY_JSON,
    DEFAULT_TIMEOUT,
    JSON,
    Params,
    Request,
    WarningHandler,
    api_error,
    not_the_api,
)

if TYPE_CHECKING:
    from aiohttp import ClientWebSocketResponse


def _always() -> bool:
    return True


class AsyncApi:
    """Use it in `async with`. Every failure is a KubeError. `notify` gets the server's warnings.

    With `qps`, that many requests leave in a second, after a first `burst`. Streams do not count.
    """

    def __init__(
        self,
        config: Config,
        qps: float | None = None,
        burst: int | None = None,
        *,
        notify: Callable[[str], None] | None = None,
    ) -> None:
        self.config = config
        self._warnings = WarningHandler(notify)
        self._limit = RateLimit(qps, burst or math.ceil(qps)) if qps else None
        self._pool: Pool | None = None
        self._renewing = asyncio.Lock()

    async def __aenter__(self) -> "AsyncApi":
        self._pool = Pool()
        return self

    async def __aexit__(self, *exception: object) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()
            await asyncio.sleep(0)  # A transport lets go of its socket in the loop's next step.

    async def request(
        self,
        method: str,
        path: str,
        *,
        params: Params | None = None,
        body: object = None,
        content_type: str = JSON,
        timeout: float = DEFAULT_TIMEOUT,
        accept: str = ANY_JSON,
        allowed: Callable[[], bool] = _always,
    ) -> bytes:
        """The answer's raw body. A POST or PATCH that may have arrived is not resent.

        The request is held back for as long as `allowed` is false.
        """
        request = Request(
            self.config,
            method,
            path,
            params=params,
            body=body,
            content_type=content_type,
            timeout=timeout,
            accept=accept,
        )
        connection = await self._open(request, streaming=False, allowed=allowed)
        is_page = connection.header(b"content-type").startswith("text/html")
        answer = await self._read_all(request, connection)
        if is_page:
            raise not_the_api(self.config.server)
        return answer

    async def stream(
        self, path: str, *, params: Params | None = None, timeout: float
    ) -> AsyncGenerator[bytes, None]:
        """An empty chunk once the server accepts, then the body. `timeout` limits each silence."""
        request = Request(self.config, "GET", path, params=params, timeout=min(timeout, DEFAULT_TIMEOUT))
        connection = await self._open(request, streaming=True, allowed=_always)
        has_ended = False
        try:
            chunk = b""
            while not has_ended:
                yield chunk
                try:
                    chunk = await connection.read(timeout)
                except TRANSPORT_ERRORS as error:
                    raise request.unreachable(error) from error
                has_ended = not chunk
        finally:
            self._release(connection, reuse=has_ended)

    @asynccontextmanager
    async def websocket(
        self, path: str, *, params: Sequence[tuple[str, str]], protocols: Sequence[str]
    ) -> AsyncIterator["ClientWebSocketResponse"]:
        from torchrelay.kube.websocket import connect  # Loads aiohttp, which is slow and large.

        request = Request(self.config, "GET", path, params=params)
        async with connect(self.config, request, await self._credential(), protocols) as socket:
            yield socket

    async def _open(self, request: Request, *, streaming: bool, allowed: Callable[[], bool]) -> Connection:
        """A connection on which the server has accepted the call."""
        credential = await self._credential()
        while True:
            if self._limit and not streaming:
                await self._limit.wait()
            connection = await self._attempt(request, credential, streaming, allowed)
            self._warnings.handle(connection.header(b"warning"))
            status = connection.status
            if 200 <= status < 300:
                return connection
            retry_after = connection.header(b"retry-after")
            error = api_error(await self._read_all(request, connection), status, retry_after)
            if request.should_renew(error):
                rejected, credential = credential, await self._credential(rejected=credential)
                if credential.has_same_identity(rejected):
                    raise error
            elif (delay := request.throttle_delay(error)) is not None:
                await asyncio.sleep(delay)
            else:
                raise error

    async def _attempt(
        self, request: Request, credential: Credential, streaming: bool, allowed: Callable[[], bool]
    ) -> Connection:
        if self._pool is None:
            raise KubeError("this AsyncApi is not open; use it inside `async with`")
        tls = self.config.tls_context(credential.key_pair)
        headers = [*request.headers(credential), ("Accept-Encoding", "identity" if streaming else "gzip")]
        kept_alive = self._pool.take(tls)
        while True:
            connection, sent = kept_alive or Connection(self.config, tls), False
            try:
                if not kept_alive:
                    await connection.open(request.seconds_left())
                await wait_until(allowed)
                connection.send(request, headers)
                sent = True
                await connection.receive(request.seconds_left())
                return connection
            except BaseException as error:
                connection.close()
                if not isinstance(error, TRANSPORT_ERRORS):
                    raise
                if not request.should_resend(error, kept_alive=kept_alive is not None, sent=sent):
                    raise request.unreachable(error, sent=sent) from error
                kept_alive = None

    async def _read_all(self, request: Request, connection: Connection) -> bytes:
        try:
            chunks = []
            while chunk := await connection.read(request.seconds_left()):
                chunks.append(chunk)
            body = b"".join(chunks)
            if body and connection.header(b"content-encoding") == "gzip":
                body = zlib.decompress(body, wbits=zlib.MAX_WBITS | 16)
            return body
        except (*TRANSPORT_ERRORS, zlib.error) as error:
            raise request.unreachable(error, sent=True) from error
        finally:
            self._release(connection)

    def _release(self, connection: Connection, *, reuse: bool = True) -> None:
        if reuse and self._pool and connection.is_reusable:
            self._pool.give_back(connection)
        else:
            connection.close()

    async def _credential(self, rejected: Credential | None = None) -> Credential:
        if rejected is None and (held := self.config.credentials.cached()):
            return held
        # The lock keeps a slow plug-in from tying up a thread for every waiting request.
        async with self._renewing:
            held = self.config.credentials.cached()
            if held is not None and held is not rejected:
                return held
            return await asyncio.to_thread(self.config.credentials.current, rejected)
