"""Merge several blocking iterators into one."""

import queue
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class IdleTimeout(Exception):
    """No stream yielded anything within the timeout."""


class StreamMerger(Generic[K, T]):
    """Reads each stream in a daemon thread, and queues the items."""

    def __init__(self) -> None:
        self.open: set[K] = set()
        self._queue: queue.Queue[tuple[K, tuple[T] | Exception | None]] = queue.Queue(1024)
        self._is_closed = False

    def add(self, key: K, stream: Iterable[T]) -> None:
        self.open.add(key)
        threading.Thread(target=self._read_stream, args=(key, stream), daemon=True).start()

    def take(self, timeout: float | None) -> tuple[T, ...]:
        """Return the next item of any stream, or nothing if one has ended instead. Raise a stream's error."""
        try:
            key, arrival = self._queue.get(timeout=timeout)
        except queue.Empty:
            raise IdleTimeout from None
        if isinstance(arrival, Exception):
            raise arrival
        if arrival is None:
            self.open.remove(key)
        return arrival or ()

    def close(self) -> None:
        """Stop reading. Each stream is dropped at its next item."""
        self._is_closed = True
        with suppress(queue.Empty):
            while True:
                self._queue.get_nowait()

    def _read_stream(self, key: K, stream: Iterable[T]) -> None:
        try:
            for item in stream:
                if self._is_closed:
                    return
                self._queue.put((key, (item,)))
        except Exception as error:
            self._queue.put((key, error))
        self._queue.put((key, None))


def interleave(
    streams: Sequence[Iterator[T]],
    *,
    at_once: int | None = None,
    timeout: float | None = None,
    progress: Callable[[], object] = lambda: None,
) -> Iterator[T]:
    """Yield the streams' items as they come, until all have ended or one fails.

    Raise IdleTimeout if no item comes for `timeout` seconds and `progress` has not changed either.
    """
    waiting = enumerate(streams)
    with closing(StreamMerger[int, T]()) as merger:
        while True:
            for index, stream in islice(waiting, at_once and at_once - len(merger.open)):
                merger.add(index, stream)
            if not merger.open:
                return
            before = progress()
            try:
                items = merger.take(timeout)
            except IdleTimeout:
                if progress() == before:
                    raise
            else:
                yield from items
