"""Tiny OCI images, and the registry that the nodes pull them from."""

import hashlib
import io
import json
import os
import tarfile
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, urlsplit

from . import tools
from .network import GATEWAY, REGISTRY_PORT
from .processes import run

BASE_IMAGE = "lab.invalid/base:1"
# The same, with the user that the operator's real image has.
OPERATOR_IMAGE = "lab.invalid/torchrelay:1"
NON_ROOT = "65532:65532"
OCI = "application/vnd.oci.image"
MANIFEST_TYPE = f"{OCI}.manifest.v1+json"
IDLE_UNTIL_STOPPED = ["/bin/sh", "-c", "trap exit TERM; sleep 9999999 & wait"]
# Debian's busybox nslookup fails if any search domain misses; that of alpine:3.10 does not.
NSLOOKUP = b'#!/bin/sh\nexec getent hosts "$1"\n'


def write_stock_images(state):
    for name in (BASE_IMAGE, "alpine:3.10"):
        write_image(state, name)
    write_image(state, OPERATOR_IMAGE, user=NON_ROOT)


def write_image(state, name, entrypoint=(), user=""):
    config = {"Entrypoint": [str(part) for part in entrypoint]} if entrypoint else {"Cmd": IDLE_UNTIL_STOPPED}
    config["User"] = user
    config["Env"] = [f"PATH={state.settings['python_prefix']}/bin:/usr/bin:/bin", "OMP_NUM_THREADS=1"]
    layer = _write_blob(state, busybox_layer(), f"{OCI}.layer.v1.tar")
    image = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
        "os": "linux",
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "config": _write_blob(state, json.dumps(image).encode(), f"{OCI}.config.v1+json"),
        "layers": [layer],
    }
    encoded = json.dumps(manifest).encode()
    _write_blob(state, encoded, MANIFEST_TYPE)
    _write_whole(_tag_file(state, name), encoded)


def load_image(state, name, layout):
    """Publish the one image in an OCI layout directory."""
    for blob in (layout / "blobs/sha256").iterdir():
        _write_whole(state.registry / f"sha256:{blob.name}", blob.read_bytes())
    [manifest] = json.loads((layout / "index.json").read_text())["manifests"]
    _write_whole(_tag_file(state, name), (state.registry / manifest["digest"]).read_bytes())


def busybox_layer():
    """A root file system whose /lib and /lib64 point into /usr, as Debian's do."""
    busybox = tools.find("busybox")
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as tar:

        def add(path, kind, *, link="", data=b""):
            entry = tarfile.TarInfo(path)
            entry.type, entry.linkname, entry.size, entry.mode = kind, link, len(data), 0o777
            tar.addfile(entry, io.BytesIO(data))

        for folder in ("bin", "etc", "tmp", "root", "usr"):
            add(folder, tarfile.DIRTYPE)
        for folder in ("lib", "lib64"):
            add(folder, tarfile.SYMTYPE, link=f"usr/{folder}")
        tar.add(busybox, "bin/busybox")
        add("bin/nslookup", tarfile.REGTYPE, data=NSLOOKUP)
        for applet in run(busybox, "--list").split():
            if applet not in ("busybox", "nslookup"):
                add(f"bin/{applet}", tarfile.SYMTYPE, link="busybox")
    return layer.getvalue()


def _write_blob(state, data, media_type):
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    _write_whole(state.registry / digest, data)
    return {"mediaType": media_type, "digest": digest, "size": len(data)}


def _write_whole(file, data):
    """A node may be pulling the file now, and another process writing it."""
    draft = file.with_name(f"draft-{uuid.uuid4()}")
    draft.write_bytes(data)
    draft.replace(file)


def _tag_file(state, name):
    """Where an image's manifest lives, whichever short form of its name is given."""
    name = name.removeprefix("docker.io/").removeprefix("library/").removesuffix(":latest")
    return state.registry / quote(name, safe="")


class Registry(ThreadingHTTPServer):
    """The nodes' mirror of every registry. It holds only what was published here."""

    def __init__(self, state):
        super().__init__((GATEWAY, REGISTRY_PORT), _PullHandler)
        self.state = state


class _PullHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        repository, kind, reference = url.path.removeprefix("/v2/").rsplit("/", 2)
        if reference.startswith("sha256:"):
            file = self.server.state.registry / reference
        else:
            mirrored_host = parse_qs(url.query)["ns"][0]
            file = _tag_file(self.server.state, f"{mirrored_host}/{repository}:{reference}")
        if not file.is_file():
            self.send_error(404)
            return
        data = file.read_bytes()
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        if kind == "manifests":
            self.send_header("Content-Type", MANIFEST_TYPE)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET
