"""Client configuration: the server, TLS, proxy and credentials for one cluster and user."""

import ssl
import threading
from collections.abc import Sequence

import msgspec

from torchrelay.kube.config.address import ServerUrl
from torchrelay.kube.config.credentials import CredentialCache, KeyPair
from torchrelay.kube.config.tls import ServerTrust, build_context


class Config(msgspec.Struct, eq=False, dict=True):
    """How to reach one cluster as one user.

    `find_config` and `static_config` make one. Clients that share it share its credentials.
    """

    address: ServerUrl
    trust: ServerTrust
    proxy: ServerUrl | None
    credentials: CredentialCache
    impersonation: Sequence[tuple[str, str]] = ()
    namespace: str = "default"
    user: str = ""

    def __post_init__(self) -> None:
        self.server = self.address.origin + self.address.prefix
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
