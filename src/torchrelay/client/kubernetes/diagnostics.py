"""Read what a cluster knows about a job's problem. Each read is one request, and may fail without harm."""

import re
from datetime import datetime
from typing import Any

import msgspec

from torchrelay.client.kubernetes.backend import to_seen_event
from torchrelay.client.kubernetes.kueue import WORKLOADS, is_active
from torchrelay.client.kubernetes.nodes import is_ready
from torchrelay.dialects.registry import DIALECTS
from torchrelay.explain.facts import ObservedEvent, ObservedNode, OperatorLease, QueueEntry, Quota, Taint
from torchrelay.kube import Api, ApiError, KubeError, Resource
from torchrelay.kube.resources import EVENTS, LEASES, NODES, PODS
from torchrelay.model.job import Job
from torchrelay.model.kueue import JOB_UID_LABEL
from torchrelay.model.meta import Manifest, as_selector
from torchrelay.model.pod import Pod, PodCondition
from torchrelay.model.status import WARNING
from torchrelay.plan.render import gang

LEASE = "torchrelay"
DEFAULT_OPERATOR_NAMESPACE = "torchrelay-system"

_POD_GROUPS = [Resource(gang.api_version(scheduler), "podgroups") for scheduler in (gang.VOLCANO, "other")]
_QUOTAS = Resource("v1", "resourcequotas")
_TIMEOUT_SECONDS = 5
_MAX_NODES = 1000
_MAX_EVENTS = 2000
_MAX_LOG_BYTES = 4 << 20


class ClusterDiagnostics:
    def __init__(self, api: Api, job: Job) -> None:
        self.unread: list[str] = []
        """What was refused, or did not come in time."""
        self._api = api
        self._job = job

    def pod(self, pod: Pod) -> Manifest:
        found = self._get("pods", PODS.path(self._job.namespace, pod.name))
        return found if found and found["metadata"]["uid"] == pod.metadata.uid else {}

    def log(self, pod: Pod, container: str, lines: int) -> bytes:
        """Return the end of a log with timestamps.

        It is limited in bytes too: a progress bar is one long line.
        """
        limits = {"tailLines": str(lines), "limitBytes": str(_MAX_LOG_BYTES)}
        params = {"container": container, "timestamps": "True", **limits}
        path = PODS.path(self._job.namespace, pod.name, "log")
        try:
            return b"".join(self._api.stream(path, params=params, timeout=_TIMEOUT_SECONDS))
        except KubeError as error:
            if not (isinstance(error, ApiError) and error.status in (400, 404)):  # Not started, or gone.
                self.unread.append("logs")
            return b""

    def events(self, uid: str) -> tuple[ObservedEvent, ...]:
        path = EVENTS.path(self._job.namespace)
        found = self._items("events", path, fieldSelector=f"involvedObject.uid={uid}", limit=str(_MAX_EVENTS))
        # Times are in whole seconds, and versions tell the order within one.
        found.sort(key=lambda each: each["metadata"]["resourceVersion"].zfill(20))
        return tuple(
            ObservedEvent(
                reason=each.reason, message=each.message, time=each.time, is_warning=each.type == WARNING
            )
            for each in sorted(map(to_seen_event, found), key=lambda each: each.time)
        )

    def nodes(self, labels: dict[str, str]) -> tuple[ObservedNode, ...] | None:
        """Return the nodes that have the labels or, if none has, a sample of the others. None if unknown."""
        page = self._get("nodes", NODES.path(), labelSelector=as_selector(labels), limit=str(_MAX_NODES))
        if page is None or page["metadata"].get("continue"):
            return None
        found = page["items"] or (self._items("nodes", NODES.path(), limit="100") if labels else [])
        return tuple(map(_node, found))

    def node(self, name: str) -> tuple[ObservedNode, ...] | None:
        found = self._get("", NODES.path(None, name))
        return (_node(found),) if found else None

    def quotas(self) -> tuple[Quota, ...]:
        """Return the quotas that have no scope. Only the API server knows whether a scoped one applies."""
        return tuple(
            Quota(name=each["metadata"]["name"], hard=status.get("hard", {}), used=status.get("used", {}))
            for each in self._items("quotas", _QUOTAS.path(self._job.namespace))
            if (status := each.get("status")) and not each["spec"].keys() & {"scopes", "scopeSelector"}
        )

    def gangs(self) -> tuple[QueueEntry, ...]:
        job = self._job
        selector = as_selector(DIALECTS[job.api_version].job_labels(job.name))
        return tuple(
            _queue_entry(resource, each)
            for resource in _POD_GROUPS
            for each in self._items("", resource.path(job.namespace), labelSelector=selector)
            if any(owner["uid"] == job.metadata.uid for owner in each["metadata"].get("ownerReferences", ()))
        )

    def workload(self, *, expected: bool) -> QueueEntry | None:
        selector = f"{JOB_UID_LABEL}={self._job.metadata.uid}"
        for resource in WORKLOADS:
            path = resource.path(self._job.namespace)
            if found := self._items("workloads" if expected else "", path, labelSelector=selector):
                return _queue_entry(resource, found[-1])
        return None

    def lease(self, *homes: str) -> OperatorLease | None:
        """Return the operator's newest Lease in those namespaces.

        Few users may read it, so failures are silent.
        """
        found = [
            OperatorLease(namespace=home, renewed_at=msgspec.convert(renewed, datetime))
            for home in dict.fromkeys(homes)
            if (lease := self._get("", LEASES.path(home, LEASE)))
            and (renewed := lease["spec"].get("renewTime"))
        ]
        return max(found, key=lambda each: each.renewed_at, default=None)

    def _items(self, what: str, path: str, **params: str) -> list[Manifest]:
        return list((self._get(what, path, **params) or {}).get("items") or ())

    def _get(self, what: str, path: str, **params: str) -> Any:
        """Return an object, or None on failure. The failure is listed in `unread` if `what` is given."""
        try:
            return self._api.request("GET", path, params=params, timeout=_TIMEOUT_SECONDS)
        except KubeError as error:
            if what and not (isinstance(error, ApiError) and error.status == 404):
                self.unread.append(what)
            return None


def operator_namespace(pod: Manifest) -> str | None:
    """Return the namespace of the Service through which a supervised pod's agent reaches the operator."""
    words = (
        word
        for each in pod.get("spec", {}).get("containers", ())
        for word in (*each.get("command", ()), *(entry.get("value", "") for entry in each.get("env", ())))
    )
    found = re.search(r'"host":"[a-z0-9-]+\.([a-z0-9-]+)\.svc"', " ".join(words))
    return found[1] if found else None


def _node(node: Manifest) -> ObservedNode:
    status = node.get("status", {})
    return ObservedNode(
        name=node["metadata"]["name"],
        labels=node["metadata"].get("labels", {}),
        taints=msgspec.convert(node["spec"].get("taints", ()), tuple[Taint, ...]),
        allocatable=status.get("allocatable", {}),
        is_ready=is_ready(node),
    )


def _queue_entry(resource: Resource, stored: Manifest) -> QueueEntry:
    spec, status = stored.get("spec", {}), stored.get("status", {})
    return QueueEntry(
        resource=f"{resource.plural}.{resource.api_version.partition('/')[0]}",
        name=stored["metadata"]["name"],
        queue=spec.get("queue") or spec.get("queueName", ""),
        fewest=spec.get("minMember", 0),
        phase=status.get("phase", ""),
        is_active=is_active(stored),
        conditions=tuple(
            PodCondition(**{key: each.get(key, "") for key in ("type", "status", "reason", "message")})
            for each in status.get("conditions") or ()
        ),
    )
