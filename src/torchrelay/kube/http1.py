"""HTTP/1.1 for both clients, parsed by llhttp. `http.client` would add a tenth to a command's time."""

import re
from collections.abc import Callable, Iterable

import httptools

from torchrelay.kube.config import Config
from torchrelay.kube.config.address import ServerUrl
from torchrelay.kube.request import Request

_MAX_HEADER_BYTES = 1 << 20


class BadAnswer(OSError):
    """What came is not HTTP, or stops short."""


def request(config: Config, request: Request, headers: Iterable[tuple[str, str]], *, has_tls: bool) -> bytes:
    origin = config.address.origin
    headers = [("Host", origin.partition("://")[2]), *headers]
    if request.body is not None or request.method in ("POST", "PUT", "PATCH"):
        headers.append(("Content-Length", str(len(request.body or b""))))
    target = origin + request.target if config.proxy and not has_tls else request.target
    return _head(request.method, target, headers) + (request.body or b"")


def tunnel_request(proxy: ServerUrl, server: ServerUrl) -> bytes:
    headers = [("Host", server.host_and_port)]
    if proxy.authorization:
        headers.append(("Proxy-Authorization", proxy.authorization))
    return _head("CONNECT", server.host_and_port, headers)


def _head(method: str, target: str, headers: Iterable[tuple[str, str]]) -> bytes:
    lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers)]
    if re.search(r"[\r\n\0]", "".join(lines)):
        raise ValueError("a header holds a line break")
    return "\r\n".join([*lines, "", ""]).encode()


class Reading:
    """One response, as its bytes come in. No I/O."""

    def __init__(self) -> None:
        self.status = 0
        """Once its head has come."""
        self.body: list[bytes] = []
        """What has not been taken yet."""
        self.is_complete = False
        self.leaves_connection_open = False
        self.has_excess = False
        """Something followed it, such as a proxy's 408. The answer stands, but the connection is spoiled."""
        self._headers: dict[bytes, bytes] = {}
        self._received = 0
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    def header(self, name: bytes) -> str:
        """`name` is in lower case."""
        return self._headers.get(name, b"").decode("latin-1").strip()

    def take_body(self) -> bytes:
        chunk, self.body = b"".join(self.body), []
        return chunk

    def feed(self, data: bytes) -> None:
        self._received += len(data)
        try:
            if self._parser is None:
                raise httptools.HttpParserError
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if not self.is_complete:
                raise BadAnswer("the answer is not HTTP") from error
            self.has_excess, self.leaves_connection_open = True, False
        if self.is_complete:
            self._parser = None  # It refers back to us, and the garbage collector is dear.
        elif not self.status and self._received > _MAX_HEADER_BYTES:
            raise BadAnswer("its headers never end")

    def feed_end(self) -> None:
        """The peer has closed. Only a body of unstated length ends with its connection."""
        self.leaves_connection_open = False
        if not self.status:
            raise BadAnswer("the server closed the connection")
        if not self.is_complete and self._headers.keys() & {b"content-length", b"transfer-encoding"}:
            raise BadAnswer("the answer was cut off")
        self.is_complete = True

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise BadAnswer("a second answer came")  # This stops the parser.

    def on_header(self, name: bytes, value: bytes) -> None:
        earlier = self._headers.get(name := name.lower())
        self._headers[name] = earlier + b", " + value if earlier and name == b"warning" else value

    def on_headers_complete(self) -> None:
        assert self._parser
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status
        else:
            self._headers.clear()  # An interim answer. The real one follows.

    def on_body(self, body: bytes) -> None:
        self.body.append(body)

    def on_message_complete(self) -> None:
        assert self._parser
        self.is_complete = bool(self.status)
        self.leaves_connection_open = self.is_complete and self._parser.should_keep_alive()


class Answer(Reading):
    """For the blocking client. `receive` gives the next bytes from the peer, and none once it has closed."""

    def __init__(self, receive: Callable[[], bytes]) -> None:
        super().__init__()
        self._receive = receive
        while not self.status:
            self._advance()

    def read(self) -> bytes:
        """The next bytes of the body as soon as there are any; empty at its end."""
        while not (self.body or self.is_complete):
            self._advance()
        return self.take_body()

    def _advance(self) -> None:
        if data := self._receive():
            self.feed(data)
        else:
            self.feed_end()
