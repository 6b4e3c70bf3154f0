"""Each pod takes several file descriptors, and the supervisor must never be left with none."""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager

_WANTED = 2048


def raise_limit() -> None:
    """macOS allows 256 by default."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _WANTED:
        allowed = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


class SpareDescriptor:
    """Held while pods and agents may take all that are left, so that their failure can still be recorded."""

    def __init__(self) -> None:
        self._held = os.open(os.devnull, os.O_RDONLY)

    @contextmanager
    def released(self) -> Iterator[None]:
        os.close(self._held)
        yield
        self._held = os.open(os.devnull, os.O_RDONLY)
