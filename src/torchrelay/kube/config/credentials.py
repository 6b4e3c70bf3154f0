"""Credentials, and the cache that renews them when they expire or the server rejects them."""

import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from torchrelay.kube.errors import ConfigError

FILE_REREAD_SECONDS = 60


class KeyPair(msgspec.Struct, frozen=True):
    """A client certificate and its key, as PEM."""

    certificate: bytes
    key: bytes
    source: str

    def __repr__(self) -> str:
        return f"<KeyPair from {self.source}>"


class Credential(msgspec.Struct, frozen=True):
    """An Authorization header, a client certificate, or both. Its repr shows neither."""

    authorization: str | None = None
    key_pair: KeyPair | None = None
    expires_at: float = math.inf

    def __repr__(self) -> str:
        return "<Credential>"

    def has_same_identity(self, other: "Credential") -> bool:
        return (self.authorization, self.key_pair) == (other.authorization, other.key_pair)


class CredentialCache:
    """Caches what `fetch` returns until it expires. Threads that need a new credential share one fetch."""

    def __init__(self, fetch: Callable[[], Credential]) -> None:
        self._fetch = fetch
        self._lock = threading.Lock()
        self._held: Credential | None = None

    def cached(self) -> Credential | None:
        """Return the cached credential without blocking, or None if it has expired."""
        held = self._held
        return held if held is not None and time.time() < held.expires_at else None

    def current(self, rejected: Credential | None = None) -> Credential:
        """Return a valid credential, fetching one if the cached one has expired or is `rejected`."""
        with self._lock:
            held = self.cached()
            if held is None or held is rejected:
                held = self._held = self._fetch()
            return held


def rereading(read: Callable[[], Credential]) -> Callable[[], Credential]:
    """Wrap `read` so that rotating files are read again. The last good value covers a failed read."""
    last: Credential | None = None

    def fetch() -> Credential:
        nonlocal last
        try:
            last = read()
        except ConfigError:
            if last is None:
                raise
        return Credential(last.authorization, last.key_pair, time.time() + FILE_REREAD_SECONDS)

    return fetch


def read_file(path: Path, source: str) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "not a valid path"
        # A key or token pasted where its path belongs must not be printed.
        shown = path if len(str(path)) < 256 and "-----" not in str(path) else "the file"
        raise ConfigError(
            f"{source}: cannot read {shown} ({cause}); check the path and its permissions"
        ) from None


def header_value(text: str, source: str) -> str:
    """Return `text` as a valid header value. The HTTP libraries' own errors would quote the secret."""
    text = text.strip()
    if not text or not text.isprintable():
        raise ConfigError(f"{source} is empty or holds a line break or control character; set it again")
    return text


def bearer(token: str, source: str) -> str:
    return "Bearer " + header_value(token, source)


def bearer_from_file(path: Path, source: str) -> str:
    return bearer(read_file(path, source).decode("utf-8-sig", "replace"), f"{source}: {path}")
