"""The blocking Kubernetes client."""

import math
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

from torchrelay.kube import list_watch
from torchrelay.kube.config import Config
from torchrelay.kube.errors import ApiError, Unreachable, suppress_status
from torchrelay.kube.list_watch import Change, EventReader, ObjectCache, Pager, needs_new_list
from torchrelay.kube.request import (
    DEFAULT_TIMEOUT,
    Backoff,
    Params,
    Request,
    WarningHandler,
    decode_response,
    not_the_api,
)

Object = dict[str, Any]
Notification = tuple[str, Object]

OUTAGE_SECONDS = 120.0


class Api:
    """A thread-safe API client. Every failure is a KubeError. `notify` gets the server's warnings."""

    def __init__(self, config: Config, *, notify: Callable[[str], None] | None = None) -> None:
        from torchrelay.kube.transport import Transport  # Local commands need no `http.client`.

        self.config = config
        self._transport = Transport(config, WarningHandler(notify))

    def close(self) -> None:
        """Close the idle connections. A stream or watch ends when its generator is closed."""
        self._transport.close()

    def request(self, method: str, path: str, **options: Any) -> Any:
        """Send a request and return its decoded response, or None if that is empty.

        `options` are those of `Request`, such as `params` and `body`.
        """
        response = self._transport.fetch(Request(self.config, method, path, **options))
        return decode_response(response, object, self.config.server) if response else None

    def items(self, path: str, *, params: Params | None = None, shape: Any = dict) -> list[Any]:
        """List every object from one consistent snapshot. A slim struct as `shape` decodes faster."""
        objects, _ = self._list(path, params, DEFAULT_TIMEOUT)
        return [decode_response(raw, shape, self.config.server) for raw in objects]

    def stream(
        self, path: str, *, params: Params | None = None, timeout: float | None = None
    ) -> Generator[bytes, None, None]:
        """Yield the body's chunks as they arrive. Raise Unreachable if a read takes over `timeout`."""
        read_timeout = None if timeout is None else max(timeout, 0.001)
        request = Request(self.config, "GET", path, params=params, timeout=read_timeout or DEFAULT_TIMEOUT)
        with closing(self._transport.stream(request, lambda: read_timeout)) as chunks:
            yield from filter(None, chunks)

    def watch(
        self,
        path: str,
        *,
        params: Params | None = None,
        timeout: float | None = None,
        until: threading.Event | None = None,
    ) -> Generator[Notification, None, None]:
        """Yield ADDED for each object, SYNCED once, then ADDED, MODIFIED and DELETED until `timeout`.

        A failure of the first list raises. Later outages are retried for two minutes. By setting `until`,
        another thread can end the watch at the server's next message.
        """
        yield from _Watch(self, path, params, timeout, until).notifications()

    def _list(self, path: str, params: Params | None, timeout: float) -> tuple[list[bytes], str]:
        """Return the objects and the list's resourceVersion. `timeout` limits each page."""
        with suppress_status(410):
            return self._read_pages(path, params, timeout)
        return self._read_pages(path, params, timeout)  # The snapshot expired between two pages.

    def _read_pages(self, path: str, params: Params | None, timeout: float) -> tuple[list[bytes], str]:
        pager = Pager(self.config.server, params)
        objects: list[bytes] = []
        while not pager.done:
            request = Request(self.config, "GET", path, params=pager.params, timeout=timeout)
            objects += pager.read(self._transport.fetch(request))
        return objects, pager.resource_version


class _Watch:
    """Lists a resource, then follows its changes across dropped streams and outages."""

    def __init__(
        self, api: Api, path: str, params: Params | None, timeout: float | None, until: threading.Event | None
    ) -> None:
        self._api = api
        self._server = api.config.server
        self._path = path
        self._params = params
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
                    f"{self._server} keeps ending the watch at once; check any proxy in between"
                )
            time.sleep(self._within(delay))

    def _list(self, timeout: float) -> Iterator[Notification]:
        objects, resource_version = self._api._list(self._path, self._params, timeout)
        for change in self._cache.replace(self._cache.stage(objects), resource_version):
            yield from _notifications_of(change)

    def _follow(self) -> Iterator[Notification]:
        params = self._cache.watch_params(self._params)
        request = Request(
            self._api.config, "GET", self._path, params=params, timeout=self._within(DEFAULT_TIMEOUT)
        )
        reader = EventReader(self._server)
        stream = self._api._transport.stream(request, lambda: self._within(list_watch.SILENCE_SECONDS))
        with closing(stream) as chunks:
            next(chunks)
            self._was_accepted = True
            self._backoff.stream_opened()
            for chunk in chunks:
                for event in reader.feed(chunk):
                    self._backoff.reset()
                    change = self._cache.apply(event)
                    if change and event.type == "DELETED":  # Give its final state, not the cached one.
                        yield "DELETED", self._decode(bytes(event.object))
                    elif change:
                        yield from _notifications_of(change)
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
        return decode_response(raw, Object, self._server)

    def _reject(self, name: str, error: Exception) -> None:
        raise not_the_api(self._server) from error


def _notifications_of(change: Change[Object]) -> Iterator[Notification]:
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
