"""Build TLS contexts from a cluster's CA and a user's client certificate."""

import os
import re
import ssl
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from torchrelay.kube.config.credentials import KeyPair
from torchrelay.kube.errors import ConfigError

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----")


class ServerTrust(msgspec.Struct, frozen=True):
    """How the server's certificate is verified. Without an `authority` (PEM), the system's CAs apply."""

    authority: bytes | None = None
    source: str = ""
    verify: bool = True
    server_name: str | None = None


def build_context(trust: ServerTrust, key_pair: KeyPair | None) -> ssl.SSLContext:
    # Not create_default_context: since Python 3.13 its strict mode refuses many clusters' CAs.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # As in Go, an intermediate CA may be the anchor.
    if not trust.verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif trust.authority is None:
        context.load_default_certs()
    else:
        try:
            context.load_verify_locations(cadata=b"\n".join(_CERTIFICATE.findall(trust.authority)).decode())
        except (ssl.SSLError, ValueError) as error:
            raise ConfigError(
                f"{trust.source} holds no valid PEM certificate; get the cluster's CA again"
            ) from error
    if key_pair is not None:
        _load_key_pair(context, key_pair)
    return context


def _load_key_pair(context: ssl.SSLContext, key_pair: KeyPair) -> None:
    try:
        with private_file(key_pair.certificate + b"\n" + key_pair.key) as path:
            context.load_cert_chain(path, password="")  # With None, OpenSSL would prompt on the terminal.
    except OSError as error:
        cause = getattr(error, "reason", None) or error.strerror
        raise ConfigError(
            f"{key_pair.source}: cannot load the client certificate and key ({cause}); "
            "they must be a matching pair, in PEM and not encrypted"
        ) from error


@contextmanager
def private_file(content: bytes) -> Iterator[Path]:
    """Yield a temporary path that holds `content`, in memory on Linux. `ssl` loads keys only by path."""
    if sys.platform == "linux" and hasattr(os, "memfd_create") and Path("/proc/self/fd").is_dir():
        with os.fdopen(os.memfd_create("client-key"), "wb") as memory:
            memory.write(content)
            memory.flush()
            yield Path(f"/proc/self/fd/{memory.fileno()}")
    else:
        import tempfile

        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "client.pem")
            path.write_bytes(content)
            yield path
