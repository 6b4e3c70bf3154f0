"""The points at which a job's dialect takes part in planning.

The policies are the same for every dialect, and call these hooks wherever dialects differ.
`plan/kubeflow.py`, `plan/kubedl/` and `plan/trainer/` implement them, and add themselves to `HOOKS`.
"""

# ruff: noqa: B027 (a hook that a dialect does not override does nothing)

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from torchrelay.model.job import Job, Replica, Role
from torchrelay.model.meta import Manifest
from torchrelay.model.pod import Pod
from torchrelay.model.supervision import Attempt
from torchrelay.plan.types import Deferrals, PlannerConfig, WatchResult
from torchrelay.protocol.launch import AgentSettings

if TYPE_CHECKING:
    from torchrelay.plan.builder import PlanBuilder
    from torchrelay.plan.completion import LostPod
    from torchrelay.plan.supervised.group import Group


class PodsByPurpose(NamedTuple):
    replicas: Sequence[Pod]
    unranked: Sequence[Pod] = ()
    """The pods of `Hooks.unranked_role`, or of the job's auxiliary roles."""
    tensorboard: Pod | None = None


class Renderer(ABC):
    """The parts of a job's manifests that depend on its dialect."""

    sync_container: str
    """The name of the init container that fetches the user's code."""
    can_mirror_logs: bool
    """Whether TensorBoard's pod can receive logs from the agents."""

    @abstractmethod
    def complete_pod(self, job: Job, replica: Replica, config: PlannerConfig, pod: Manifest) -> None:
        """Add the dialect's variables, ports and init containers to `pod`, in place."""

    def complete_service(self, job: Job, service: Manifest) -> Manifest:
        """Return a replica's Service with the dialect's changes."""
        return service

    def complete_agent_settings(self, job: Job, settings: AgentSettings) -> AgentSettings:
        """Return the agent's settings with the dialect's changes."""
        return settings

    def trainer_selector(self, job_selector: Manifest) -> Manifest:
        """Return a label selector for the pods that train, given one for all pods with the job's labels."""
        return job_selector

    @abstractmethod
    def tensorboard(self, job: Job, config: PlannerConfig) -> Manifest:
        """Return TensorBoard's Deployment or Pod."""

    @abstractmethod
    def tensorboard_service(self, job: Job, config: PlannerConfig) -> Manifest:
        """Return TensorBoard's Service."""

    def tensorboard_ingress(self, job: Job) -> Manifest | None:
        """Return TensorBoard's Ingress, if the job asks for one."""
        return None


class Hooks(ABC):
    """The steps and rules of planning that depend on a job's dialect."""

    renderer: Renderer
    reassigns_replicas = True
    """Whether a training pod may take another replica's place after a scale-down."""

    # What the job consists of.

    def unranked_role(self, job: Job) -> Role | None:
        """Return the role that the job has besides those that train, if any."""
        return None

    def split_pods(self, pods: Sequence[Pod]) -> PodsByPurpose:
        return PodsByPurpose(pods)

    @abstractmethod
    def service_names(self, builder: PlanBuilder) -> Collection[str]:
        """Return the replicas that need a Service on a cluster."""

    def own_claims(self, job: Job) -> Collection[str]:
        """Return the volumes whose claims are created for the job. A local job gets a directory for each."""
        return ()

    def uses_host_network(self, job: Job) -> bool:
        return any(role.pod_spec.get("hostNetwork") for role in job.roles.values())

    def check_local(self, job: Job) -> None:
        """Raise InvalidJob if the job uses a feature of the dialect that needs a cluster."""

    # Steps, in the order in which a plan takes them.

    def begin(self, builder: PlanBuilder) -> None:
        """Run first, for a job in any state."""

    def prepare_plain(self, builder: PlanBuilder) -> Deferrals:
        """Run before the pods of a plain job are counted. The job is neither finished nor suspended."""
        return Deferrals()

    def prepare_supervised(self, group: Group) -> Deferrals:
        """Run before the attempt is watched. The job is neither finished nor suspended."""
        return Deferrals()

    @abstractmethod
    def watch(self, group: Group) -> WatchResult:
        """Decide whether the live attempt stops, and end it once it has stopped."""

    def handle_lost_pod(self, builder: PlanBuilder, lost: LostPod) -> bool:
        """React to a plain job's lost pod. Return True to exempt it from the restart policy."""
        return False

    def record_replacement(self, builder: PlanBuilder, lost: LostPod) -> None:
        """Run when a plain job's lost pod is going to be replaced."""

    def adopt_pods(self, builder: PlanBuilder) -> None:
        """Take over the pods that an earlier operator created for a plain job."""

    def expire_tensorboard(self, builder: PlanBuilder) -> bool:
        """Apply TensorBoard's time to live, if it has one. Return whether it has run out."""
        return False

    def finish(self, builder: PlanBuilder) -> None:
        """Run last, for a job in any state."""

    def publish_status(self, builder: PlanBuilder) -> None:
        """Update a status that is derived from ours. This ends every plan, an invalid job's too."""

    # Rules. These change nothing.

    @abstractmethod
    def has_succeeded(self, builder: PlanBuilder) -> bool:
        """Return whether enough of a plain job's replicas have succeeded."""

    def is_running(self, builder: PlanBuilder, deferrals: Deferrals) -> bool:
        """Return whether a plain job counts as running."""
        return builder.status.replica_statuses[builder.job.chief.role.name].active > 0

    @abstractmethod
    def is_replaceable(self, lost: LostPod) -> bool:
        """Return whether the role's restart policy replaces the pod. Otherwise the job fails."""

    def is_active_while_pending(self, pod: Pod) -> bool:
        """Return whether the pod is Pending, and yet counts as active in the status."""
        return False

    def is_initializing(self, builder: PlanBuilder) -> bool:
        """Return whether the trainers wait for other pods' work, which no start deadline limits."""
        return False

    def stays_while_suspended(self, pod: Pod) -> bool:
        """Return whether a suspension spares this unranked pod."""
        return False

    def counts_as_running(self, pod: Pod) -> bool:
        """Return whether `cleanPodPolicy: Running` deletes the pod."""
        return not pod.ended

    def must_reuse_name(self, group: Group, old: Pod) -> bool:
        """Return whether a replacement has to wait for the old pod's name, and cannot take another."""
        return False

    def requires_save_at_stop(self, group: Group) -> bool:
        """Return whether something outside the job expects the last step of a planned stop in storage."""
        return False

    def master_address(self, group: Group, attempt: Attempt, pod_rank: int) -> tuple[str, int]:
        """Return the host and port at which a member of the attempt finds rank 0's store."""
        return attempt.master_host, attempt.master_port

    def linger_seconds(self, group: Group) -> float | None:
        """Return how long ranks train on after their pod's SIGTERM, or None to leave that to the handover."""
        return None


HOOKS: dict[str, Hooks] = {}
"""By apiVersion."""


def hooks_for(job: Job) -> Hooks:
    return HOOKS[job.api_version]
