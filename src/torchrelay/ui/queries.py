"""Call the client in the background and cache its answers, so that a slow cluster holds up no page."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from torchrelay.model.errors import TorchrelayError

T = TypeVar("T")

FOREVER = math.inf
WAIT_SECONDS = 0.6
"""How long a page waits for an answer before it shows the last one, or that it is loading."""
_RETRY_SECONDS = 5
_UNUSED_SECONDS = 60
_REST_FACTOR = 4
"""A call is not repeated for this many times as long as it took, which bounds the load that it makes."""

_notify: ContextVar[Callable[[str], None]] = ContextVar("notify", default=lambda _: None)


@dataclass(frozen=True)
class Result(Generic[T]):
    value: T | None = None
    """The last good one, even if a later call has failed."""
    error: str = ""
    notes: tuple[str, ...] = ()
    is_loading: bool = False


def collect_note(note: str) -> None:
    """Pass a note to whoever is calling the client in this thread. It is the client's `notify`."""
    _notify.get()(note)


@contextmanager
def notes_to(notify: Callable[[str], None]) -> Iterator[None]:
    token = _notify.set(notify)
    try:
        yield
    finally:
        _notify.reset(token)


def call(function: Callable[[], T]) -> Result[T]:
    """Call the client now, and return its answer or its error, with its notes."""
    notes: list[str] = []
    try:
        with notes_to(notes.append):
            return Result(function(), notes=tuple(dict.fromkeys(notes)))
    except TorchrelayError as error:
        return Result(error=str(error))


@dataclass
class _Query:
    result: Result[Any] = field(default_factory=lambda: Result(is_loading=True))
    version: Hashable = None
    refresh: futures.Future[None] | None = None
    started_at: float = 0
    expires_at: float = 0
    rests_until: float = 0
    used_at: float = 0


class QueryCache:
    """A stale-while-revalidate cache. It makes calls only while a page asks for their results."""

    def __init__(self, workers: int) -> None:
        self._pool = futures.ThreadPoolExecutor(workers)
        self._queries: dict[Hashable, _Query] = {}
        self._lock = threading.Lock()

    def get(
        self,
        key: Hashable,
        function: Callable[[], T],
        *,
        max_age: float,
        version: Hashable = None,
        wait: float = WAIT_SECONDS,
    ) -> Result[T]:
        """Return the last result of `function`. Call it again if that is too old or of another `version`."""
        now = time.monotonic()
        with self._lock:
            self._queries = {
                name: each for name, each in self._queries.items() if now < each.used_at + _UNUSED_SECONDS
            }
            query = self._queries.setdefault(key, _Query())
            query.used_at = now
            is_stale = now >= query.expires_at or version != query.version
            if query.refresh is None or (query.refresh.done() and is_stale and now >= query.rests_until):
                query.started_at = now
                query.refresh = self._pool.submit(self._refresh, query, function, max_age, version)
            refresh = query.refresh
        with suppress(futures.TimeoutError):
            refresh.result(max(0, query.started_at + wait - now))
        return query.result if version == query.version else replace(query.result, is_loading=True)

    def _refresh(self, query: _Query, function: Callable[[], Any], max_age: float, version: Hashable) -> None:
        start = time.monotonic()
        result = call(function)
        end = time.monotonic()
        if result.error:
            # A timeout has made no load, so it needs no rest.
            result, max_age, start = replace(result, value=query.result.value), _RETRY_SECONDS, end
        with self._lock:
            query.result, query.version = result, version
            query.expires_at, query.rests_until = end + max_age, end + _REST_FACTOR * (end - start)
