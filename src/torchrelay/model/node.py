"""The part of a node that tells whether training should leave it."""

from collections.abc import Collection

from torchrelay.model.meta import Child, Record
from torchrelay.model.pod import PodCondition

UNHEALTHY_LABEL = "torchrelay/unhealthy"

BAD_CONDITIONS = (
    # node-problem-detector's defaults
    "KernelDeadlock=True",
    "ReadonlyFilesystem=True",
    "XfsShutdown=True",
    "CperHardwareErrorFatal=True",
    # EKS's node monitoring agent's
    "AcceleratedHardwareReady=False",
    "ContainerRuntimeReady=False",
    "KernelReady=False",
    "NetworkingReady=False",
    "StorageReady=False",
)
"""No rule tells the bad from the rest."""


class NodeSpec(Record, frozen=True):
    unschedulable: bool = False


class NodeStatus(Record, frozen=True):
    conditions: tuple[PodCondition, ...] = ()


class Node(Child, frozen=True):
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()

    def problem(self, bad_conditions: Collection[str]) -> str | None:
        if self.metadata.labels.get(UNHEALTHY_LABEL, "false") != "false":
            return f"the label {UNHEALTHY_LABEL}"
        conditions = (f"{each.type}={each.status}" for each in self.status.conditions)
        return next((f"the condition {each}" for each in conditions if each in bad_conditions), None)
