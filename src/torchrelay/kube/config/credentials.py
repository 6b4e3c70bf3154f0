"""Credentials, and the cache that renews them when they expire or the server turns them down."""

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
    authorization: str | None = None
    key_pair: KeyPair | None = None
    expires_at: float = math.inf

    def __repr__(self) -> str:
        return "<Credential>"

    def has_same_identity(self, other: "Credential") -> bool:
        return (self.authorization, self.key_pair) == (other.authorization, other.key_pair)


class CredentialCache:
    """Keeps what `fetch` returns until it expires. Threads that need a new one share a single fetch."""

    def __init__(self, fetch: Callable[[], Credential]) -> None:
        self._fetch = fetch
        self._lock = threading.Lock()
        self._held: Credential | None = None

    def cached(self) -> Credential | None:
        """The credential, if it can be had without blocking."""
        held = self._held
        return held if held is not None and time.time() < held.expires_at else None

    def current(self, rejected: Credential | None = None) -> Credential:
        """A credential that has not expired and was fetched after `rejected`."""
        with self._lock:
            held = self.cached()
            if held is None or held is rejected:
                held = self._held = self._fetch()
            return held


def rereading(read: Callable[[], Credential]) -> Callable[[], Credential]:
    """For credentials in files that rotate. The last good reading covers for a file caught mid-rotation."""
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
        raise ConfigError(f"{source}: cannot read {shown} ({cause}); check the path and its rights") from None


def header_value(text: str, source: str) -> str:
    """Checked here, because the HTTP libraries quote a bad value in their errors."""
    text = text.strip()
    if not text or not text.isprintable():
        raise ConfigError(f"{source} is empty or holds a line break or control character; set it again")
    return text


def bearer(token: str, source: str) -> str:
    return "Bearer " + header_value(token, source)


def bearer_from_file(path: Path, source: str) -> str:
    return bearer(read_file(path, source).decode("utf-8-sig", "replace"), f"{source}: {path}")
