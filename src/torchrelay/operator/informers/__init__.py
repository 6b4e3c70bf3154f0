"""The informers that cache jobs, their children and nodes."""

from collections.abc import Callable, Iterator
from typing import Any

from torchrelay.kube import Resource, resources
from torchrelay.kube.async_client import AsyncApi
from torchrelay.model.meta import AuxiliaryResource, Child
from torchrelay.model.pod import Deployment, Pod, Service
from torchrelay.operator.informers.children import ChildInformer
from torchrelay.operator.informers.jobs import JobKey
from torchrelay.plan.render import gang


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
        everyone: list[ChildInformer[Any]] = [
            self.pods,
            self.services,
            self.deployments,
            *self.auxiliary_resources,
        ]
        self._by_kind = {children.kind: children for children in everyone}

    def __iter__(self) -> Iterator[ChildInformer[Any]]:
        return iter(self._by_kind.values())

    def __getitem__(self, kind: str) -> ChildInformer[Any]:
        return self._by_kind[kind]
