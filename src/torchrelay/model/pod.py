"""The fields of pods, services and deployments that torchrelay reads. Local pods take the same form."""

from collections.abc import Iterator
from datetime import datetime

from msgspec import field

from torchrelay.model.meta import Child, Record

PENDING = "Pending"
RUNNING = "Running"
SUCCEEDED = "Succeeded"
FAILED = "Failed"

MAIN_CONTAINER = "pytorch"
MAIN_CONTAINER_LABEL = "torchrelay/main-container"
"""Names the main container of a pod whose dialect calls it otherwise."""

FIRST_SIGNAL_CODE = 128
ORDINARY_WAITS = ("", "ContainerCreating", "PodInitializing")


class Waiting(Record, frozen=True):
    reason: str = ""
    message: str = ""


class Started(Record, frozen=True):
    started_at: datetime | None = None


class Terminated(Record, frozen=True):
    exit_code: int = 0
    reason: str = ""
    message: str = ""
    finished_at: datetime | None = None


class ContainerState(Record, frozen=True):
    waiting: Waiting | None = None
    running: Started | None = None
    terminated: Terminated | None = None


class ContainerStatus(Record, frozen=True):
    name: str
    restart_count: int = 0
    state: ContainerState = ContainerState()

    @property
    def has_started(self) -> bool:
        crashed = self.state.waiting is not None and self.state.waiting.reason == "CrashLoopBackOff"
        return bool(self.state.running or self.state.terminated or self.restart_count or crashed)


class PodCondition(Record, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""


class PodSpec(Record, frozen=True):
    node_name: str = ""
    restart_policy: str = "Always"


class PodStatus(Record, frozen=True):
    phase: str = PENDING
    reason: str = ""
    message: str = ""
    host_ip: str = field(default="", name="hostIP")
    pod_ip: str = field(default="", name="podIP")
    conditions: tuple[PodCondition, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(Child, frozen=True):
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def phase(self) -> str:
        return self.status.phase

    @property
    def main_name(self) -> str:
        """Return the name of the container that does the pod's work."""
        return self.metadata.labels.get(MAIN_CONTAINER_LABEL, MAIN_CONTAINER)

    @property
    def ended(self) -> bool:
        return self.status.phase in (SUCCEEDED, FAILED)

    @property
    def is_cut_off(self) -> bool:
        """Return whether the pod's node has stopped reporting.

        Kubernetes then marks the pod unready, and leaves its containers' status as it was.
        """
        unready = self.condition("Ready", "False")
        if self.ended or not (unready and self.condition("ContainersReady", "True")):
            return False
        return unready.reason != "ReadinessGatesNotReady"

    def condition(self, name: str, status: str) -> PodCondition | None:
        """Return the condition of that type, if it has that status."""
        found = (each for each in self.status.conditions if (each.type, each.status) == (name, status))
        return next(found, None)

    @property
    def containers(self) -> tuple[ContainerStatus, ...]:
        """Return all container statuses, init containers first."""
        return self.status.init_container_statuses + self.status.container_statuses

    def container(self, name: str) -> ContainerStatus | None:
        for container in self.containers:
            if container.name == name:
                return container
        return None

    def exit_of(self, name: str) -> Terminated | None:
        """Return how a container terminated, if it has."""
        container = self.container(name)
        return container.state.terminated if container else None

    def problems(self) -> Iterator[tuple[str, str]]:
        """Yield a reason and a message for each thing that keeps the pod from running."""
        if (unscheduled := self.condition("PodScheduled", "False")) and unscheduled.reason:
            yield unscheduled.reason, unscheduled.message
        for container in self.containers:
            name, waiting, ending = container.name, container.state.waiting, container.state.terminated
            if waiting and waiting.reason not in ORDINARY_WAITS:
                yield waiting.reason, f"container {name} is waiting: {waiting.message or waiting.reason}"
            if ending and ending.exit_code:
                yield ending.reason or "Error", f"container {name} exited with code {ending.exit_code}"


class ServiceSpec(Record, frozen=True):
    type: str = "ClusterIP"


class Service(Child, frozen=True):
    spec: ServiceSpec = ServiceSpec()


class Deployment(Child, frozen=True):
    pass


def restarts_in_place(pod_policy: str, exit_code: int, *, init: bool) -> bool:
    """Return whether the kubelet restarts a container that has exited with this code."""
    if exit_code == 0:
        return pod_policy == "Always" and not init
    return pod_policy != "Never"
