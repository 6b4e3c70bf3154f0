"""An informer: a collection held in memory and kept current by a watch."""

import asyncio
import enum
import logging
from collections.abc import Callable
from contextlib import aclosing
from typing import Generic, TypeVar

from torchrelay.kube import list_watch
from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.errors import ApiError, KubeError
from torchrelay.kube.list_watch import Change, Entries, EventReader, ObjectCache, Pager, needs_new_list
from torchrelay.kube.request import Backoff, Params

T = TypeVar("T")

log = logging.getLogger(__name__)

UNAVAILABLE_RETRY_SECONDS = 2.0
"""The shortest wait before an unavailable optional resource is listed again."""


class _InformerState(enum.Enum):
    LISTING = "listing"
    """There is no version to resume from. Readers see the old content until the new list is whole."""

    WATCHING = "watching"
    """Following events from the last version seen. A stream that ends, breaks or falls silent is resumed."""


class Informer(Generic[T]):
    """Lists and watches one resource, and keeps its objects in memory.

    `on_change(old, new)` runs after each change: `old` is None for an addition, and `new` for a deletion. An
    object that `decode` rejects is logged, and keeps its last good version.

    With `on_unavailable` the resource is optional. That callback gets the error once when the server will not
    list it, and None when it can be watched again.
    """

    def __init__(
        self,
        api: AsyncApi,
        path: str,
        *,
        decode: Callable[[bytes], T],
        on_change: Callable[[T | None, T | None], None],
        params: Params | None = None,
        on_unavailable: Callable[[ApiError | None], None] | None = None,
    ) -> None:
        self.synced = asyncio.Event()
        """Set once the resource has been listed, or is optional and unavailable."""
        self._on_unavailable = on_unavailable
        self._is_unavailable = False
        self._following: asyncio.Task[None] | None = None
        self._api = api
        self._path = path
        self._params = params
        self._on_change = on_change
        self._cache: ObjectCache[T] = ObjectCache(decode, self._log_rejected)
        self._backoff = Backoff()

    def get(self, namespace: str | None, name: str) -> T | None:
        """Return the cached object, or None. Cluster-scoped objects have the namespace "" or None."""
        return self._cache.get((namespace or "", name))

    def values(self) -> list[T]:
        return self._cache.values()

    async def run(self) -> None:
        """Keep the cache current until cancelled."""
        while True:
            self._following = following = asyncio.create_task(self._follow())
            try:
                await asyncio.wait([following])
            finally:
                following.cancel()
            if not following.cancelled():
                following.result()

    async def relist(self) -> None:
        """List again, and return once the cache has every change made before this call."""
        self.synced.clear()
        if self._following:
            self._following.cancel()
        await self.synced.wait()

    async def _follow(self) -> None:
        state = _InformerState.LISTING
        while True:
            error: KubeError | None = None
            try:
                if state is _InformerState.LISTING:
                    await self._list()
                    state = _InformerState.WATCHING
                await self._watch()
            except KubeError as failure:
                error = failure
                if self._handle_unavailable(error):
                    state = _InformerState.LISTING
                    await asyncio.sleep(max(UNAVAILABLE_RETRY_SECONDS, self._backoff.next_delay(error)))
                    continue
                level = logging.INFO if needs_new_list(error) else logging.WARNING
                log.log(
                    level,
                    "cache interrupted",
                    extra={"path": self._path, "state": state.value, "error": error},
                )
                if needs_new_list(error):
                    state = _InformerState.LISTING
            await asyncio.sleep(self._backoff.next_delay(error))

    def _handle_unavailable(self, error: KubeError) -> bool:
        """Return whether `error` means that an optional resource is unavailable, and if so report it."""
        if not (self._on_unavailable and isinstance(error, ApiError)):
            return False
        # A CRD whose conversion webhook is down answers 500, and must not keep the others from starting.
        if error.status not in (403, 404) and (error.status < 500 or self.synced.is_set()):
            return False
        if error.status == 404 or not self.synced.is_set():  # `relist` must leave nothing outdated.
            for change in self._cache.replace({}, ""):
                self._notify(change)
        if not self._is_unavailable:
            self._is_unavailable = True
            self._on_unavailable(error)
        self.synced.set()
        return True

    async def _list(self) -> None:
        pager = Pager(self._api.config.server, self._params)
        listed: Entries[T] = {}
        while not pager.done:
            page = await self._api.request("GET", self._path, params=pager.params)
            listed |= self._cache.stage(pager.read(page))
        for change in self._cache.replace(listed, pager.resource_version):
            self._notify(change)
        self.synced.set()

    async def _watch(self) -> None:
        params = self._cache.watch_params(self._params)
        reader = EventReader(self._api.config.server)
        stream = self._api.stream(self._path, params=params, timeout=list_watch.SILENCE_SECONDS)
        async with aclosing(stream) as chunks:
            await anext(chunks)
            self._backoff.stream_opened()
            if self._on_unavailable and self._is_unavailable:
                self._is_unavailable = False
                self._on_unavailable(None)
            async for chunk in chunks:
                for event in reader.feed(chunk):
                    self._backoff.reset()
                    if change := self._cache.apply(event):
                        self._notify(change)

    def _notify(self, change: Change[T]) -> None:
        try:
            self._on_change(*change)
        except Exception:
            log.exception("change handler failed", extra={"path": self._path})

    def _log_rejected(self, name: str, error: Exception) -> None:
        log.warning("object skipped", extra={"path": self._path, "object": name, "error": repr(error)})
