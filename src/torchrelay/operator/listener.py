"""The coordinator's socket and certificate. Pods pin both, so both should outlast the process."""

import hashlib
import logging
import os
import socket
import ssl
import tempfile
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from torchrelay.kube import Config
from torchrelay.model.errors import TorchrelayError
from torchrelay.plan import Endpoint

log = logging.getLogger(__name__)

DEFAULT_PORT = 23450
_BACKLOG = 4096
_FORGETFUL = "so the pods of supervised jobs will be replaced when the operator restarts"


class Listener(NamedTuple):
    socket: socket.socket
    tls: ssl.SSLContext
    endpoint: Endpoint


def listen(config: Config, advertise: tuple[str, int] | None, key_file: Path) -> Listener:
    """By default pods are given the address from which this machine reaches the API server."""
    tls, fingerprint = _identity(key_file)
    host, port = advertise or (_own_address(config), DEFAULT_PORT)
    try:
        listener = _bind(host, port)
    except OSError as error:
        if advertise:
            raise TorchrelayError(
                f"cannot listen on port {port} ({error.strerror}); give --advertise another"
            ) from error
        listener = _bind(host, 0)
        log.warning("port %d is taken, %s; give --advertise a free one", port, _FORGETFUL)
    return Listener(listener, tls, Endpoint(host, listener.getsockname()[1], fingerprint))


def _own_address(config: Config) -> str:
    server = config.proxy or config.address
    with suppress(OSError):
        family, _, _, _, address = socket.getaddrinfo(server.host, server.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # Sends nothing: it only chooses a route.
            return str(probe.getsockname()[0])
    return socket.gethostname()


def _bind(host: str, port: int) -> socket.socket:
    """On `host` alone if that is one of this machine's addresses; for a name or a Service's, on all."""
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError):
            socket.inet_pton(family, host)
            return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=_BACKLOG)
    return socket.create_server(("", port), backlog=_BACKLOG)


def _identity(key_file: Path) -> tuple[ssl.SSLContext, str]:
    try:
        if not key_file.exists():
            _write_key(key_file)
    except OSError as error:
        log.warning("cannot write %s (%s), %s; give --key-file", key_file, error.strerror, _FORGETFUL)
        with tempfile.TemporaryDirectory() as folder:
            return _identity(Path(folder, key_file.name))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        tls.load_cert_chain(key_file, password="")
        certificate = x509.load_pem_x509_certificate(key_file.read_bytes())
    except (OSError, ValueError) as error:
        raise TorchrelayError(
            f"{key_file} is not a readable PEM key with its certificate; remove it to get a new one"
        ) from error
    return tls, hashlib.sha256(certificate.public_bytes(serialization.Encoding.DER)).hexdigest()


def _write_key(key_file: Path) -> None:
    """Agents check the certificate's hash and nothing else, so its name and dates do not matter."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(timezone.utc)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "torchrelay")])
    certificate = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now, now + timedelta(days=36500)
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    key_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=key_file.parent) as draft:
        draft.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        draft.write(certificate.public_bytes(pem))
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):  # Another operator was quicker, and its key will do.
            os.link(draft.name, key_file)
