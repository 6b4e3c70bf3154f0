"""The children of one kind, of all jobs, and the writes to them that the watch has not shown yet."""

import time
from collections.abc import Callable
from typing import Generic, TypeAlias, TypeVar

import msgspec

from torchrelay.dialects import kubeflow
from torchrelay.dialects.kubeflow.names import CHILDREN_SELECTOR
from torchrelay.kube import Resource
from torchrelay.kube.aio import AsyncApi, Cache
from torchrelay.model.meta import Child

JobKey: TypeAlias = tuple[str, str]
"""Namespace and name."""

AnyChild = TypeVar("AnyChild", bound=Child)

EXPECTATION_SECONDS = 60
"""How long to trust that a write will show. An object made and deleted during an outage never does."""


class Children(Generic[AnyChild]):
    def __init__(
        self,
        api: AsyncApi,
        resource: Resource,
        kind: type[AnyChild],
        namespace: str | None,
        wake: Callable[[JobKey], None],
    ) -> None:
        self.resource = resource
        self.kind = kind.__name__
        self._wake = wake
        self._by_owner: dict[str, dict[str, AnyChild]] = {}
        self._expected: dict[JobKey, dict[str, float]] = {}
        self.cache = Cache(
            api,
            resource.path(namespace),
            decode=msgspec.json.Decoder(kind).decode,
            on_change=self._on_change,
            params={"labelSelector": CHILDREN_SELECTOR},
        )

    def owned_by(self, uid: str) -> list[AnyChild]:
        return list(self._by_owner.get(uid, {}).values())

    def expect(self, job: JobKey, name: str) -> None:
        """Call before the write: its echo may come before its answer."""
        self._expected.setdefault(job, {})[name] = time.monotonic() + EXPECTATION_SECONDS

    def is_expected(self, job: JobKey, name: str) -> bool:
        return time.monotonic() < self._expected.get(job, {}).get(name, 0)

    def stop_expecting(self, job: JobKey, name: str) -> None:
        self._expected.get(job, {}).pop(name, None)

    def forget(self, job: JobKey) -> None:
        self._expected.pop(job, None)

    def _on_change(self, old: AnyChild | None, new: AnyChild | None) -> None:
        for child in (old, new):
            owner = child.metadata.controller if child else None
            if child is None or owner is None or owner.kind != kubeflow.KIND:
                continue
            siblings = self._by_owner.setdefault(owner.uid, {})
            if child is new:
                siblings[child.name] = child
            else:
                siblings.pop(child.name, None)
            if not siblings:
                del self._by_owner[owner.uid]
            job = (child.metadata.namespace, owner.name)
            self.stop_expecting(job, child.name)
            self._wake(job)
