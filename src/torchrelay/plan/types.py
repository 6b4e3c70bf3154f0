"""What the planner is told, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TypeAlias

from torchrelay.model.job import Replica
from torchrelay.model.pod import Deployment, Pod, Service
from torchrelay.model.status import Event, JobStatus


@dataclass(frozen=True)
class Site:
    """Where the job runs."""

    loopback_ports: tuple[int, int] | None = None
    """On this machine, the ports kept for the job's store and its rendezvous. None on a cluster."""

    @property
    def local(self) -> bool:
        return self.loopback_ports is not None


CLUSTER = Site()


@dataclass(frozen=True)
class Observed:
    """The children that the job owns. The view may be stale."""

    pods: Sequence[Pod] = ()
    services: Sequence[Service] = ()
    tensorboard: Deployment | None = None


@dataclass(frozen=True)
class CreatePod:
    """`objects.render_pod` gives the manifest. Its name is the replica's, so a repeat makes no second pod."""

    replica: Replica


@dataclass(frozen=True)
class CreateService:
    replica: Replica


@dataclass(frozen=True)
class DeletePod:
    pod: Pod


@dataclass(frozen=True)
class DeleteService:
    service: Service


@dataclass(frozen=True)
class CreateTensorBoard:
    pass


@dataclass(frozen=True)
class CreateTensorBoardService:
    pass


@dataclass(frozen=True)
class DeleteTensorBoard:
    deployment: Deployment


@dataclass(frozen=True)
class StopPod:
    """End a local pod's processes and keep its record."""

    pod: Pod
    grace_seconds: float


@dataclass(frozen=True)
class DeleteJob:
    pass


Action: TypeAlias = (
    CreatePod
    | CreateService
    | DeletePod
    | DeleteService
    | CreateTensorBoard
    | CreateTensorBoardService
    | DeleteTensorBoard
    | StopPod
    | DeleteJob
)


@dataclass(frozen=True)
class Plan:
    """Store `status` first and act only if that worked: the actions rely on what it records."""

    status: JobStatus
    actions: tuple[Action, ...] = ()
    events: tuple[Event, ...] = ()
    wake_at: datetime | None = None
    """When to plan again even if nothing changes."""
