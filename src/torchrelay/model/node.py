"""The fields of a node that show whether it is healthy, and the labels that the operator puts on it."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import NamedTuple
from zlib import crc32

import msgspec

from torchrelay.model.meta import Record
from torchrelay.model.pod import PodCondition

UNHEALTHY_LABEL = "torchrelay/unhealthy"
NAME_LABEL = "torchrelay/node"
"""Names a node, for anti-affinity. Karpenter ignores a pod whose affinity names a node in any other way."""
DEVICE_FAULT_ANNOTATION = "torchrelay/device-fault"
AVOID_UNTIL_ANNOTATION = "torchrelay/avoid-until"
DEFAULT_DEVICE_FAULT_TTL = 86400

_MAX_LABEL_VALUE = 63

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
"""The conditions that mark a node unhealthy by default. Kubernetes has no general rule for that."""


def name_label(node: str) -> str:
    """Return the value of NAME_LABEL for a node, whose name may be too long for a label."""
    return node if len(node) <= _MAX_LABEL_VALUE else f"{node[:54]}-{crc32(node.encode()):08x}"


class DeviceFault(NamedTuple):
    """A node's last device fault, in any job."""

    at: datetime
    avoid_until: datetime
    """The end of the ban. It equals `at` once an administrator has removed the annotation."""


def device_fault(annotations: Mapping[str, str]) -> DeviceFault | None:
    """Return the last device fault recorded in a node's annotations, if any."""
    at = _read_time(annotations.get(DEVICE_FAULT_ANNOTATION))
    return DeviceFault(at, _read_time(annotations.get(AVOID_UNTIL_ANNOTATION)) or at) if at else None


def _read_time(text: str | None) -> datetime | None:
    try:
        moment = msgspec.convert(text, datetime)
    except msgspec.ValidationError:
        return None
    return moment if moment.tzinfo else None


class NodeMeta(Record, frozen=True):
    name: str
    creation_timestamp: datetime | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class NodeSpec(Record, frozen=True):
    unschedulable: bool = False


class NodeStatus(Record, frozen=True):
    conditions: tuple[PodCondition, ...] = ()


class Node(Record, frozen=True):
    metadata: NodeMeta
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()

    def problem(self, bad_conditions: Collection[str]) -> str | None:
        """Return the label or condition that marks the node unhealthy, if any."""
        if self.metadata.labels.get(UNHEALTHY_LABEL, "false") != "false":
            return f"the label {UNHEALTHY_LABEL}"
        conditions = (f"{each.type}={each.status}" for each in self.status.conditions)
        return next((f"the condition {each}" for each in conditions if each in bad_conditions), None)
