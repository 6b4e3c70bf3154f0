"""Start the operator, lead or stand by, and stop on a signal."""

import asyncio
import logging
import os
import resource
import signal
import socket
from collections.abc import Collection, Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torchrelay.coordinator import Coordinator
from torchrelay.coordinator.relay import Relay
from torchrelay.kube import Api, Config
from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.resources import DEPLOYMENTS, JOBS, PODS, SERVICES
from torchrelay.model.node import BAD_CONDITIONS
from torchrelay.operator.controller import DEFAULT_WORKERS, Controller
from torchrelay.operator.election import LeaderElector, identity_of
from torchrelay.operator.listener import WILDCARDS, Listener, listen, new_key, own_address
from torchrelay.operator.metrics import Metrics
from torchrelay.operator.settings import OperatorOptions

log = logging.getLogger(__name__)


def check_access(api: Api, namespace: str | None) -> None:
    """Fail at start, and in one line, if there is no CRD or no right to list what the caches hold."""
    for kind in (JOBS, PODS, SERVICES, DEPLOYMENTS):
        api.request("GET", kind.path(namespace), params={"limit": "1"})


def serve(
    config: Config,
    namespace: str | None,
    listener: Listener | None = None,
    bad_conditions: Collection[str] = BAD_CONDITIONS,
    settings: OperatorOptions | None = None,
) -> None:
    """Run the jobs of one namespace, or of all, until SIGTERM or SIGINT.

    With no `listener`, the coordinator has the default address and a key that is not kept.
    """
    _allow_many_sockets()
    listener = listener or listen(config, None, new_key())

    async def until_signalled() -> None:
        running = asyncio.create_task(
            _run(config, namespace, listener, bad_conditions, settings or OperatorOptions())
        )
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, running.cancel)
        with suppress(asyncio.CancelledError):
            await running
        log.info("stopped")

    asyncio.run(until_signalled())


async def _run(
    config: Config,
    namespace: str | None,
    listener: Listener,
    bad_conditions: Collection[str],
    settings: OperatorOptions,
) -> None:
    async with (
        AsyncApi(config, settings.qps, settings.burst, notify=partial(log.warning, "%s")) as api,
        AsyncApi(config) as lease_api,
    ):
        election = settings.lease and LeaderElector(lease_api, settings.lease, _identity(config, listener))
        leads = election.leads if election else lambda: True
        coordinator = Coordinator(
            listener.socket, listener.tls, may_send_orders=leads, standby_token=listener.standby_token
        )
        metrics = Metrics(coordinator.contacts, leads)
        controller = Controller(
            api,
            namespace,
            replace(settings.planner_config, coordinator=listener.endpoint),
            coordinator,
            bad_conditions=bad_conditions,
            workers=settings.workers or DEFAULT_WORKERS,
            observer=metrics,
            may_write=leads,
        )
        async with AsyncExitStack() as stack:
            if settings.probes or settings.metrics:
                from torchrelay.operator.probes import serve_http  # Loads aiohttp's server.

                http = serve_http(
                    settings.probes,
                    settings.metrics,
                    is_ready=controller.synced.is_set,
                    render_metrics=partial(metrics.render, controller),
                )
                await stack.enter_async_context(http)
            acting = (
                _lead_or_stand_by(election, controller, coordinator, listener)
                if election
                else controller.lead()
            )
            await _until_one_ends(controller.watch(), acting)


async def _lead_or_stand_by(
    election: LeaderElector, controller: Controller, coordinator: Coordinator, listener: Listener
) -> None:
    """The agents' port belongs to the relay and to the coordinator by turns."""
    relay = Relay(listener.socket, listener.endpoint.fingerprint, listener.standby_token)
    await controller.synced.wait()  # A replica that could not act must not keep another from it.
    try:
        while True:
            await _until_one_ends(election.acquire(relay.follow), relay.run())
            log.info("leading", extra={"identity": election.identity})
            coordinator.expect_reconnects()
            await _until_one_ends(election.renew(), controller.lead())
            log.warning("no longer leading", extra={"identity": election.identity})
    finally:
        await election.release()


async def _until_one_ends(*parts: Coroutine[Any, Any, None]) -> None:
    """All have ended before this returns or raises."""
    tasks = [asyncio.create_task(part) for part in parts]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in ended:
        task.result()


def _identity(config: Config, listener: Listener) -> str:
    host, port, *_ = listener.socket.getsockname()
    if host in WILDCARDS:
        host = os.environ.get("POD_IP") or own_address(config)
    return identity_of(os.environ.get("POD_NAME") or socket.gethostname(), (host, port))


def _allow_many_sockets() -> None:
    """The leader holds one for each agent and a standby two, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
