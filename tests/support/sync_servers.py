"""Real git and rsync servers, on an address that the job's containers can reach."""

import base64
import socket
import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from tests.support import until
from torchrelay.local.host_resources import reserve_port


def git(folder, *arguments):
    identity = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "protocol.file.allow=always",
    ]
    return subprocess.check_output(["git", "-C", folder, *identity, *arguments], text=True).strip()


def commit(repository, files):
    """Makes the repository if need be. Returns the commit's hash."""
    if not repository.exists():
        repository.mkdir(parents=True)
        git(repository, "init", "--quiet", "--initial-branch=main")
    for name, text in files.items():
        (repository / name).write_text(text)
    git(repository, "add", ".")
    git(repository, "commit", "--quiet", "--allow-empty", "--message=Change")
    git(repository, "update-server-info")
    return git(repository, "rev-parse", "HEAD")


@contextmanager
def daemon(host, command):
    """`command(port)` serves until the block ends. Yields `host:port`."""
    with reserve_port() as reserved:
        port = reserved.getsockname()[1]
        with subprocess.Popen(command(port), stdin=subprocess.DEVNULL) as process:
            try:
                until(lambda: _accepts(host, port), "the server to listen")
                yield f"{host}:{port}"
            finally:
                process.terminate()


def git_daemon(host, root):
    program = f"{git(root, '--exec-path')}/git-daemon"
    return daemon(
        host,
        lambda port: [
            program,
            "--reuseaddr",
            "--export-all",
            f"--base-path={root}",
            f"--listen={host}",
            f"--port={port}",
        ],
    )


def rsync_daemon(host, root):
    config = root.with_name("rsyncd.conf")
    owner = f"uid = {root.stat().st_uid}\ngid = {root.stat().st_gid}\n" if root.stat().st_uid == 0 else ""
    config.write_text(f"use chroot = no\nreverse lookup = no\n{owner}[code]\npath = {root}\n")
    return daemon(
        host,
        lambda port: [
            "rsync",
            "--daemon",
            "--no-detach",
            f"--config={config}",
            f"--address={host}",
            f"--port={port}",
        ],
    )


@contextmanager
def guarded_http(host, root, user, password):
    """Serves files, which is all that git needs, to one user."""
    expected = "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()

    class Guard(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] == expected:
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="git"')
            return self.end_headers()

    with ThreadingHTTPServer((host, 0), partial(Guard, directory=root)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"{host}:{server.server_port}"
        finally:
            server.shutdown()


def _accepts(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0
