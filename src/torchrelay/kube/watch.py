"""The blocking watch: a list, then its changes, across dropped streams and outages."""

import math
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

from torchrelay.kube import list_watch
from torchrelay.kube.config import Config
from torchrelay.kube.errors import ApiError, Unreachable
from torchrelay.kube.list_watch import Change, EventReader, ObjectCache, needs_new_list
from torchrelay.kube.request import DEFAULT_TIMEOUT, Backoff, Params, Request, decode_response, not_the_api
from torchrelay.kube.transport import Transport

Object = dict[str, Any]
Notification = tuple[str, Object]

OUTAGE_SECONDS = 120.0


class BlockingWatch:
    """Lists a resource, then follows its changes.

    `list_all` takes a timeout for each page, and returns the objects and the list's resourceVersion.
    """

    def __init__(
        self,
        config: Config,
        transport: Transport,
        path: str,
        params: Params | None,
        timeout: float | None,
        list_all: Callable[[float], tuple[list[bytes], str]],
        until: threading.Event | None = None,
    ) -> None:
        self._config = config
        self._transport = transport
        self._path = path
        self._params = params
        self._list_all = list_all
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._until = until
        self._cache = ObjectCache(self._decode, self._reject)
        self._backoff = Backoff()
        self._was_accepted = False

    def notifications(self) -> Generator[Notification, None, None]:
        yield from self._list(DEFAULT_TIMEOUT)
        yield "SYNCED", {}
        must_list = False
        while self._seconds_left() > 0:
            error: ApiError | Unreachable | None = None
            try:
                if must_list:
                    yield from self._list(self._within(DEFAULT_TIMEOUT))
                    must_list = False
                yield from self._follow()
            except (ApiError, Unreachable) as failure:
                if self._is_final(failure):
                    raise
                error, must_list = failure, must_list or needs_new_list(failure)
            delay = self._backoff.next_delay(error)
            if self._backoff.seconds_failing() > OUTAGE_SECONDS:
                raise error or Unreachable(
                    f"{self._config.server} keeps ending the watch at once; check any proxy in between"
                )
            time.sleep(self._within(delay))

    def _list(self, timeout: float) -> Iterator[Notification]:
        objects, resource_version = self._list_all(timeout)
        for change in self._cache.replace(self._cache.stage(objects), resource_version):
            yield from _describe(change)

    def _follow(self) -> Iterator[Notification]:
        params = self._cache.watch_params(self._params)
        request = Request(
            self._config, "GET", self._path, params=params, timeout=self._within(DEFAULT_TIMEOUT)
        )
        reader = EventReader(self._config.server)
        with closing(
            self._transport.stream(request, lambda: self._within(list_watch.SILENCE_SECONDS))
        ) as chunks:
            next(chunks)
            self._was_accepted = True
            self._backoff.stream_opened()
            for chunk in chunks:
                for event in reader.feed(chunk):
                    self._backoff.reset()
                    change = self._cache.apply(event)
                    if change and event.type == "DELETED":
                        yield (
                            "DELETED",
                            self._decode(bytes(event.object)),
                        )  # The final state, not the held one.
                    elif change:
                        yield from _describe(change)
                if self._seconds_left() <= 0:
                    return

    def _is_final(self, error: ApiError | Unreachable) -> bool:
        """Return whether to give up.

        Only a first watch's 4xx is final, since a restarting server may return any status.
        """
        refused = isinstance(error, ApiError) and error.status < 500 and error.status not in (408, 410, 429)
        return refused and not self._was_accepted

    def _seconds_left(self) -> float:
        return 0 if self._until and self._until.is_set() else self._deadline - time.monotonic()

    def _within(self, seconds: float) -> float:
        return max(min(seconds, self._seconds_left()), 0.001)

    def _decode(self, raw: bytes) -> Object:
        return decode_response(raw, Object, self._config.server)

    def _reject(self, name: str, error: Exception) -> None:
        raise not_the_api(self._config.server) from error


def _describe(change: Change[Object]) -> Iterator[Notification]:
    old, new = change
    if old and new and _uid(old) == _uid(new):
        yield "MODIFIED", new
        return
    if old:
        yield "DELETED", old
    if new:
        yield "ADDED", new


def _uid(resource: Object) -> object:
    return resource.get("metadata", {}).get("uid")
