"""Remove two delays from the creation of torch's TCPStore: a retry's sleep, and a reverse DNS lookup."""

from __future__ import annotations

import sys
import time
from contextlib import contextmanager, suppress
from typing import Any, Iterator

_PARAMETERS = ("host_name", "port", "world_size", "is_master", "timeout")
_PROBE_SECONDS = 60
_MIN_BACKOFF_SECONDS = 0.002
_MAX_BACKOFF_SECONDS = 0.1
_NSCOUNT = 4
"""After `int retrans, retry; unsigned long options;` in <resolv.h>."""


def patch_store_creation(rendezvous_module: Any) -> None:
    real_store = rendezvous_module.TCPStore

    def create_store(*arguments: Any, **keywords: Any) -> Any:
        given = {**dict(zip(_PARAMETERS, arguments)), **keywords}
        host = given.get("host_name", "")
        if not given.get("is_master", True):
            with suppress(KeyError, AttributeError, TypeError, ValueError, OverflowError):
                _wait_for_listener(host, given["port"], min(given["timeout"].total_seconds(), _PROBE_SECONDS))
        try:
            with _without_name_servers(host):
                return real_store(*arguments, **keywords)
        except Exception as error:
            error.__traceback__ = None  # Leaves this frame out.
            raise

    rendezvous_module.TCPStore = create_store


def _wait_for_listener(host: str, port: int, seconds: float) -> None:
    """Poll until rank 0 listens, since torch sleeps about a second after a refusal. torch reports errors."""
    socket = sys.modules["socket"]
    deadline, pause = time.monotonic() + seconds, _MIN_BACKOFF_SECONDS
    while time.monotonic() < deadline:
        try:
            socket.create_connection((host, port), timeout=1).close()
        except ConnectionRefusedError:
            time.sleep(pause)
            pause = min(pause * 1.05, _MAX_BACKOFF_SECONDS)
        except OSError:
            return
        else:
            return


@contextmanager
def _without_name_servers(host: str) -> Iterator[None]:
    """Make DNS queries fail at once, on this thread only.

    c10d looks up its peer's name only for its messages, and has no switch for that. If DNS does not answer,
    as when its pod was on the lost node, that adds 10 s to each restart. The documented RES_OPTIONS would
    change all of the script's lookups, and still wait 1 s.
    """
    resolver = _resolver_of_this_thread() if host == "localhost" or _is_address(host) else None
    if resolver is None:
        yield
        return
    name_servers, resolver[_NSCOUNT] = resolver[_NSCOUNT], 0
    try:
        yield
    finally:
        resolver[_NSCOUNT] = name_servers


def _is_address(host: str) -> bool:
    return ":" in host or host.replace(".", "").isdecimal()


def _resolver_of_this_thread() -> Any:
    """Return glibc's `struct __res_state` as an array of ints, or None with any other C library."""
    ctypes = sys.modules.get("ctypes")
    if sys.platform != "linux" or not ctypes or ctypes.sizeof(ctypes.c_long) != 8:
        return None
    libc = ctypes.CDLL(None)
    if not all(hasattr(libc, name) for name in ("gnu_get_libc_version", "__res_init", "__res_state")):
        return None
    state = libc["__res_state"]
    state.restype = ctypes.POINTER(ctypes.c_int)
    return state() if libc["__res_init"]() == 0 else None
