"""Leader election by a Kubernetes Lease.

No two clocks are compared. A standby takes the Lease once it has seen no renewal for the Lease's duration,
and a leader stops, by its own clock, well before then.
"""

import asyncio
import ipaddress
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from typing import NamedTuple

from torchrelay.coordinator.relay import Address
from torchrelay.kube import Api, ApiError, KubeError
from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.errors import suppress_status
from torchrelay.kube.request import decode_response
from torchrelay.kube.resources import LEASES
from torchrelay.model.meta import Manifest

log = logging.getLogger(__name__)


LEASE_SECONDS = 15
RENEW_DEADLINE_SECONDS = 10
"""How long a leader acts after it sent its last renewal that was accepted."""
_RENEW_SECONDS = 2
_POLL_SECONDS = 1
_REQUEST_SECONDS = 4


class LeaseName(NamedTuple):
    namespace: str
    name: str


def check_lease(api: Api, lease: LeaseName) -> None:
    """Raise ApiError if the operator could never hold the Lease. This is a dry run."""
    namespace, name = lease
    with suppress_status(409):  # Another replica wrote it meanwhile.
        try:
            stored = api.request("GET", LEASES.path(namespace, name))
        except ApiError as error:
            if error.status != 404:
                raise
            body = {"metadata": {"name": name}}
            api.request("POST", LEASES.path(namespace), body=body, params={"dryRun": "All"})
        else:
            api.request("PUT", LEASES.path(namespace, name), body=stored, params={"dryRun": "All"})


def identity_of(host_name: str, address: Address) -> str:
    """Return a holder identity unique to this process. It includes the address that standbys relay to."""
    return f"{host_name}_{os.urandom(4).hex()}@{address[0]}:{address[1]}"


def _address_in(identity: str) -> Address | None:
    """Return the address in a holder identity, or None if it is empty or another program's."""
    host, _, port = identity.rpartition("@")[2].rpartition(":")
    with suppress(ValueError):
        if 0 < int(port) < 65536:
            return str(ipaddress.ip_address(host)), int(port)
    return None


def _is_conflict(error: KubeError) -> bool:
    return isinstance(error, ApiError) and error.status == 409


def _boot_time() -> float:
    """Read a clock that, unlike the monotonic one, keeps running while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class LeaderElector:
    """Acquires, renews and releases the Lease.

    Give it its own `api`, so that a renewal never queues behind the writes for jobs.
    """

    def __init__(
        self,
        api: AsyncApi,
        lease: LeaseName,
        identity: str,
        clock: Callable[[], float] = _boot_time,
    ) -> None:
        self.identity = identity
        self.holder = ""
        """The holder's identity, as last seen."""
        self._api = api
        self._namespace, self._name = lease
        self._clock = clock
        self._lease: Manifest | None = None
        """The Lease as last read or written, or None if there was none."""
        self._spec: Manifest = {}
        """The last spec seen. It outlives the Lease, as deleting that does not end its holder's term."""
        self._changed_at = 0.0
        self._leads_until = float("-inf")
        self._last_error = ""

    def leads(self) -> bool:
        """Return whether this replica leads. Call it just before acting: the process may have been paused."""
        return self._clock() < self._leads_until

    async def acquire(self, on_leader: Callable[[Address | None], None]) -> None:
        """Wait until this replica leads. Until then, `on_leader` gets the current leader's address."""
        while True:
            await self.try_acquire_or_renew()
            if self.leads():
                return
            on_leader(self._address_of_other())
            await asyncio.sleep(_POLL_SECONDS)

    async def renew(self) -> None:
        """Keep renewing the Lease, and return once this replica no longer leads."""
        while self.leads():
            pause = _POLL_SECONDS / 2 if self._last_error else _RENEW_SECONDS
            await asyncio.sleep(min(pause, self._leads_until - self._clock()))
            if self.leads():
                await self.try_acquire_or_renew()

    async def try_acquire_or_renew(self) -> None:
        """Try once to renew the Lease, or to take it if it is free."""
        try:
            led = self.leads()
            if self._last_error or not led:
                await self._read()
                if led and not self.leads():
                    return  # Another may have led meanwhile, so this term must end before a new one starts.
            if self.holder in ("", self.identity) or self._has_expired():
                await self._take_or_renew()
            self._last_error = ""
        except KubeError as error:
            if not (_is_conflict(error) or str(error) == self._last_error):
                log.warning(
                    "cannot use the lease", extra={"lease": f"{self._namespace}/{self._name}", "error": error}
                )
            self._last_error = str(error)

    async def release(self) -> None:
        """Give up the Lease, so that a standby leads at once.

        Call it only after all other work has stopped.
        """
        self._leads_until = float("-inf")
        for _ in range(2):  # A renewal that was cancelled may still arrive, and outdate what is read.
            try:
                if self.holder == self.identity:
                    await self._read()
                if self.holder == self.identity:
                    await self._write(self._spec | {"holderIdentity": ""})
                    log.info("lease released")
            except KubeError as error:
                if not _is_conflict(error):
                    log.warning(
                        "cannot release the lease, so a standby will wait for it", extra={"error": error}
                    )
                    return

    def _has_expired(self) -> bool:
        duration: int = self._spec.get("leaseDurationSeconds") or LEASE_SECONDS
        return self._clock() - self._changed_at >= duration

    def _address_of_other(self) -> Address | None:
        """Return the leader's address, unless it is our own: a restarted container finds its old identity."""
        address = _address_in(self.holder)
        return None if address == _address_in(self.identity) else address

    async def _take_or_renew(self) -> None:
        now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = self._spec | {"leaseDurationSeconds": LEASE_SECONDS, "renewTime": now}
        if self._spec.get("holderIdentity") != self.identity:
            transitions = self._spec.get("leaseTransitions", -1) + 1
            spec |= {"holderIdentity": self.identity, "acquireTime": now, "leaseTransitions": transitions}
        # If the response is lost, standbys may already relay agents here, so relay none back.
        self.holder, sent_at = self.identity, self._clock()
        await self._write(spec)
        self._leads_until = sent_at + RENEW_DEADLINE_SECONDS

    async def _read(self) -> None:
        try:
            self._observe(await self._request("GET", self._name))
        except ApiError as error:
            if error.status != 404:
                raise
            if self._lease is not None:  # Its holder may have renewed it unseen.
                self._lease, self._changed_at = None, self._clock()
            self.holder = self._spec.get("holderIdentity", "")

    async def _write(self, spec: Manifest) -> None:
        """Store the Lease by compare-and-swap on the resourceVersion last read."""
        if self._lease is None:
            self._observe(await self._request("POST", None, {"metadata": {"name": self._name}, "spec": spec}))
        else:
            self._observe(await self._request("PUT", self._name, self._lease | {"spec": spec}))

    async def _request(self, method: str, name: str | None, body: Manifest | None = None) -> Manifest:
        left = self._leads_until - self._clock()
        timeout = min(_REQUEST_SECONDS, left) if left > 0 else _REQUEST_SECONDS
        response = await self._api.request(
            method, LEASES.path(self._namespace, name), body=body, timeout=timeout
        )
        return decode_response(response, Manifest, self._api.config.server)

    def _observe(self, lease: Manifest) -> None:
        spec = lease.get("spec", {})
        holder = spec.get("holderIdentity", "")
        if holder not in ("", self.identity, self._spec.get("holderIdentity")):
            log.info("standing by", extra={"leader": holder})
        if spec != self._spec:
            self._changed_at = self._clock()
        self._lease, self._spec, self.holder = lease, spec, holder
        if holder != self.identity:
            self._leads_until = float("-inf")
