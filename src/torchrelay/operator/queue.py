"""A work queue of keys, not events: whoever takes a key reads the current state."""

import asyncio
from collections import Counter
from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 60


class KeyedQueue(Generic[Key]):
    """First in, first out. A key waits at most once, and never runs twice at a time."""

    def __init__(self) -> None:
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._wanted: set[Key] = set()
        self._running: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._failures = Counter[Key]()

    def add(self, key: Key) -> None:
        """Schedule `key`. If it is running, it runs once more afterwards."""
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._running:
                self._ready.put_nowait(key)

    def add_after(self, key: Key, seconds: float) -> None:
        """Of several delays the shortest counts. The key's next run cancels it, and may ask again."""
        loop = asyncio.get_running_loop()
        moment = loop.time() + seconds
        if key not in self._timers or moment < self._timers[key].when():
            self._cancel_timer(key)
            self._timers[key] = loop.call_at(moment, self.add, key)

    async def take(self) -> Key:
        key = await self._ready.get()
        self._wanted.remove(key)
        self._running.add(key)
        self._cancel_timer(key)
        return key

    def done(self, key: Key, *, failed: bool = False) -> None:
        """A failed key comes back by itself, later each time."""
        self._running.remove(key)
        if failed:
            self.add_after(
                key, min(_FIRST_RETRY_SECONDS * 2 ** min(self._failures[key], 20), _LAST_RETRY_SECONDS)
            )
            self._failures[key] += 1
        else:
            del self._failures[key]
        if key in self._wanted:
            self._ready.put_nowait(key)

    def _cancel_timer(self, key: Key) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
