"""Serve the dashboard on loopback, to whoever has its token.

The token starts every path. A cookie would not do: browsers send it to every other port of localhost too.
"""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from aiohttp import web
from yarl import URL

from torchrelay.model.errors import NotFound, TorchrelayError
from torchrelay.model.safe_text import printable
from torchrelay.ui import actions, queries, templating
from torchrelay.ui.dashboard import Dashboard, Loading, Page, Parameters
from torchrelay.ui.job_cache import CachedJob
from torchrelay.ui.views import job_list, logs, nodes, overview, ranks

View = Callable[[Dashboard, Parameters], Page]
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_LOOPBACK = "127.0.0.1"
_JOB = "/jobs/{namespace}/{name}"
_VIEWS: dict[str, View] = {
    "/": job_list.view,
    "/nodes": nodes.view,
    _JOB: overview.view,
    f"{_JOB}/ranks": ranks.view,
    f"{_JOB}/logs": logs.view,
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def serve(dashboard: Dashboard, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve until interrupted, and call `on_ready` with the URL. Port 0 means any that is free."""
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise TorchrelayError(f"cannot listen on port {port} ({error}); choose another --port") from None
    server = _Server(dashboard, listener.getsockname()[1])

    async def run() -> None:
        # The access log would hold the token.
        runner = web.AppRunner(server.application(), access_log=None)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        on_ready(server.url)
        await asyncio.Event().wait()

    dashboard.cache.start()
    templating.precompile()
    asyncio.run(run())


class _Server:
    def __init__(self, dashboard: Dashboard, port: int) -> None:
        self._dashboard = dashboard
        self._token = secrets.token_hex(16)
        self._root = f"/{self._token}"
        self.url = f"http://{_LOOPBACK}:{port}{self._root}/"
        self._hosts = {
            URL(f"http://{name}:{port}").host_port_subcomponent for name in (_LOOPBACK, "localhost")
        }
        # Not the loop's own, which Ctrl-C would wait for.
        self._threads = ThreadPoolExecutor(16)

    def application(self) -> web.Application:
        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            if not self._is_authorized(request):
                return web.Response(status=403, text="Open the address that 'torchrelay ui' printed.\n")
            return await handler(request)

        async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
            response.headers.update(_HEADERS)
            is_static = isinstance(response, web.FileResponse)  # Their URLs change with the token.
            response.headers["Cache-Control"] = "max-age=86400" if is_static else "no-store"

        application = web.Application(middlewares=[guard])
        application.on_response_prepare.append(add_headers)
        routes = [web.get(self._root + path, partial(self._show, view)) for path, view in _VIEWS.items()]
        application.add_routes(
            [
                *routes,
                web.get(self._root, partial(self._show, job_list.view)),
                web.post(f"{self._root}{_JOB}/{{action:{'|'.join(actions.NAMES)}}}", self._act),
                web.static(f"{self._root}/static", Path(__file__).with_name("static")),
            ]
        )
        return application

    def _is_authorized(self, request: web.Request) -> bool:
        """Check the Host against DNS rebinding, the Origin against other sites' requests, and the token."""
        host, origin = request.headers.get("Host"), request.headers.get("Origin")
        token = request.rel_url.raw_path.removeprefix("/").partition("/")[0]
        return (
            host in self._hosts
            and (origin == f"http://{host}" or (origin is None and request.method in ("GET", "HEAD")))
            and token.isascii()
            and secrets.compare_digest(token, self._token)
        )

    async def _show(self, view: View, request: web.Request) -> web.Response:
        parameters = {**request.query, **request.match_info}
        loop = asyncio.get_running_loop()
        status, html = await loop.run_in_executor(
            self._threads, self._render, view, parameters, request.rel_url
        )
        return web.Response(status=status, text=html, content_type="text/html")

    def _render(self, view: View, parameters: Parameters, url: URL) -> tuple[int, str]:
        dashboard, status = self._dashboard, 200
        try:
            page = view(dashboard, parameters)
        except Loading:
            page = Page("message.html", {"message": ""})
        except TorchrelayError as error:
            page = Page("message.html", {"message": str(error)})
            status = 404 if isinstance(error, NotFound) else 400 if dashboard.cache.has_synced else 503
        return status, templating.render(
            page.template,
            dashboard=dashboard,
            parameters=parameters,
            root=self._root,
            job_url=self._job_url,
            this_url=partial(_with_parameters, url),
            available_actions=actions.available,
            **page.values,
        )

    def _job_url(self, job: CachedJob, *tab: str, **query: int) -> str:
        return str(URL(self._root).joinpath("jobs", job.namespace, job.name, *tab).with_query(query))

    async def _act(self, request: web.Request) -> web.Response:
        form = {name: str(value) for name, value in (await request.post()).items()}
        act = partial(actions.perform, self._dashboard, {**form, **request.match_info})
        result = await asyncio.get_running_loop().run_in_executor(self._threads, queries.call, act)
        lines = [result.error] if result.error else [str(result.value), *result.notes]
        return web.Response(status=400 if result.error else 200, text="\n".join(map(printable, lines)))


def _with_parameters(url: URL, **changes: str | int) -> str:
    """Return the URL with these query parameters set. Empty ones are removed."""
    query = {**url.query, **changes}
    return str(url.with_query({name: value for name, value in query.items() if value != ""}))
