"""Which nodes are unhealthy or cordoned, if the operator may look."""

import logging
from collections.abc import Callable, Collection

import msgspec

from torchrelay.kube import ApiError
from torchrelay.kube.aio import AsyncApi, Cache
from torchrelay.kube.resources import NODES
from torchrelay.model.node import Node

log = logging.getLogger(__name__)


class NodeHealth:
    def __init__(self, api: AsyncApi, bad_conditions: Collection[str], on_change: Callable[[], None]) -> None:
        self.problems: dict[str, str] = {}
        self.cordoned: set[str] = set()
        self._bad_conditions = bad_conditions
        self._on_change = on_change
        decode = msgspec.json.Decoder(Node).decode
        self.cache = Cache(
            api, NODES.path(), decode=decode, on_change=self._on_node_change, on_refusal=_log_refusal
        )

    def _on_node_change(self, old: Node | None, new: Node | None) -> None:
        node = new or old
        assert node
        if new and new.spec.unschedulable:  # It matters only at a fault, so it wakes no job.
            self.cordoned.add(node.name)
        else:
            self.cordoned.discard(node.name)
        before = self.problems.pop(node.name, None)
        if problem := new and new.problem(self._bad_conditions):
            self.problems[node.name] = problem
        if problem != before:
            self._on_change()


def _log_refusal(refusal: ApiError | None) -> None:
    if refusal is None:
        log.info("node health is now watched")
    else:
        cause = "the operator has no right to list nodes" if refusal.status == 403 else refusal
        log.info("node health is not watched: %s", cause)
