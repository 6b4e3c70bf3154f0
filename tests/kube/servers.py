"""Real HTTP, TLS and proxy servers on loopback, which answer from a script."""

import json
import select
import socket
import ssl
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from tests.kube.certificates import AUTHORITY

PATIENCE = 10


class Request:
    def __init__(self, handler):
        url = urlsplit(handler.path)
        self.method, self.target, self.headers = handler.command, handler.path, handler.headers
        self.path, self.query = url.path, dict(parse_qsl(url.query))
        self.body = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        self.client_port = handler.client_address[1]
        certificate = isinstance(handler.connection, ssl.SSLSocket) and handler.connection.getpeercert()
        self.common_name = certificate["subject"][0][0][1] if certificate else None


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        self.server.requests.append(Request(self))
        script = self.server.script
        (script.popleft() if script else self.server.default)(self)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = answer

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """Each request takes the next answer from `script`, or else `default`."""

    request_queue_size = 64

    def __init__(self, tls_folder=None, host="127.0.0.1"):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), Handler)
        self.requests, self.script, self.default = [], deque(), reply({})
        self.closed_connections = threading.Semaphore(0)
        self._tls = tls_folder and _server_context(tls_folder)
        authority = f"[{host}]" if ":" in host else host
        self.url = f"{'https' if self._tls else 'http'}://{authority}:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def will(self, *answers):
        self.script.extend(answers)

    def server_bind(self):
        self.socket.bind(self.server_address)  # The base class would also look the host's name up.
        self.server_port = self.socket.getsockname()[1]

    def finish_request(self, request, client_address):
        try:
            with self._tls.wrap_socket(request, server_side=True) if self._tls else request as connection:
                super().finish_request(connection, client_address)
        except OSError:
            pass  # Clients hang up, and refuse certificates, on purpose.
        self.closed_connections.release()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def _server_context(folder):
    path = folder / "server.pem"
    path.write_bytes(b"".join(AUTHORITY.issue("api.test")))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    context.load_verify_locations(cadata=AUTHORITY.pem.decode())
    context.verify_mode = ssl.CERT_OPTIONAL
    return context


def reply(body, code=200, headers=None):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()

    def answer(handler):
        handler.send_response(code)
        for name, value in {"Content-Length": str(len(content)), **(headers or {})}.items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(content)

    return answer


def status(code, reason="", message="refused", **fields):
    return {"kind": "Status", "code": code, "reason": reason, "message": message, **fields}


def refuse(code, reason="", headers=None, **fields):
    return reply(status(code, reason, **fields), code, headers)


def hang_up(handler):
    handler.close_connection = True


def stay_silent(handler):
    """Until the client leaves."""
    select.select([handler.connection], [], [], PATIENCE)
    hang_up(handler)


def finish(handler):
    handler.wfile.write(b"0\r\n\r\n")


def in_turn(*answers):
    def answer(handler):
        for each in answers:
            each(handler)

    return answer


def chunks(*parts, then=finish):
    """A streamed answer. A part that is a threading.Event holds back the rest until it is set."""

    def answer(handler):
        handler.send_response(200)
        handler.send_header("Transfer-Encoding", "chunked")
        handler.end_headers()
        for part in parts:
            if isinstance(part, threading.Event):
                part.wait(PATIENCE)
            else:
                handler.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
        then(handler)

    return answer


def tunnel_to(server):
    """Answers a CONNECT by joining the client to `server`, whatever it asked for."""

    def answer(handler):
        hang_up(handler)
        with socket.create_connection(("127.0.0.1", server.server_port)) as upstream:
            handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other_end = {upstream: handler.connection, handler.connection: upstream}
            while ready := select.select(list(other_end), [], [], PATIENCE)[0]:
                if not (data := ready[0].recv(65536)):
                    return
                other_end[ready[0]].sendall(data)

    return answer


def pod(name, version, uid="u", **fields):
    metadata = {"namespace": "ns", "name": name, "resourceVersion": str(version), "uid": uid}
    return {"metadata": metadata, **fields}


def page(version, *items, next_page=""):
    return reply({"metadata": {"resourceVersion": str(version), "continue": next_page}, "items": items})


def event(kind, resource):
    return json.dumps({"type": kind, "object": resource}).encode() + b"\n"
