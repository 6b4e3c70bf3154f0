"""An informer: a collection held in memory and kept current by a watch."""

import asyncio
import enum
import logging
from collections.abc import Callable
from contextlib import aclosing
from typing import Generic, TypeVar

import msgspec

from torchrelay.kube import list_watch
from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.backoff import Backoff
from torchrelay.kube.errors import ApiError, KubeError
from torchrelay.kube.list_watch import Change, Entries, EventReader, Mirror, Pager, needs_new_list
from torchrelay.kube.request import Params

T = TypeVar("T")

log = logging.getLogger(__name__)

REFUSED_SECONDS = 2.0
"""The shortest wait before an optional collection is asked for again."""


class _State(enum.Enum):
    LISTING = "listing"
    """There is no version to resume from. Readers see the old content until the new list is whole."""

    WATCHING = "watching"
    """Following events from the last version seen. A stream that ends, breaks or falls silent is resumed."""


class Cache(Generic[T]):
    """`on_change(old, new)` runs after the store has changed: old is None if added, new is None if deleted.

    An object that `decode` rejects is logged, and keeps its last good version if it had one.

    With `on_refusal` the collection is optional. That is told once when the server will not list it, and
    told None when it does after all.
    """

    def __init__(
        self,
        api: AsyncApi,
        path: str,
        *,
        decode: Callable[[bytes | msgspec.Raw], T],
        on_change: Callable[[T | None, T | None], None],
        params: Params | None = None,
        on_refusal: Callable[[ApiError | None], None] | None = None,
    ) -> None:
        self.synced = asyncio.Event()
        self.answered = asyncio.Event()
        """Synced, or optional and refused."""
        self._on_refusal = on_refusal
        self._is_refused = False
        self._following: asyncio.Task[None] | None = None
        self._api = api
        self._path = path
        self._params = params
        self._on_change = on_change
        self._mirror: Mirror[T] = Mirror(decode, self._log_rejected)
        self._backoff = Backoff()

    def get(self, namespace: str | None, name: str) -> T | None:
        """Cluster-scoped objects have the namespace "" or None."""
        return self._mirror.get((namespace or "", name))

    def values(self) -> list[T]:
        return self._mirror.values()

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

    async def catch_up(self) -> None:
        """Returns once the cache has every change made before this call. Only a new list can show that."""
        self.answered.clear()
        if self._following:
            self._following.cancel()
        await self.answered.wait()

    async def _follow(self) -> None:
        state = _State.LISTING
        while True:
            error: KubeError | None = None
            try:
                if state is _State.LISTING:
                    await self._list()
                    state = _State.WATCHING
                await self._watch()
            except KubeError as failure:
                error = failure
                if self._accept_refusal(error):
                    state = _State.LISTING
                    await asyncio.sleep(max(REFUSED_SECONDS, self._backoff.next_delay(error)))
                    continue
                level = logging.INFO if needs_new_list(error) else logging.WARNING
                log.log(level, "cache interrupted: path=%s state=%s error=%s", self._path, state.value, error)
                if needs_new_list(error):
                    state = _State.LISTING
            await asyncio.sleep(self._backoff.next_delay(error))

    def _accept_refusal(self, error: KubeError) -> bool:
        if not (self._on_refusal and isinstance(error, ApiError)):
            return False
        # A CRD whose conversion webhook is down answers 500, and must not keep the others from starting.
        if error.status not in (403, 404) and (error.status < 500 or self.answered.is_set()):
            return False
        if error.status == 404 or not self.answered.is_set():  # `catch_up` must leave nothing outdated.
            for change in self._mirror.replace({}, ""):
                self._announce(change)
        if not self._is_refused:
            self._is_refused = True
            self._on_refusal(error)
        self.answered.set()
        return True

    async def _list(self) -> None:
        pager = Pager(self._api.config.server, self._params)
        listed: Entries[T] = {}
        while not pager.done:
            page = await self._api.request("GET", self._path, params=pager.params)
            listed |= self._mirror.stage(pager.read(page))
        for change in self._mirror.replace(listed, pager.resource_version):
            self._announce(change)
        self.synced.set()
        self.answered.set()

    async def _watch(self) -> None:
        params = self._mirror.watch_params(self._params)
        reader = EventReader(self._api.config.server)
        stream = self._api.stream(self._path, params=params, timeout=list_watch.SILENCE_SECONDS)
        async with aclosing(stream) as chunks:
            await anext(chunks)
            self._backoff.stream_opened()
            if self._on_refusal and self._is_refused:
                self._is_refused = False
                self._on_refusal(None)
            async for chunk in chunks:
                for event in reader.feed(chunk):
                    self._backoff.reset()
                    if change := self._mirror.apply(event):
                        self._announce(change)

    def _announce(self, change: Change[T]) -> None:
        try:
            self._on_change(*change)
        except Exception:
            log.exception("change handler failed: path=%s", self._path)

    def _log_rejected(self, name: str, error: Exception) -> None:
        log.warning("object skipped: path=%s object=%s error=%r", self._path, name, error)
