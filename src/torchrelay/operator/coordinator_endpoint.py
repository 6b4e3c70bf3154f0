"""The coordinator's socket and TLS key. Pods pin both address and key, so both must survive a restart."""

import hashlib
import hmac
import logging
import os
import re
import socket
import ssl
import tempfile
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from torchrelay.kube import Api, Config
from torchrelay.kube.config.tls import private_file
from torchrelay.kube.errors import suppress_status
from torchrelay.kube.resources import SECRETS
from torchrelay.model.errors import TorchrelayError
from torchrelay.plan import CoordinatorAddress

log = logging.getLogger(__name__)

DEFAULT_PORT = 23450
WILDCARDS = ("0.0.0.0", "::")
_BACKLOG = 4096
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----\s*", re.DOTALL)
_RESTART_WARNING = "so the pods of supervised jobs will be replaced when the operator restarts"


class CoordinatorEndpoint(NamedTuple):
    """The coordinator's socket, its TLS context, and the address that pods are given."""

    socket: socket.socket
    tls: ssl.SSLContext
    address: CoordinatorAddress
    standby_token: str
    """Derived from the key, it authenticates standbys."""


class TlsKey(NamedTuple):
    """The coordinator's private key and certificate, as PEM."""

    private: bytes
    certificate: bytes
    source: str
    """Where it came from, for error messages."""


def listen(
    config: Config, advertise: tuple[str, int] | None, key: TlsKey, bind: tuple[str, int] | None = None
) -> CoordinatorEndpoint:
    """Open the coordinator's socket. By default it advertises the address that routes to the API server."""
    tls, fingerprint, standby_token = _load(key)
    host, port = advertise or (own_address(config), DEFAULT_PORT)
    if bind:
        listener = bind_address("--coordinator-bind-address", bind)
        if not advertise:
            host, port = host if bind[0] in ("", *WILDCARDS) else bind[0], bind[1]
    else:
        try:
            listener = _bind(host, port)
        except OSError as error:
            if advertise:
                raise TorchrelayError(
                    f"cannot listen on port {port} ({error.strerror}); give --advertise another"
                ) from error
            listener = _bind(host, 0)
            log.warning("port %d is taken, %s; give --advertise a free one", port, _RESTART_WARNING)
        port = listener.getsockname()[1]
    return CoordinatorEndpoint(listener, tls, CoordinatorAddress(host, port, fingerprint), standby_token)


def bind_address(flag: str, address: tuple[str, int]) -> socket.socket:
    """Listen on exactly the address that `flag` gave. An empty host means all interfaces."""
    host, port = address
    try:
        if not host:
            return _bind(host, port)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError, TypeError) as error:  # The last is for a name that IDNA refuses.
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise TorchrelayError(f"cannot listen on {host}:{port} ({cause}); give {flag} another") from error


def own_address(config: Config) -> str:
    """Return this machine's address on the route to the API server."""
    server = config.proxy or config.address
    with suppress(OSError):
        family, _, _, _, address = socket.getaddrinfo(server.host, server.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # Sends nothing: it only chooses a route.
            return str(probe.getsockname()[0])
    return socket.gethostname()


def _bind(host: str, port: int) -> socket.socket:
    """Listen on `host` if it is one of this machine's IP addresses, and otherwise on all interfaces."""
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError):
            socket.inet_pton(family, host)
            return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=_BACKLOG)
    return socket.create_server(("", port), backlog=_BACKLOG)


def key_in_file(key_file: Path) -> TlsKey:
    """Read the key from a file, which is created if it is missing."""
    try:
        if not key_file.exists():
            _write_key(key_file)
    except OSError as error:
        log.warning("cannot write %s (%s), %s; give --key-file", key_file, error.strerror, _RESTART_WARNING)
        return new_key()
    try:
        text = key_file.read_bytes()
    except OSError as error:
        raise _unusable(str(key_file)) from error
    certificates = b"".join(_CERTIFICATE.findall(text))
    return TlsKey(_CERTIFICATE.sub(b"", text), certificates, str(key_file))


def key_in_secret(api: Api, namespace: str, name: str, make: Callable[[], TlsKey]) -> TlsKey:
    """Read the key from a Secret, which is created with `make()` if it is missing.

    Replicas that race to create it all get the winner's key.
    """
    with suppress_status(404):
        return _read_secret(api, namespace, name)
    key = make()
    _load(key)  # A bad one would stay, and stop every replica.
    data = {"tls.key": b64encode(key.private).decode(), "tls.crt": b64encode(key.certificate).decode()}
    body = {"metadata": {"name": name}, "type": "kubernetes.io/tls", "data": data}
    with suppress_status(409):
        api.request("POST", SECRETS.path(namespace), body=body)
        log.info("key stored", extra={"secret": f"{namespace}/{name}"})
    return _read_secret(api, namespace, name)


def _read_secret(api: Api, namespace: str, name: str) -> TlsKey:
    data = api.request("GET", SECRETS.path(namespace, name)).get("data", {})
    private, certificate = b64decode(data.get("tls.key", "")), b64decode(data.get("tls.crt", ""))
    return TlsKey(private, certificate, f"Secret {namespace}/{name}")


def new_key() -> TlsKey:
    """Generate a self-signed key. Agents check only the certificate's hash, not its name or dates."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(timezone.utc)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "torchrelay")])
    certificate = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now, now + timedelta(days=36500)
    ).sign(key, hashes.SHA256())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return TlsKey(private, certificate.public_bytes(Encoding.PEM), "the new key")


def _load(key: TlsKey) -> tuple[ssl.SSLContext, str, str]:
    """Return the server's TLS context, the certificate's fingerprint and the standby token."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.num_tickets = 0  # No agent resumes a session.
    try:
        with private_file(key.certificate + b"\n" + key.private) as path:
            tls.load_cert_chain(path, password="")
        certificate = x509.load_pem_x509_certificate(key.certificate)
    except (ssl.SSLError, ValueError) as error:
        raise _unusable(key.source) from error
    token = hmac.new(key.private.strip(), b"torchrelay standby", "sha256").hexdigest()
    return tls, hashlib.sha256(certificate.public_bytes(Encoding.DER)).hexdigest(), token


def _unusable(source: str) -> TorchrelayError:
    return TorchrelayError(
        f"{source} is not a readable PEM key with its certificate; remove it to get a new one"
    )


def _write_key(key_file: Path) -> None:
    key = new_key()
    key_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=key_file.parent) as draft:
        draft.write(key.private + key.certificate)
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):  # Another operator was quicker, and its key will do.
            os.link(draft.name, key_file)
