"""The blocking Kubernetes client."""

import threading
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

from torchrelay.kube.config import Config
from torchrelay.kube.errors import ApiError
from torchrelay.kube.list_watch import Pager
from torchrelay.kube.request import (
    ANY_JSON,
    DEFAULT_TIMEOUT,
    JSON,
    Params,
    Request,
    WarningHandler,
    decode_response,
)

if TYPE_CHECKING:
    from torchrelay.kube.watch import Notification


class Api:
    """A thread-safe API client. Every failure is a KubeError. `notify` gets the server's warnings."""

    def __init__(self, config: Config, *, notify: Callable[[str], None] | None = None) -> None:
        from torchrelay.kube.transport import Transport  # Local commands need no `http.client`.

        self.config = config
        self._transport = Transport(config, WarningHandler(notify))

    def close(self) -> None:
        """Close the idle connections. A stream or watch ends when its generator is closed."""
        self._transport.close()

    def request(
        self,
        method: str,
        path: str,
        *,
        params: Params | None = None,
        body: object = None,
        content_type: str = JSON,
        timeout: float = DEFAULT_TIMEOUT,
        accept: str = ANY_JSON,
    ) -> Any:
        """Send a request and return its decoded response, or None if that is empty.

        A POST or PATCH that may have arrived is not resent.
        """
        request = Request(
            self.config,
            method,
            path,
            params=params,
            body=body,
            content_type=content_type,
            timeout=timeout,
            accept=accept,
        )
        response = self._transport.fetch(request)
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
    ) -> Generator["Notification", None, None]:
        """Yield ADDED for each object, SYNCED once, then ADDED, MODIFIED and DELETED until `timeout`.

        A failure of the first list raises. Later outages are retried for two minutes. By setting `until`,
        another thread can end the watch at the server's next message.
        """
        from torchrelay.kube.watch import BlockingWatch

        list_all = partial(self._list, path, params)
        yield from BlockingWatch(
            self.config, self._transport, path, params, timeout, list_all, until
        ).notifications()

    def _list(self, path: str, params: Params | None, timeout: float) -> tuple[list[bytes], str]:
        try:
            return self._read_pages(path, params, timeout)
        except ApiError as error:
            if error.status != 410:
                raise
        return self._read_pages(path, params, timeout)  # The snapshot expired between two pages.

    def _read_pages(self, path: str, params: Params | None, timeout: float) -> tuple[list[bytes], str]:
        pager = Pager(self.config.server, params)
        objects: list[bytes] = []
        while not pager.done:
            request = Request(self.config, "GET", path, params=pager.params, timeout=timeout)
            objects += pager.read(self._transport.fetch(request))
        return objects, pager.resource_version
