"""The informer for nodes and their heartbeat Leases. Each part is optional, as RBAC may forbid it."""

import logging
from collections.abc import Callable, Collection
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import TypeVar

import msgspec

from torchrelay import plan
from torchrelay.kube import ApiError
from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.informer import Informer
from torchrelay.kube.resources import LEASES, MERGE_PATCH, METADATA_ONLY, NODES
from torchrelay.model.meta import Child
from torchrelay.model.node import NAME_LABEL, DeviceFault, Node, NodeMeta, device_fault, name_label

T = TypeVar("T")

log = logging.getLogger(__name__)

_LEASE_NAMESPACE = "kube-node-lease"
_STALE_WATCH = timedelta(seconds=20)
"""A kubelet renews its Lease every 10 s. If no renewal is seen for this long, our own watch is at fault."""
_RETRY_FORBIDDEN_AFTER = timedelta(seconds=10)


class NodeInformer:
    """Keeps what the planner needs to know of nodes. `on_change` runs for a change that a job must act on."""

    def __init__(
        self,
        api: AsyncApi,
        bad_conditions: Collection[str],
        on_change: Callable[[], None],
    ) -> None:
        self._api = api
        self._bad_conditions = bad_conditions
        self._on_change = on_change
        self._created_at: dict[str, datetime] = {}
        self._unhealthy: dict[str, str] = {}
        self._cordoned: dict[str, bool] = {}
        self._labelled: dict[str, bool] = {}
        self._device_faults: dict[str, DeviceFault] = {}
        self._heartbeats: dict[str, datetime] = {}
        self._last_heartbeat = _now()
        self._refused_at: datetime | None = None
        self.informers = (
            Informer(
                api,
                NODES.path(),
                decode=msgspec.json.Decoder(Node).decode,
                on_change=self._on_node_change,
                on_unavailable=partial(_log_availability, "node health", "nodes"),
            ),
            Informer(
                api,
                LEASES.path(_LEASE_NAMESPACE),
                decode=msgspec.json.Decoder(Child).decode,
                on_change=self._on_lease_change,
                on_unavailable=partial(_log_availability, "node liveness", f"leases in {_LEASE_NAMESPACE}"),
            ),
        )

    def observe(self) -> plan.Nodes:
        now = _now()
        return plan.Nodes(
            created_at=self._created_at,
            unhealthy=self._unhealthy,
            cordoned=self._cordoned,
            labelled=self._labelled,
            device_faults=self._device_faults,
            heartbeats=self._heartbeats if now - self._last_heartbeat < _STALE_WATCH else {},
            may_patch=self._refused_at is None or now - self._refused_at > _RETRY_FORBIDDEN_AFTER,
        )

    async def patch(self, action: plan.PatchNode) -> None:
        """Patch a node.

        Without the permission, jobs ban nodes by name and device faults are not remembered.
        """
        path = NODES.path(None, action.name)
        patch = {"metadata": {"labels": dict(action.labels), "annotations": dict(action.annotations)}}
        try:
            await self._api.request("PATCH", path, body=patch, content_type=MERGE_PATCH, accept=METADATA_ONLY)
        except ApiError as error:
            if error.status == 404:
                return
            if error.status != 403:
                raise
            if self._refused_at is None:
                log.info("device faults are not remembered: %s", error.message)
            self._refused_at = _now()

    def _on_node_change(self, old: Node | None, new: Node | None) -> None:
        if new is None:
            assert old
            new = Node(metadata=NodeMeta(name=old.metadata.name))  # A blank one removes every fact.
        meta, name = new.metadata, new.metadata.name
        _put(self._created_at, name, meta.creation_timestamp)
        _put(self._cordoned, name, new.spec.unschedulable)  # It matters only at a fault, so it wakes no job.
        changes = (
            _put(self._unhealthy, name, new.problem(self._bad_conditions)),
            _put(self._labelled, name, meta.labels.get(NAME_LABEL) == name_label(name)),
            _put(self._device_faults, name, device_fault(meta.annotations)),
        )
        if any(changes):
            self._on_change()

    def _on_lease_change(self, old: Child | None, new: Child | None) -> None:
        if new:
            self._heartbeats[new.name] = self._last_heartbeat = _now()
        elif old:
            del self._heartbeats[old.name]


def _put(facts: dict[str, T], node: str, value: T | None) -> bool:
    """Store a node's value, or remove it if there is none. Return whether that is a change."""
    before = facts.pop(node, None)
    if value:
        facts[node] = value
    return facts.get(node) != before


def _log_availability(what: str, resource: str, refusal: ApiError | None) -> None:
    if refusal is None:
        log.info("%s is now watched", what)
    else:
        cause = f"the operator has no permission to list {resource}" if refusal.status == 403 else refusal
        log.info("%s is not watched: %s", what, cause)


def _now() -> datetime:
    return datetime.now(timezone.utc)
