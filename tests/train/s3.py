"""A real S3 server, MinIO, on loopback or the test cluster's network. It can go away and come back."""

import os
import secrets
import socket
import subprocess
import urllib.request

from tests.support import until
from torchrelay.protocol.checkpoints import list_checkpoints
from torchrelay.train.storage.remote import RemoteFileSystem, RemotePath

KEY, SECRET = "test-key", "test-secret"


def client_variables(port, host="127.0.0.1"):
    """With these, a client neither looks for credentials nor talks to any other host."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": f"http://{host}:{port}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def path_at(url):
    root = RemotePath(RemoteFileSystem(url))
    root.remote.connect()
    return root


class Server:
    def __init__(self, program, home, host="127.0.0.1"):
        self._program, self._home, self._host = program, home, host
        # Bound and not listening, it refuses connections and keeps the port while the server is away.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind((host, 0))
        self.port = self._reserved.getsockname()[1]
        self.process = None

    def start(self):
        if self.process:
            return
        variables = {
            "PATH": os.defpath,
            "HOME": str(self._home),
            "GOMAXPROCS": "2",
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        command = [
            self._program,
            "server",
            "--quiet",
            f"--address={self._host}:{self.port}",
            self._home / "data",
        ]
        with (self._home / "log").open("a") as log:
            self.process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
        until(self._is_ready, "the S3 server")

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def close(self):
        self.kill()
        self._reserved.close()

    def new_bucket(self):
        name = f"bucket-{secrets.token_hex(4)}"
        path_at(f"s3://{name}").remote.call(lambda fs: fs.mkdir(name))
        return f"s3://{name}"

    def _is_ready(self):
        assert self.process.poll() is None, (self._home / "log").read_text()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://{self._host}:{self.port}/minio/health/cluster", timeout=10):
                return True
        except OSError:
            return False


def committed_in(root):
    return [each.name for each in list_checkpoints(root)]
