"""Carries a call over blocking connections until it is accepted or must be given up."""

import time
import zlib
from collections.abc import Callable, Generator

from torchrelay.kube.config import Config
from torchrelay.kube.config.credentials import Credential
from torchrelay.kube.connection import TRANSPORT_ERRORS, Connection, Pool
from torchrelay.kube.http1 import Answer
from torchrelay.kube.request import Request, WarningHandler, api_error


class Transport:
    def __init__(self, config: Config, warnings: WarningHandler) -> None:
        self._config = config
        self._warnings = warnings
        self._pool = Pool()

    def close(self) -> None:
        self._pool.close()

    def fetch(self, request: Request) -> bytes:
        """The whole body of a successful answer."""
        return self._read_all(request, *self._open(request, streaming=False))

    def stream(self, request: Request, patience: Callable[[], float | None]) -> Generator[bytes, None, None]:
        """An empty chunk once the server accepts, then the body. `patience` limits each wait for more."""
        connection, _ = self._open(request, streaming=True)
        try:
            chunk = b""
            while True:
                yield chunk
                try:
                    chunk = connection.read(patience())
                except TRANSPORT_ERRORS as error:
                    raise request.unreachable(error) from error
                if not chunk:
                    return
        finally:
            connection.close()

    def _open(self, request: Request, *, streaming: bool) -> tuple[Connection, Answer]:
        credential = self._config.credentials.current()
        while True:
            connection, response = self._attempt(request, credential, streaming=streaming)
            self._warnings.handle(response.header(b"warning"))
            if 200 <= response.status < 300:
                return connection, response
            body = self._read_all(request, connection, response)
            error = api_error(body, response.status, response.header(b"retry-after"))
            if request.should_renew(error):
                rejected, credential = credential, self._config.credentials.current(rejected=credential)
                if credential.has_same_identity(rejected):
                    raise error
            elif (delay := request.throttle_delay(error)) is not None:
                time.sleep(delay)
            else:
                raise error

    def _attempt(
        self, request: Request, credential: Credential, *, streaming: bool
    ) -> tuple[Connection, Answer]:
        tls = self._config.tls_context(credential.key_pair)
        headers = [*request.headers(credential), ("Accept-Encoding", "identity" if streaming else "gzip")]
        kept_alive = None if streaming else self._pool.take(tls, idempotent=request.idempotent)
        while True:
            connection, sent = kept_alive, False
            try:
                connection = connection or Connection(self._config, tls, request.seconds_left())
                connection.send(request, headers)
                sent = True
                return connection, connection.receive(request.seconds_left())
            except BaseException as error:
                if connection:
                    connection.close()
                if not isinstance(error, TRANSPORT_ERRORS):
                    raise
                if not request.should_resend(error, kept_alive=kept_alive is not None, sent=sent):
                    raise request.unreachable(error, sent=sent) from error
                kept_alive = None

    def _read_all(self, request: Request, connection: Connection, response: Answer) -> bytes:
        try:
            body = b"".join(iter(lambda: connection.read(request.seconds_left()), b""))
            if body and response.header(b"content-encoding") == "gzip":
                body = zlib.decompress(body, wbits=zlib.MAX_WBITS | 16)
        except BaseException as error:
            connection.close()
            if isinstance(error, (*TRANSPORT_ERRORS, zlib.error)):
                raise request.unreachable(error, sent=True) from error
            raise
        self._pool.give_back(connection)
        return body
