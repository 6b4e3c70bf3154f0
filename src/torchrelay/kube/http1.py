"""HTTP/1.1 messages, parsed by llhttp. Importing `http.client` would add a tenth to every command's time."""

import re
from collections.abc import Callable, Iterable

import httptools

_MAX_HEADER_BYTES = 1 << 20


class BadAnswer(OSError):
    """What came is not HTTP, or stops short."""


def request_head(method: str, target: str, headers: Iterable[tuple[str, str]]) -> bytes:
    lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers)]
    if any(re.search(r"[\r\n\0]", line) for line in lines):
        raise ValueError("a header holds a line break")
    return "\r\n".join([*lines, "", ""]).encode()


class Answer:
    """One response. `receive` gives the next bytes from the peer, and none once it has closed."""

    def __init__(self, receive: Callable[[], bytes]) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        """By their names in lower case."""
        self.leaves_connection_open = False
        self._receive = receive
        self._parser = httptools.HttpResponseParser(self)
        self._body: list[bytes] = []
        self._complete = False
        received = 0
        while not self.status:
            received += self._feed()
            if self._complete and not self.status:
                raise BadAnswer("the server closed the connection")
            if received > _MAX_HEADER_BYTES and not self.status:
                raise BadAnswer("its headers never end")

    def read(self) -> bytes:
        """The next bytes of the body as soon as there are any; empty at its end."""
        while not (self._body or self._complete):
            self._feed()
        chunk, self._body = b"".join(self._body), []
        return chunk

    def _feed(self) -> int:
        data = self._receive()
        if not data:
            # Only a body of unstated length ends with its connection.
            if self.headers.keys() & {"content-length", "transfer-encoding"}:
                raise BadAnswer("the answer was cut off")
            self._complete = True
            return 0
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise BadAnswer("the answer is not HTTP") from error
        return len(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status
        else:
            self.headers.clear()  # An interim answer. The real one follows.

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        self._complete = bool(self.status)
        self.leaves_connection_open = self._complete and self._parser.should_keep_alive()
