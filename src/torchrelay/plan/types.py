"""The planner's inputs and output, and the values that its policies pass to each other."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import NamedTuple
from zlib import crc32

from torchrelay.model.meta import AuxiliaryResource, Manifest
from torchrelay.model.node import DEFAULT_DEVICE_FAULT_TTL, DeviceFault
from torchrelay.model.pod import Deployment, Pod, Service
from torchrelay.model.status import Event, JobStatus
from torchrelay.plan.actions import Action
from torchrelay.protocol.messages import LastReport, Order


@dataclass(frozen=True)
class CoordinatorAddress:
    """The address at which agents reach the coordinator."""

    host: str = ""
    port: int = 0
    fingerprint: str = ""
    """The fingerprint of its certificate. Empty for a local job, which uses no TLS."""

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @cached_property
    def digest(self) -> str:
        """A digest of the address and the certificate. A pod with another cannot reach the coordinator."""
        return format(crc32(f"{self}/{self.fingerprint}".encode()), "08x")


@dataclass(frozen=True)
class InitContainerConfig:
    """The settings of the init container in which a plain Worker waits for its Master's address."""

    image: str = "alpine:3.10"
    max_tries: int = 100
    template: Sequence[Manifest] | None = None
    """Containers to use instead. In their text, variables such as `{{.MasterAddr}}` are filled in."""


@dataclass(frozen=True)
class PlannerConfig:
    """The settings of the backend that runs the job: the operator's flags, or a local job's ports."""

    loopback_ports: tuple[int, int] | None = None
    """On this machine, the ports kept for the job's store and its rendezvous. None on a cluster."""
    coordinator: CoordinatorAddress = CoordinatorAddress()
    gang_scheduler: str = ""
    """`volcano`, or the name under which scheduler-plugins runs."""
    network_policies: bool = False
    """Whether every job gets a NetworkPolicy."""
    supervised_network_policies: bool = False
    """Whether supervised jobs get one even without `network_policies`.

    The operator turns this on by default.
    """
    tensorboard_node_ports: bool = False
    """Whether TensorBoard's Service may be a NodePort. Otherwise only a port-forward reaches it."""
    tensorboard_ingresses: bool = False
    """Whether TensorBoard gets an Ingress if its job asks for one."""
    assigns_user_ids: bool = False
    """The cluster gives each pod a user and refuses any other, as OpenShift does."""
    waiter: InitContainerConfig = InitContainerConfig()
    host_ports: range = range(20000, 30000)
    """The ports to choose from for pods on the host network."""
    device_fault_ttl: float = DEFAULT_DEVICE_FAULT_TTL
    """For how many seconds all jobs avoid a node on which one had a device fault."""

    @property
    def local(self) -> bool:
        return self.loopback_ports is not None


CLUSTER = PlannerConfig()


@dataclass(frozen=True)
class Nodes:
    """What is known of the cluster's nodes, by name. It is empty if the operator may not list them."""

    created_at: Mapping[str, datetime] = field(default_factory=dict)
    """The creation time of every node."""
    unhealthy: Mapping[str, str] = field(default_factory=dict)
    """The problem of each unhealthy node."""
    cordoned: Collection[str] = ()
    labelled: Collection[str] = ()
    """The nodes that have NAME_LABEL."""
    device_faults: Mapping[str, DeviceFault] = field(default_factory=dict)
    heartbeats: Mapping[str, datetime] = field(default_factory=dict)
    """When each kubelet was last seen to renew its Lease, by the operator's clock."""
    may_patch: bool = False


@dataclass(frozen=True)
class Observed:
    """The job's children, its agents' reports and the nodes, as last seen. The view may be stale."""

    pods: Sequence[Pod] = ()
    services: Sequence[Service] = ()
    tensorboard: Deployment | None = None
    agents: Mapping[str, LastReport] = field(default_factory=dict)
    """Each agent's last report, by pod UID."""
    listening_since: datetime | None = None
    """Since when the coordinator has been accepting reports."""
    credential: str = ""
    """The hash of a token that CreateCredential has stored for the job."""
    nodes: Nodes = Nodes()
    auxiliary_resources: Sequence[AuxiliaryResource] = ()
    departed: Mapping[str, LastReport] = field(default_factory=dict)
    """The agents of pods that have gone, by pod UID. Only the history uses their reports."""
    is_cut_off: bool = False
    """The agents of most nodes are silent, over all of the operator's jobs."""
    load: tuple[int, int] = (1, 1)
    """How many jobs, and how many agents, the coordinator serves."""
    unavailable_kinds: Collection[str] = ()
    """The kinds of auxiliary resource that the cluster lacks, or that the operator may not list."""
    pod_refusal: str | None = None
    """Why the API server refused the last pods. Empty if it took them, and None if none was sent yet."""


@dataclass(frozen=True)
class Plan:
    """The planner's result. Store `status` first, and act only if that worked: the actions rely on it."""

    status: JobStatus
    actions: tuple[Action, ...] = ()
    events: tuple[Event, ...] = ()
    wake_at: datetime | None = None
    """When to plan again even if nothing changes."""
    orders: Mapping[str, Order] = field(default_factory=dict)
    """The orders for a supervised job's agents, by pod UID."""


@dataclass(frozen=True)
class Deferrals:
    """What a policy asks the later policies of the same plan to postpone. Combine them with `|`."""

    roles: frozenset[str] = frozenset()
    """These roles get no new pods."""
    pods: frozenset[str] = frozenset()
    """The pods with these keys are not deleted, as a checkpoint is yet to be taken."""
    next_attempt: bool = False
    """No attempt starts, even if its pods are ready."""

    @classmethod
    def of_roles(cls, names: Iterable[str]) -> "Deferrals":
        return cls(roles=frozenset(names))

    def __or__(self, other: "Deferrals") -> "Deferrals":
        return Deferrals(
            self.roles | other.roles, self.pods | other.pods, self.next_attempt or other.next_attempt
        )


class WatchResult(NamedTuple):
    """What watching the live attempt means for the rest of the plan."""

    dump_stacks: bool = False
    """The agents are to report their ranks' stacks, as the attempt appears to hang."""
    deferrals: Deferrals = Deferrals()
