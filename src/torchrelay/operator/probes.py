"""The operator's HTTP endpoints: /healthz, /readyz and /metrics.

The event loop that reconciles also serves them, so a stuck operator fails its probes.
"""

import logging
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

log = logging.getLogger(__name__)
# aiohttp logs a traceback for whatever is not HTTP, such as a scraper that tries TLS.
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))

_EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"


@asynccontextmanager
async def serve_http(
    probes: socket.socket | None,
    metrics: socket.socket | None,
    *,
    is_ready: Callable[[], bool],
    render_metrics: Callable[[], bytes],
) -> AsyncIterator[None]:
    """Serve the endpoints for the duration of the context.

    The probes go on `probes` and the metrics on `metrics`. Either may be None, and both may be one socket.
    """

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n") if is_ready() else web.Response(status=503, text="still listing\n")

    async def scrape(_: web.Request) -> web.Response:
        return web.Response(body=render_metrics(), headers={"Content-Type": _EXPOSITION})

    routes = [(probes, "/healthz", healthz), (probes, "/readyz", readyz), (metrics, "/metrics", scrape)]
    async with AsyncExitStack() as stack:
        for listener in filter(None, {probes, metrics}):
            application = web.Application()
            application.add_routes(web.get(path, handler) for at, path, handler in routes if at is listener)
            runner = web.AppRunner(application, access_log=None, logger=log, shutdown_timeout=1)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.SockSite(runner, listener).start()
        yield
