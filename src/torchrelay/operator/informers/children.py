"""The informers for the objects that jobs own, indexed by job."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from torchrelay.dialects import kubeflow
from torchrelay.dialects.base import GROUP_LABEL
from torchrelay.dialects.registry import DIALECTS, PYTORCHJOB_DIALECTS
from torchrelay.kube import ApiError, KubeError, Resource, resources
from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.informer import Informer
from torchrelay.kube.list_watch import Pager
from torchrelay.model.meta import AuxiliaryResource, Child, Meta
from torchrelay.model.pod import Deployment, Pod, Service
from torchrelay.operator.informers.jobs import JobKey
from torchrelay.plan.render import gang

log = logging.getLogger(__name__)

AnyChild = TypeVar("AnyChild", bound=Child)

NO_OWNER = ""
"""The owner UID of objects that a KubeDL job has orphaned."""

_GROUPS = tuple(dialect.GROUP for dialect in PYTORCHJOB_DIALECTS)
_SELECTORS = (
    kubeflow.CHILDREN_SELECTOR,
    f"{GROUP_LABEL} in ({','.join(_GROUPS)}),!{kubeflow.OPERATOR_LABEL}",
)
"""Ours and Kubeflow v1.9.4's; then the older Kubeflow operator's and KubeDL's. Nothing matches both."""

_RETRY_SECONDS = 1


class ChildInformer(Generic[AnyChild]):
    """Caches one kind of child, by merging the watches of the current and the older labels.

    A child whose labels move it between the watches never looks absent. `on_change(job, kind, old, new)` runs
    after each change. With `on_available` the kind is optional: its CRD or permission may be missing, and the
    callback runs once it can be listed.
    """

    def __init__(
        self,
        api: AsyncApi,
        resource: Resource,
        kind: str,
        shape: type[AnyChild],
        namespace: str | None,
        on_change: Callable[[JobKey, str, AnyChild | None, AnyChild | None], None],
        on_available: Callable[[], None] | None = None,
    ) -> None:
        self.resource = resource
        self.kind = kind
        self.refusal: ApiError | None = None
        """Why an optional kind cannot be listed."""
        self._api = api
        self._decoder = msgspec.json.Decoder(shape)
        self._notify = on_change
        self._on_available = on_available
        self._by_job: dict[JobKey, dict[str, dict[str, AnyChild]]] = {}
        """The children by job, then by owner UID, then by name."""
        self._unconfirmed: dict[tuple[str, str], AnyChild] = {}
        """The children that have left one watch, and may be on their way to the other."""
        self._has_unconfirmed = asyncio.Event()
        self.informers = [
            Informer(
                api,
                resource.path(namespace),
                decode=self._decode,
                on_change=partial(self._on_change, other=1 - index),
                params={"labelSelector": selector},
                on_unavailable=self._on_unavailable if on_available else None,
            )
            for index, selector in enumerate(_SELECTORS)
        ]

    def owned_by(self, job: JobKey, uid: str) -> Mapping[str, AnyChild]:
        """Return the children of the job with this UID, by name."""
        return self.by_owner(job).get(uid, {})

    def by_owner(self, job: JobKey) -> Mapping[str, Mapping[str, AnyChild]]:
        """Return the children of every job that has had this name, by owner UID."""
        return self._by_job.get(job, {})

    def jobs(self) -> list[JobKey]:
        return list(self._by_job)

    async def confirm_deletions(self) -> None:
        """Ask the server whether children that left a watch were deleted or relabelled, until cancelled."""
        while await self._has_unconfirmed.wait():
            self._has_unconfirmed.clear()
            for key, child in list(self._unconfirmed.items()):
                has_left = self._unconfirmed.get(key) is child and await self._has_left(child)
                if has_left and self._unconfirmed.get(key) is child:
                    self._publish(self._unconfirmed.pop(key), None)
            if self._unconfirmed and not self._has_unconfirmed.is_set():
                asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._has_unconfirmed.set)

    async def _has_left(self, child: AnyChild) -> bool:
        """Return whether the child is gone or unselected.

        It uses `list`, which an informer is sure to be allowed.
        """
        path = self.resource.path(child.metadata.namespace)
        pager = Pager(self._api.config.server, {"fieldSelector": f"metadata.name={child.name}"})
        try:
            listed = pager.read(await self._api.request("GET", path, params=pager.params))
            found = [msgspec.json.decode(each, type=Child).metadata for each in listed]
        except (KubeError, msgspec.DecodeError) as error:
            return isinstance(error, ApiError) and error.status in (403, 404)
        return not any(now.uid == child.metadata.uid and _is_selected(now.labels) for now in found)

    def _decode(self, data: bytes) -> AnyChild:
        child = _intern_fields(self._decoder.decode(data))
        if isinstance(child, AuxiliaryResource):  # The items of a list lack these two fields.
            return replace(child, api_version=self.resource.api_version, kind=self.kind)
        return child

    def _on_unavailable(self, refusal: ApiError | None) -> None:
        was_refused, self.refusal = bool(self.refusal), refusal
        if refusal and not was_refused:
            log.info("not watched until it can be listed", extra={"kind": self.kind, "error": refusal})
        elif was_refused and not refusal and self._on_available:
            log.info("now watched", extra={"kind": self.kind})
            self._on_available()

    def _on_change(self, old: AnyChild | None, new: AnyChild | None, *, other: int) -> None:
        changed = new or old
        assert changed
        key = (changed.metadata.namespace, changed.name)
        twin = self.informers[other].get(*key)
        published, newest = self._unconfirmed.pop(key, None) or _newer(old, twin), _newer(new, twin)
        if newest is None and _may_have_moved(changed):
            self._unconfirmed[key] = changed
            self._has_unconfirmed.set()
        elif newest is not published:
            self._publish(published, newest)

    def _publish(self, old: AnyChild | None, new: AnyChild | None) -> None:
        """Update the index, and notify the jobs concerned."""
        was, now = old and _owner(old.metadata), new and _owner(new.metadata)
        if old and was and was != now:
            job, uid = was
            owners = self._by_job[job]
            del owners[uid][old.name]
            if not owners[uid]:
                del owners[uid]
            if not owners:
                del self._by_job[job]
            self._notify(job, self.kind, old, None)
        if new and now:
            job, uid = now
            self._by_job.setdefault(job, {}).setdefault(uid, {})[new.name] = new
            self._notify(job, self.kind, old if was == now else None, new)


class OwnedInformers:
    """An informer for each kind of object that a job may own.

    Pods, Services and Deployments are required. The other kinds are optional: their CRD or the permission to
    list them may be missing, and `on_available` runs when that changes.
    """

    def __init__(
        self,
        api: AsyncApi,
        namespace: str | None,
        gang_scheduler: str,
        on_change: Callable[[JobKey, str, Child | None, Child | None], None],
        on_available: Callable[[], None],
    ) -> None:
        self.pods = ChildInformer(api, resources.PODS, "Pod", Pod, namespace, on_change)
        self.services = ChildInformer(api, resources.SERVICES, "Service", Service, namespace, on_change)
        self.deployments = ChildInformer(
            api, resources.DEPLOYMENTS, "Deployment", Deployment, namespace, on_change
        )
        kinds = {
            "HorizontalPodAutoscaler": resources.AUTOSCALERS,
            "NetworkPolicy": resources.NETWORK_POLICIES,
            "Ingress": resources.INGRESSES,
        }
        if gang_scheduler:
            kinds[gang.KIND] = Resource(gang.api_version(gang_scheduler), "podgroups")
        self.auxiliary_resources = [
            ChildInformer(api, resource, kind, AuxiliaryResource, namespace, on_change, on_available)
            for kind, resource in kinds.items()
        ]
        required: list[ChildInformer[Any]] = [self.pods, self.services, self.deployments]
        self._by_kind = {children.kind: children for children in (*required, *self.auxiliary_resources)}

    def __iter__(self) -> Iterator[ChildInformer[Any]]:
        return iter(self._by_kind.values())

    def __getitem__(self, kind: str) -> ChildInformer[Any]:
        return self._by_kind[kind]


def _owner(metadata: Meta) -> tuple[JobKey, str] | None:
    labels = metadata.labels
    if owner := metadata.controller:
        if (dialect := DIALECTS.get(owner.api_version)) and owner.kind == dialect.KIND:
            return JobKey(owner.api_version, metadata.namespace, owner.name), owner.uid
        return None
    for dialect in DIALECTS.values():
        if (name := dialect.job_of_orphan(labels)) is not None:
            return JobKey(dialect.API_VERSION, metadata.namespace, name), NO_OWNER
    return None


def _is_selected(labels: Mapping[str, str]) -> bool:
    if kubeflow.OPERATOR_LABEL in labels:
        return labels[kubeflow.OPERATOR_LABEL] == kubeflow.OPERATOR_NAME
    return labels.get(GROUP_LABEL) in _GROUPS


def _may_have_moved(child: Child) -> bool:
    """Return whether a child that left a watch may only have been relabelled.

    The older operator's children move when they are adopted, and a pod that is really deleted gets a
    deletionTimestamp first.
    """
    labels = child.metadata.labels
    is_older = labels.get(GROUP_LABEL) == kubeflow.GROUP and kubeflow.OPERATOR_LABEL not in labels
    may_have = is_older or (isinstance(child, Pod) and not child.metadata.deleting)
    return may_have and _owner(child.metadata) is not None


def _newer(one: AnyChild | None, other: AnyChild | None) -> AnyChild | None:
    """Return the later version. Both are of one resource, whose versions are increasing integers."""
    if one is None or other is None:
        return one or other
    return max(one, other, key=lambda each: (len(version := each.metadata.resource_version), version))


def _intern_fields(child: AnyChild) -> AnyChild:
    """Return an equal object that shares its equal parts with its siblings. This halves a pod's memory."""
    own = child.metadata
    metadata = replace(
        own,
        namespace=_intern(own.namespace),
        labels={_intern(key): _intern(value) for key, value in own.labels.items()},
        owner_references=_intern(own.owner_references),
    )
    if not isinstance(child, Pod):
        return replace(child, metadata=metadata)
    status = replace(
        child.status,
        phase=_intern(child.status.phase),
        conditions=_intern(child.status.conditions),
        init_container_statuses=_intern(child.status.init_container_statuses),
        container_statuses=_intern(child.status.container_statuses),
    )
    return replace(child, metadata=metadata, status=status)


@lru_cache(maxsize=4096)
def _intern(value: object) -> Any:
    """Return the first equal value seen recently.

    `sys.intern` takes only strings, and may keep them for ever.
    """
    return value
