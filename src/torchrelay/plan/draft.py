"""The plan while the policies work on it."""

import dataclasses
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from torchrelay.dialects.kubeflow.names import condition_reason, replica_name_of
from torchrelay.model.job import Job, Replica
from torchrelay.model.pod import Deployment, Pod, Service
from torchrelay.model.status import NORMAL, Event
from torchrelay.plan import conditions
from torchrelay.plan.types import Action, DeletePod, DeleteService, DeleteTensorBoard, Observed, Plan, Site


def pod_key(pod: Pod) -> str:
    """How status names a pod: short, since a large job may list thousands."""
    return pod.metadata.uid[:8]


class Draft:
    def __init__(self, job: Job, observed: Observed, now: datetime, site: Site) -> None:
        self.job = job
        services = {service.name: service for service in observed.services}
        self.tensorboard_service = services.pop(job.tensorboard_name, None)
        self.observed = dataclasses.replace(observed, services=list(services.values()))
        """Its services are the replicas' alone: TensorBoard's follows other rules."""
        self.now = now
        self.site = site
        self.status = job.status
        self.replicas = {replica.name: replica for replica in job.replicas()}
        self.actions: list[Action] = []
        self.events: list[Event] = []
        self.wants_stacks = False
        self._dismissed = set(job.status.dismissed_pods)
        self._deleted: set[tuple[type, str]] = set()
        self._wake_at: datetime | None = None

    @property
    def children(self) -> list[Pod | Service]:
        return [*self.observed.pods, *self.observed.services]

    @property
    def members(self) -> list[tuple[Replica, Pod]]:
        """The pods whose end decides the job's, in rank order. Of two for one replica, the one in use."""
        attempt = self.status.supervision and self.status.supervision.attempt
        in_use = attempt.ranks_by_member if attempt else {}
        ranked = sorted(self.observed.pods, key=lambda pod: (pod_key(pod) in in_use, pod.name))
        pods = {replica_name_of(pod): pod for pod in ranked if not self.is_dismissed(pod)}
        return [(replica, pods[name]) for name, replica in self.replicas.items() if name in pods]

    def update(self, **fields: Any) -> None:
        self.status = replace(self.status, **fields)

    def enter(self, state: str, message: str, reason: str = "") -> None:
        self.status = conditions.enter(self.status, state, message, self.now, reason)

    def restate(self, state: str, message: str) -> None:
        """Enter `state`, or if the job is in it already, say something newer about it."""
        self.status = conditions.reword(
            conditions.enter(self.status, state, message, self.now), state, message
        )

    def announce(self, state: str, message: str, event_type: str = NORMAL, subject: str = "") -> None:
        self.enter(state, message)
        self.events.append(
            Event(type=event_type, reason=condition_reason(state), message=message, subject=subject)
        )

    def is_dismissed(self, pod: Pod) -> bool:
        return pod_key(pod) in self._dismissed

    def dismiss(self, pod: Pod) -> None:
        """Record that the pod is leaving, so its end is never taken for a result or counted again."""
        self._dismissed.add(pod_key(pod))

    def delete(self, child: Pod | Service | Deployment) -> None:
        if child.metadata.deleting or (type(child), child.name) in self._deleted:
            return
        self._deleted.add((type(child), child.name))
        if isinstance(child, Deployment):
            self.actions.append(DeleteTensorBoard(child))
        else:
            self.actions.append(DeletePod(child) if isinstance(child, Pod) else DeleteService(child))

    def due(self, moment: datetime) -> bool:
        """Whether `moment` has come. If not, the plan asks to be woken then."""
        if self.now < moment:
            self._wake_at = min(moment, self._wake_at or moment)
        return self.now >= moment

    def forget_departed(self) -> None:
        self.update(dismissed_pods=tuple(sorted(self._dismissed & set(map(pod_key, self.observed.pods)))))

    def finish(self) -> Plan:
        return Plan(self.status, tuple(self.actions), tuple(self.events), self._wake_at)
