"""The work queue of job keys, and the fair ordering that it shares with the write scheduler."""

import asyncio
import heapq
import itertools
import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 60


class _Group(Generic[Item]):
    def __init__(self) -> None:
        self.in_progress = 0
        self.waiting = OrderedDict[int, Item]()
        """The items by ticket, oldest first."""
        self._tickets = itertools.count()
        self._by_priority: list[tuple[int, int]] = []
        """A heap, which may still hold tickets that were already taken as the oldest."""
        self._serves_by_priority = itertools.cycle((False, True))

    def add(self, item: Item, priority: int) -> None:
        if len(self._by_priority) > 2 * len(self.waiting):
            self._by_priority = sorted(each for each in self._by_priority if each[1] in self.waiting)
        ticket = next(self._tickets)
        self.waiting[ticket] = item
        heapq.heappush(self._by_priority, (-priority, ticket))

    def take(self) -> Item:
        if not next(self._serves_by_priority):
            return self.waiting.popitem(last=False)[1]
        while (ticket := heapq.heappop(self._by_priority)[1]) not in self.waiting:
            pass
        return self.waiting.pop(ticket)


class FairQueue(Generic[Item]):
    """A queue that serves groups round-robin.

    Within a group it alternates between the oldest item, so that none starves, and the highest priority, so
    that a new job does not wait for a whole resync.
    """

    def __init__(self, max_per_group: float = math.inf) -> None:
        self._max_per_group = max_per_group
        self._groups: dict[Hashable, _Group[Item]] = {}
        self._rotation = OrderedDict[Hashable, None]()

    def __bool__(self) -> bool:
        """Return whether `take` has an item to give."""
        return bool(self._rotation)

    def add(self, item: Item, group: Hashable, priority: int) -> None:
        if group not in self._groups:
            self._groups[group] = _Group()
        self._groups[group].add(item, priority)
        self._review(group)

    def take(self) -> Item:
        """Return the next item, which counts against its group's limit until `finish`."""
        group, _ = self._rotation.popitem(last=False)
        state = self._groups[group]
        state.in_progress += 1
        item = state.take()
        self._review(group)
        return item

    def finish(self, group: Hashable) -> None:
        self._groups[group].in_progress -= 1
        self._review(group)

    def _review(self, group: Hashable) -> None:
        state = self._groups[group]
        if state.waiting and state.in_progress < self._max_per_group:
            self._rotation.setdefault(group)
        elif not (state.waiting or state.in_progress):
            del self._groups[group]


def retry_delay(earlier_failures: int) -> float:
    """Return the exponential backoff, in seconds."""
    return min(_FIRST_RETRY_SECONDS * (1 << min(earlier_failures, 20)), _LAST_RETRY_SECONDS)


class WorkQueue(Generic[Key]):
    """A deduplicating queue of keys, in the order of `FairQueue`.

    A key waits at most once, and never runs twice at a time. At most `max_per_group` keys of a group run at a
    time. `on_taken` gets the seconds that each key waited.
    """

    def __init__(
        self,
        group_of: Callable[[Key], Hashable] = lambda key: None,
        priority_of: Callable[[Key], int] = lambda key: 0,
        on_taken: Callable[[float], None] = lambda seconds: None,
        max_per_group: float = math.inf,
    ) -> None:
        self._group_of = group_of
        self._on_taken = on_taken
        self._priority_of = priority_of
        self._ready = FairQueue[tuple[Key, float]](max_per_group)
        self._has_ready = asyncio.Event()
        self._wanted: set[Key] = set()
        self._held: set[Key] = set()
        """The keys that are running, or resting afterwards."""
        self._timers: dict[Key, tuple[float, asyncio.Handle]] = {}
        self._failures = Counter[Key]()

    def __len__(self) -> int:
        return len(self._wanted)

    def add(self, key: Key) -> None:
        """Schedule `key`. If it is running, it runs once more afterwards."""
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._held:
                self._make_ready(key)

    def add_after(self, key: Key, seconds: float) -> None:
        """Schedule `key` after a delay. The earliest of several wins, and the key's next run cancels it."""
        loop = asyncio.get_running_loop()
        moment = loop.time() + seconds
        if key not in self._timers or moment < self._timers[key][0]:
            self._cancel_timer(key)
            self._timers[key] = moment, loop.call_at(moment, self.add, key)

    async def take(self) -> Key:
        while not self._ready:
            self._has_ready.clear()
            await self._has_ready.wait()
        key, ready_at = self._ready.take()
        self._wanted.remove(key)
        self._held.add(key)
        self._cancel_timer(key)
        self._on_taken(time.monotonic() - ready_at)
        return key

    def done(self, key: Key, *, failed: bool = False, rest: float = 0) -> None:
        """Finish a run of `key`, and hold it back for `rest` seconds.

        A failed key is retried with backoff.
        """
        self._ready.finish(self._group_of(key))
        self._wake_takers()
        if failed:
            self.add_after(key, retry_delay(self._failures[key]))
            self._failures[key] += 1
        else:
            del self._failures[key]
        if rest:
            asyncio.get_running_loop().call_later(rest, self._release, key)
        else:
            self._release(key)

    def _release(self, key: Key) -> None:
        self._held.remove(key)
        if key in self._wanted:
            self._make_ready(key)

    def _make_ready(self, key: Key) -> None:
        self._ready.add((key, time.monotonic()), self._group_of(key), self._priority_of(key))
        self._wake_takers()

    def _wake_takers(self) -> None:
        if self._ready:
            self._has_ready.set()

    def _cancel_timer(self, key: Key) -> None:
        if timer := self._timers.pop(key, None):
            timer[1].cancel()
