"""Client configuration: the server, TLS, proxy and credentials for one cluster and user."""

import ssl
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from torchrelay.kube.config.address import ServerUrl, choose_proxy
from torchrelay.kube.config.credentials import (
    Credential,
    CredentialCache,
    KeyPair,
    header_value,
    read_file,
    rereading,
)
from torchrelay.kube.config.tls import ServerTrust, build_context
from torchrelay.kube.errors import ConfigError, KubeError


class Config:
    """How to reach one cluster as one user.

    `find_config` and `static_config` make one. Clients that share it share its credentials.
    """

    def __init__(
        self,
        address: ServerUrl,
        *,
        trust: ServerTrust,
        proxy: ServerUrl | None,
        credentials: CredentialCache,
        impersonation: Sequence[tuple[str, str]] = (),
        namespace: str = "default",
        user: str = "",
    ) -> None:
        self.server = address.origin + address.prefix
        self.namespace = namespace
        self.user = user
        self.address = address
        self.trust = trust
        self.proxy = proxy
        self.credentials = credentials
        self.impersonation = impersonation
        self._tls: tuple[KeyPair | None, ssl.SSLContext] | None = None
        self._tls_lock = threading.Lock()

    def __repr__(self) -> str:
        return f"Config(server={self.server!r}, namespace={self.namespace!r}, user={self.user!r})"

    def tls_context(self, key_pair: KeyPair | None) -> ssl.SSLContext | None:
        """Return the TLS context.

        It is the same object until the certificate changes, so pools can key on it.
        """
        if not self.address.secure:
            return None
        with self._tls_lock:
            if self._tls is None or self._tls[0] != key_pair:
                self._tls = key_pair, build_context(self.trust, key_pair)
            return self._tls[1]


def static_config(
    server: str,
    *,
    ca_file: str | None = None,
    verify: bool = True,
    cert_file: str | None = None,
    key_file: str | None = None,
    proxy: str | None = None,
    tls_server_name: str | None = None,
    authorization: Callable[[], str | None] | None = None,
) -> Config:
    """Build a Config from plain values. `authorization` gives that header's value before each request."""

    def read_key_pair() -> Credential:
        if not cert_file:
            return Credential()
        certificate = read_file(Path(cert_file), "cert_file")
        key = read_file(Path(key_file), "key_file") if key_file else b""
        return Credential(key_pair=KeyPair(certificate, key, f"cert_file {cert_file}"))

    files = CredentialCache(rereading(read_key_pair))

    def ask() -> Credential:
        try:
            value = authorization() if authorization else None
        except KubeError:
            raise
        except Exception as error:
            raise ConfigError(
                f"getting the cluster's credentials failed with {type(error).__name__}; log in again"
            ) from error
        header = header_value(value, "the Authorization header") if value else None
        return Credential(header, files.current().key_pair, expires_at=0)

    address = ServerUrl(server if "://" in server else f"https://{server}", "the server's address")
    authority = read_file(Path(ca_file), "ca_file") if ca_file and verify else None
    return Config(
        address,
        trust=ServerTrust(authority, f"ca_file {ca_file}", verify, tls_server_name or None),
        proxy=choose_proxy(address, proxy, "the proxy setting"),
        credentials=CredentialCache(ask) if authorization else files,
    )
