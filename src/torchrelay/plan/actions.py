"""The actions that a plan can ask for. The operator and the local supervisor carry them out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from torchrelay.model.job import Replica
from torchrelay.model.meta import Child, Manifest
from torchrelay.model.pod import Pod


@dataclass(frozen=True)
class NodeBans:
    """The nodes that a new pod must avoid."""

    by_label: tuple[str, ...] = ()
    by_name: tuple[str, ...] = ()
    """The nodes that lack NAME_LABEL."""


NO_BANS = NodeBans()


@dataclass(frozen=True)
class CreateCredential:
    """Store a new token and the agent's code where the job's pods will find them."""


@dataclass(frozen=True)
class CreatePod:
    """Create the pod that `render_pod` returns. The name is fixed, so a repeat makes no second pod."""

    replica: Replica
    name: str
    bans: NodeBans = NO_BANS


@dataclass(frozen=True)
class CreateService:
    replica: Replica


@dataclass(frozen=True)
class CreateTensorBoard:
    """Create the Deployment or Pod that `render_tensorboard` returns."""


@dataclass(frozen=True)
class CreateTensorBoardService:
    pass


@dataclass(frozen=True)
class CreateChild:
    """Create a Service or a PersistentVolumeClaim, unless the job has it already."""

    manifest: Manifest


@dataclass(frozen=True)
class ApplyChild:
    """Create or update an auxiliary resource by server-side apply."""

    manifest: Manifest


@dataclass(frozen=True)
class _ChildAction:
    child: Child

    @property
    def kind(self) -> str:
        """The child's Kubernetes kind. Pods, Services and Deployments have a class of that name."""
        return getattr(self.child, "kind", type(self.child).__name__)


@dataclass(frozen=True)
class PatchChild(_ChildAction):
    patch: Manifest
    """A JSON merge patch."""


@dataclass(frozen=True)
class DeleteChild(_ChildAction):
    pass


@dataclass(frozen=True)
class StopPod:
    """End a pod's processes and keep its record. On a cluster, the pod's own grace period applies."""

    pod: Pod
    grace_seconds: float


@dataclass(frozen=True)
class RemoveFinalizer:
    pod: Pod
    finalizer: str


@dataclass(frozen=True)
class PatchNode:
    """Add labels and annotations to a node."""

    name: str
    labels: Mapping[str, str]
    annotations: Mapping[str, str]


@dataclass(frozen=True)
class PatchJob:
    """Send a JSON merge patch, which must fail if the job has changed since the plan was made."""

    patch: Manifest


@dataclass(frozen=True)
class DeleteJob:
    pass


Action: TypeAlias = (
    CreateCredential
    | CreatePod
    | CreateService
    | CreateTensorBoard
    | CreateTensorBoardService
    | CreateChild
    | ApplyChild
    | PatchChild
    | DeleteChild
    | StopPod
    | RemoveFinalizer
    | PatchNode
    | PatchJob
    | DeleteJob
)


def label_pod(pod: Pod, labels: dict[str, str], annotations: dict[str, str] | None = None) -> PatchChild:
    """Return the action that adds labels and annotations to a pod."""
    return PatchChild(pod, {"metadata": {"labels": labels, "annotations": annotations or {}}})
