"""Start the operator, lead or stand by, and stop on a signal."""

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

from torchrelay import plan
from torchrelay.coordinator import Coordinator
from torchrelay.coordinator.relay import Relay
from torchrelay.kube import Api, Config
from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.resources import DEPLOYMENTS, JOBS, PODS, SERVICES
from torchrelay.model.node import BAD_CONDITIONS
from torchrelay.operator.controller import DEFAULT_WORKERS, Controller
from torchrelay.operator.coordinator_endpoint import WILDCARDS, Listener, listen, new_key, own_address
from torchrelay.operator.election import LeaderElector, LeaseName, identity_of
from torchrelay.operator.metrics import Metrics
from torchrelay.operator.task_group import run_until_first_done

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class OperatorOptions:
    """The operator's settings, from its flags."""

    planner_config: plan.PlannerConfig = plan.CLUSTER
    """Its coordinator is filled in from the listener."""
    workers: int | None = None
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
    config: Config,
    namespace: str | None,
    listener: Listener | None = None,
    bad_conditions: Collection[str] = BAD_CONDITIONS,
    options: OperatorOptions | None = None,
) -> None:
    """Run the jobs of one namespace, or of all, until SIGTERM or SIGINT.

    With no `listener`, the coordinator has the default address and a key that is not kept.
    """
    _allow_many_sockets()
    listener = listener or listen(config, None, new_key())

    async def until_signalled() -> None:
        running = asyncio.create_task(
            _run(config, namespace, listener, bad_conditions, options or OperatorOptions())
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
    options: OperatorOptions,
) -> None:
    async with (
        AsyncApi(config, options.qps, options.burst, notify=partial(log.warning, "%s")) as api,
        AsyncApi(config) as lease_api,
    ):
        election = options.lease and LeaderElector(lease_api, options.lease, _identity(config, listener))
        leads = election.leads if election else lambda: True
        coordinator = Coordinator(
            listener.socket, listener.tls, may_send_orders=leads, standby_token=listener.standby_token
        )
        metrics = Metrics(coordinator.contacts, leads)
        controller = Controller(
            api,
            namespace,
            replace(options.planner_config, coordinator=listener.endpoint),
            coordinator,
            bad_conditions=bad_conditions,
            workers=options.workers or DEFAULT_WORKERS,
            observer=metrics,
            may_write=leads,
        )
        async with AsyncExitStack() as stack:
            if options.probes or options.metrics:
                from torchrelay.operator.probes import serve_http  # Loads aiohttp's server.

                http = serve_http(
                    options.probes,
                    options.metrics,
                    is_ready=controller.synced.is_set,
                    render_metrics=partial(metrics.render, controller),
                )
                await stack.enter_async_context(http)
            acting = (
                _lead_or_stand_by(election, controller, coordinator, listener)
                if election
                else controller.lead()
            )
            await run_until_first_done(controller.watch(), acting)


async def _lead_or_stand_by(
    election: LeaderElector, controller: Controller, coordinator: Coordinator, listener: Listener
) -> None:
    """Alternate between standby and leader.

    The agents' port goes to the relay and the coordinator in turn.
    """
    relay = Relay(listener.socket, listener.endpoint.fingerprint, listener.standby_token)
    await controller.synced.wait()  # A replica that could not act must not keep another from it.
    try:
        while True:
            await run_until_first_done(election.acquire(relay.follow), relay.run())
            log.info("leading", extra={"identity": election.identity})
            coordinator.expect_reconnects()
            await run_until_first_done(election.renew(), controller.lead())
            log.warning("no longer leading", extra={"identity": election.identity})
    finally:
        await election.release()


def _identity(config: Config, listener: Listener) -> str:
    host, port, *_ = listener.socket.getsockname()
    if host in WILDCARDS:
        host = os.environ.get("POD_IP") or own_address(config)
    return identity_of(os.environ.get("POD_NAME") or socket.gethostname(), (host, port))


def _allow_many_sockets() -> None:
    """Raise the limit on open files. The leader holds a socket for each agent, and a standby two."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
