"""Run the operator's process: serve probes and metrics, lead or stand by, and stop on a signal."""

import asyncio
import logging
import os
import resource
import signal
import socket
from collections.abc import Collection
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from torchrelay import plan
from torchrelay.coordinator import Coordinator
from torchrelay.coordinator.relay import Relay
from torchrelay.kube import Api, Config
from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.resources import DEPLOYMENTS, JOBS, PODS, SERVICES
from torchrelay.model.node import BAD_CONDITIONS
from torchrelay.operator.controller import DEFAULT_WORKERS, Controller
from torchrelay.operator.coordinator_endpoint import WILDCARDS, CoordinatorEndpoint, own_address
from torchrelay.operator.election import LeaderElector, LeaseName, identity_of
from torchrelay.operator.task_group import run_together

log = logging.getLogger(__name__)
# aiohttp logs a traceback for whatever is not HTTP, such as a scraper that tries TLS.
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))

_EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(frozen=True, kw_only=True)
class OperatorOptions:
    """The operator's settings, from its flags."""

    planner_config: plan.PlannerConfig = plan.CLUSTER
    """Its coordinator is filled in from the endpoint."""
    bad_conditions: Collection[str] = BAD_CONDITIONS
    workers: int | None = None
    train_jobs: bool = False
    qps: float | None = None
    burst: int | None = None
    lease: LeaseName | None = None
    """None turns leader election off."""
    probes: socket.socket | None = None
    metrics: socket.socket | None = None


def check_access(api: Api, namespace: str | None) -> None:
    """Raise ApiError if the CRD is missing, or the operator may not list a resource that it needs."""
    for kind in (JOBS, PODS, SERVICES, DEPLOYMENTS):
        api.request("GET", kind.path(namespace), params={"limit": "1"})


def serve(
    config: Config, namespace: str | None, endpoint: CoordinatorEndpoint, options: OperatorOptions
) -> None:
    """Run the jobs of one namespace, or of all, until SIGTERM or SIGINT."""
    _allow_many_sockets()

    async def until_signalled() -> None:
        running = asyncio.create_task(_run(config, namespace, endpoint, options))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, running.cancel)
        with suppress(asyncio.CancelledError):
            await running
        log.info("stopped")

    uvloop.run(until_signalled())  # asyncio's own loop takes a quarter more CPU for each write.


async def _run(
    config: Config, namespace: str | None, endpoint: CoordinatorEndpoint, options: OperatorOptions
) -> None:
    async with AsyncExitStack() as stack:
        lease_api = await stack.enter_async_context(AsyncApi(config))
        election = options.lease and LeaderElector(lease_api, options.lease, _identity(config, endpoint))
        leads = election.leads if election else lambda: True
        api = await stack.enter_async_context(
            AsyncApi(config, options.qps, options.burst, notify=partial(log.warning, "%s"), may_write=leads)
        )
        coordinator = Coordinator(
            endpoint.socket, endpoint.tls, may_send_orders=leads, standby_token=endpoint.standby_token
        )
        controller = Controller(
            api,
            namespace,
            replace(options.planner_config, coordinator=endpoint.address),
            coordinator,
            bad_conditions=options.bad_conditions,
            workers=options.workers or DEFAULT_WORKERS,
            train_jobs=options.train_jobs,
        )
        await _start_http(stack, controller, options.probes, options.metrics)
        acting = (
            _lead_or_stand_by(election, controller, coordinator, endpoint) if election else controller.lead()
        )
        await run_together(controller.watch(), acting, until=asyncio.FIRST_COMPLETED)


async def _start_http(
    stack: AsyncExitStack, controller: Controller, probes: socket.socket | None, metrics: socket.socket | None
) -> None:
    """Serve /healthz and /readyz on `probes` and /metrics on `metrics`, which may be one socket.

    The event loop that reconciles also serves them, so a stuck operator fails its probes.
    """

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        is_ready = controller.synced.is_set()
        return web.Response(text="ok\n") if is_ready else web.Response(status=503, text="still listing\n")

    async def scrape(_: web.Request) -> web.Response:
        return web.Response(body=controller.render_metrics(), headers={"Content-Type": _EXPOSITION})

    routes = [(probes, "/healthz", healthz), (probes, "/readyz", readyz), (metrics, "/metrics", scrape)]
    for listener in filter(None, {probes, metrics}):
        application = web.Application()
        application.add_routes(web.get(path, handler) for at, path, handler in routes if at is listener)
        runner = web.AppRunner(application, access_log=None, logger=log, shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener).start()


async def _lead_or_stand_by(
    election: LeaderElector, controller: Controller, coordinator: Coordinator, endpoint: CoordinatorEndpoint
) -> None:
    """Alternate between standby and leader.

    The agents' port goes to the relay and the coordinator in turn.
    """
    relay = Relay(endpoint.socket, endpoint.address.fingerprint, endpoint.standby_token)
    await controller.synced.wait()  # A replica that cannot list must not take the Lease.
    try:
        while True:
            await run_together(election.acquire(relay.follow), relay.run(), until=asyncio.FIRST_COMPLETED)
            log.info("leading", extra={"identity": election.identity})
            coordinator.expect_reconnects()
            await run_together(election.renew(), controller.lead(), until=asyncio.FIRST_COMPLETED)
            log.warning("no longer leading", extra={"identity": election.identity})
    finally:
        await election.release()


def _identity(config: Config, endpoint: CoordinatorEndpoint) -> str:
    host, port, *_ = endpoint.socket.getsockname()
    if host in WILDCARDS:
        host = os.environ.get("POD_IP") or own_address(config)
    return identity_of(os.environ.get("POD_NAME") or socket.gethostname(), (host, port))


def _allow_many_sockets() -> None:
    """Raise the limit on open files. The leader holds a socket for each agent, and a standby two."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
