"""`PlanBuilder`, through which policies read a job and add to its plan."""

import dataclasses
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from torchrelay.dialects.registry import DIALECTS
from torchrelay.model.job import Job, Replica
from torchrelay.model.meta import Manifest
from torchrelay.model.pod import Deployment, Pod, Service
from torchrelay.model.status import NORMAL, Event
from torchrelay.plan import conditions
from torchrelay.plan.actions import Action, DeleteChild, PatchJob
from torchrelay.plan.hooks import hooks_for
from torchrelay.plan.types import Observed, Plan, PlannerConfig

KEY_LENGTH = 8


def pod_key(pod: Pod) -> str:
    """Return the key by which the status names a pod. It is short, since a large job may list thousands."""
    return pod.metadata.uid[:KEY_LENGTH]


class PlanBuilder:
    """Collects one plan's status, actions, events and next wake-up while the policies run."""

    def __init__(self, job: Job, observed: Observed, now: datetime, config: PlannerConfig) -> None:
        self.job = job
        self.dialect = DIALECTS[job.api_version]
        self.hooks = hooks_for(job)
        services = {service.name: service for service in observed.services}
        self.tensorboard_service = services.pop(job.tensorboard_name, None)
        pods = self.hooks.split_pods(observed.pods)
        self.unranked_pods = pods.unranked
        self.tensorboard: Deployment | Pod | None = observed.tensorboard or pods.tensorboard
        self.observed = dataclasses.replace(observed, pods=pods.replicas, services=list(services.values()))
        """Has only the replicas' pods and services, as the others follow rules of their own."""
        self.now = now
        self.config = config
        self.status = job.status
        self.replicas = {replica.name: replica for replica in job.replicas()}
        self.actions: list[Action] = []
        self.events: list[Event] = []
        self._marked = set(job.status.dismissed_pods)
        self._deleted: set[tuple[type, str]] = set()
        self._members: list[tuple[Replica, Pod]] | None = None
        self._patch: Manifest = {}
        self._annotations: dict[str, str | None] = {}
        self._wake_at: datetime | None = None

    @property
    def children(self) -> list[Pod | Service]:
        return [*self.observed.pods, *self.unranked_pods, *self.observed.services]

    @property
    def members(self) -> list[tuple[Replica, Pod]]:
        """Each replica that has a pod, with that pod, in rank order.

        Pods that are marked for deletion are left out. Of two pods for one replica, the attempt's member
        wins.
        """
        if self._members is None:
            attempt = self.status.supervision_state.attempt
            in_use = attempt.members if attempt else ""
            pods: dict[str, Pod] = {}
            for pod in self.observed.pods:
                if not self.is_marked(pod):
                    name = self.dialect.replica_name_of(pod)
                    if twin := pods.get(name):
                        pod = max(pod, twin, key=lambda each: (pod_key(each) in in_use, each.name))
                    pods[name] = pod
            if in_use and self.hooks.reassigns_replicas:
                self._keep_training_pods(pods, in_use)
            self._members = [(replica, pods[name]) for name, replica in self.replicas.items() if name in pods]
        return self._members

    def _keep_training_pods(self, pods: dict[str, Pod], in_use: str) -> None:
        """After a scale-down, move each surplus pod that trains to a replica whose pod does not."""
        for name in sorted(pods.keys() - self.replicas.keys()):
            pod, role = pods[name], name.rpartition("-")[0]
            if pod_key(pod) not in in_use or pod.metadata.deleting or pod.ended:
                continue
            for other in self.replicas:
                is_training = other in pods and pod_key(pods[other]) in in_use
                if other.rpartition("-")[0] == role and not is_training:
                    pods[other] = pod
                    break

    def update_status(self, **fields: Any) -> None:
        self.status = replace(self.status, **fields)

    def set_condition(self, state: str, message: str, reason: str = "") -> None:
        """Make `state` the job's current condition, unless it is already or the job has finished."""
        reason = reason or self.dialect.condition_reason(state)
        self.status = conditions.set_condition(self.status, state, message, self.now, reason)

    def update_condition(self, state: str, message: str) -> None:
        """Set the condition, or replace its message if it is set already."""
        self.set_condition(state, message)
        self.status = conditions.set_message(self.status, state, message)

    def transition(self, state: str, message: str, event_type: str = NORMAL, subject: str = "") -> None:
        """Set the condition, and record an event with the same reason and message."""
        self.set_condition(state, message)
        self.record_event(event_type, self.dialect.condition_reason(state), message, subject)

    def record_event(self, event_type: str, reason: str, message: str, subject: str = "") -> None:
        self.events.append(Event(type=event_type, reason=reason, message=message, subject=subject))

    def is_marked(self, pod: Pod) -> bool:
        """Return whether the pod is marked for deletion, by this plan or an earlier one."""
        return pod_key(pod) in self._marked

    def mark_for_deletion(self, pod: Pod) -> None:
        """List the pod in `status.dismissedPods`, so that its exit never counts as a result or a fault."""
        if (key := pod_key(pod)) not in self._marked:
            self._marked.add(key)
            self._members = None

    def is_deleted(self, child: Pod | Service | Deployment) -> bool:
        """Return whether the child is terminating, or this plan deletes it."""
        return child.metadata.deleting or (type(child), child.name) in self._deleted

    def delete(self, child: Pod | Service | Deployment) -> None:
        if self.is_deleted(child):
            return
        self._deleted.add((type(child), child.name))
        self.actions.append(DeleteChild(child))

    def annotate(self, wanted: dict[str, str | None]) -> None:
        """Set the job's annotations, where None removes one. The change shows only in a later plan."""
        self._annotations |= {
            key: value for key, value in wanted.items() if self.job.annotations.get(key) != value
        }

    def patch_spec(self, patch: Manifest) -> None:
        self._patch = {"spec": patch}

    def requeue_at(self, moment: datetime | None) -> None:
        """Ask for another plan at `moment`, if that is in the future. The earliest request wins."""
        if moment and moment > self.now and (self._wake_at is None or moment < self._wake_at):
            self._wake_at = moment

    def has_passed(self, moment: datetime | None) -> bool:
        """Return whether `moment` has come. None stands for never."""
        return moment is not None and self.now >= moment

    def prune_marked_pods(self) -> None:
        """Update `status.dismissedPods` to the marked pods that still exist."""
        present = self._marked and self._marked.intersection(map(pod_key, self.observed.pods))
        self.update_status(dismissed_pods=tuple(sorted(present)))

    def build(self) -> Plan:
        self.hooks.publish_status(self)
        patch = self._patch | ({"metadata": {"annotations": self._annotations}} if self._annotations else {})
        if patch and not self.config.local:
            self.actions.append(PatchJob(patch))
        return Plan(self.status, tuple(self.actions), tuple(self.events), self._wake_at)
