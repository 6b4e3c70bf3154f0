"""Copy TensorBoard's files from a job's pods to TensorBoard's own, where they can share no volume.

`GET /` gives the size of each file that the receiver has, and `PUT /PATH?OFFSET` writes to one. A sender thus
keeps no state, and fills a receiver that has started anew.
"""

from __future__ import annotations

import hmac
import json
import os
import re
import signal
import socket
import threading
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import TCPServer
from urllib.parse import quote, unquote

from torchrelay.protocol.launch import LOG_RECEIVER_PORT, TOKEN_FILE

_EVENTS = "tfevents"
_SHOWN = re.compile(rf"{_EVENTS}|\.(pbtxt|tsv|png|trace\.json(\.gz)?)$")
"""Events, embeddings and profiles. Frameworks put their checkpoints in the same directory."""
_CHUNK_BYTES = 1 << 20
_PAUSE_SECONDS = 2
_TIMEOUT_SECONDS = 10
_LAST_COPY_SECONDS = 30


class EventFileSender:
    """Uploads new data on a background thread, from its creation until `finish`."""

    def __init__(self, logdir: str, host: str, token: str, port: int = LOG_RECEIVER_PORT) -> None:
        self._logdir = Path(logdir)
        self._address = (host, port)
        self._headers = {"Authorization": _password(token)}
        self._is_ending = threading.Event()
        self._problem = "it took too long"
        self._thread = threading.Thread(target=self._run, name="log-mirror", daemon=True)
        self._thread.start()

    def finish(self) -> str:
        """Upload what is left, within a time limit. Return the error message, if that failed."""
        self._is_ending.set()
        self._thread.join(_LAST_COPY_SECONDS)
        return self._problem if self._thread.is_alive() else ""

    def _run(self) -> None:
        while True:
            is_last = self._is_ending.wait(_PAUSE_SECONDS)
            try:
                self._send_all()
                if is_last:
                    return
            except (OSError, HTTPException, ValueError) as error:
                self._problem = str(error)
                time.sleep(_PAUSE_SECONDS / 4)

    def _send_all(self) -> None:
        if not (sizes := _sizes(self._logdir)):
            return
        with closing(HTTPConnection(*self._address, timeout=_TIMEOUT_SECONDS)) as connection:
            received = json.loads(self._request(connection, "GET", "/"))
            for name, size in sizes.items():
                # Event files only grow. Any other may have been written anew.
                is_appended = _EVENTS in name.rpartition("/")[2]
                offset = received.get(name, 0) if is_appended else 0
                if size > offset and size != received.get(name):
                    self._send(connection, name, offset)

    def _send(self, connection: HTTPConnection, name: str, offset: int) -> None:
        with suppress(FileNotFoundError), (self._logdir / name).open("rb") as file:
            file.seek(offset)
            while chunk := file.read(_CHUNK_BYTES):
                self._request(connection, "PUT", f"/{quote(os.fsencode(name))}?{offset}", chunk)
                offset += len(chunk)

    def _request(
        self, connection: HTTPConnection, method: str, target: str, body: bytes | None = None
    ) -> bytes:
        connection.request(method, target, body, self._headers)
        answer = connection.getresponse()
        content = answer.read()
        if answer.status != 200:
            raise HTTPException(f"the receiver answered {answer.status} {answer.reason}")
        return content


class EventFileReceiver(ThreadingHTTPServer):
    """The HTTP server in TensorBoard's pod that stores the uploads."""

    def __init__(self, logdir: str, token: str, address: tuple[str, int]) -> None:
        if ":" in address[0]:
            self.address_family = socket.AF_INET6
        super().__init__(address, _Handler)
        self.logdir = Path(logdir)
        self.password = _password(token)

    def server_bind(self) -> None:
        """Skip the look-up of the host's name, which waits for a resolver."""
        TCPServer.server_bind(self)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    timeout = _TIMEOUT_SECONDS
    server: EventFileReceiver

    def do_GET(self) -> None:
        if self._is_authorized():
            self._answer(json.dumps(_sizes(self.server.logdir)).encode())

    def do_PUT(self) -> None:
        if not self._is_authorized():
            return
        target, _, offset = self.path.partition("?")
        name, length = unquote(target, errors="surrogateescape"), self.headers.get("Content-Length", "")
        parts = name.split("/")
        if ".." in parts or not (offset.isdecimal() and length.isdecimal()) or int(length) > _CHUNK_BYTES:
            self.send_error(400)
            return
        path, chunk = self.server.logdir.joinpath(*parts), self.rfile.read(int(length))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                if int(offset) > file.tell():
                    self.send_error(409)  # This receiver is newer than the sender's question.
                    return
                file.truncate(int(offset))
                file.write(chunk)
        except (OSError, ValueError):
            self.send_error(507)
            return
        self._answer(b"")

    def log_message(self, *_: object, **__: object) -> None:
        pass

    def _is_authorized(self) -> bool:
        given = self.headers.get("Authorization", "").encode(errors="replace")
        if hmac.compare_digest(given, self.server.password.encode()):
            return True
        self.send_error(401)
        return False

    def _answer(self, content: bytes) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


def receive(bundle: str, logdir: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # PID 1 would ignore it.
    token = Path(bundle).with_name(TOKEN_FILE).read_text().strip()
    host = "::" if socket.has_dualstack_ipv6() else ""
    EventFileReceiver(logdir, token, (host, LOG_RECEIVER_PORT)).serve_forever()


def _password(token: str) -> str:
    """Derive the password from the job's token. It is sent unencrypted, so it must not reveal the token."""
    return hmac.new(token.encode(), b"log mirror", "sha256").hexdigest()


def _sizes(logdir: Path) -> dict[str, int]:
    sizes = {}
    for directory, _, names in os.walk(logdir):
        for path in (Path(directory, name) for name in names if _SHOWN.search(name)):
            with suppress(OSError):
                if path.is_file():
                    sizes[str(path.relative_to(logdir))] = path.stat().st_size
    return sizes
