"""What the planner is reported, and what it answers."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from torchrelay.model.meta import AuxiliaryResource, Manifest
from torchrelay.model.node import DEFAULT_DEVICE_FAULT_TTL, DeviceFault
from torchrelay.model.pod import Deployment, Pod, Service
from torchrelay.model.status import Event, JobStatus
from torchrelay.plan.actions import Action
from torchrelay.protocol.messages import Contact, Order


@dataclass(frozen=True)
class Endpoint:
    """Where agents find the coordinator."""

    host: str = ""
    port: int = 0
    fingerprint: str = ""
    """Of its certificate. Empty on this machine, where there is no TLS."""

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Waiter:
    """The init container that holds a plain Kubeflow Worker back until its Master has an address."""

    image: str = "alpine:3.10"
    max_tries: int = 100
    template: Sequence[Manifest] | None = None
    """Containers to use instead. In their text, `{{.MasterAddr}}` and its like are filled in."""


@dataclass(frozen=True)
class PlannerConfig:
    """Where the job runs."""

    loopback_ports: tuple[int, int] | None = None
    """On this machine, the ports kept for the job's store and its rendezvous. None on a cluster."""
    coordinator: Endpoint = Endpoint()
    gang_scheduler: str = ""
    """`volcano`, or the name under which scheduler-plugins runs."""
    network_policies: bool = False
    """Whether each job gets one."""
    supervised_network_policies: bool = False
    """Whether a supervised job gets one even so. The operator turns this on unless it is reported not to."""
    tensorboard_node_ports: bool = False
    """Whether TensorBoard's Service may be a NodePort. Otherwise only a port-forward reaches it."""
    tensorboard_ingresses: bool = False
    """Whether a KubeDL job gets the Ingress that it asks for."""
    assigns_user_ids: bool = False
    """The cluster gives each pod a user and refuses any other, as OpenShift does."""
    waiter: Waiter = Waiter()
    host_ports: range = range(20000, 30000)
    """For KubeDL's jobs on the host's network."""
    device_fault_ttl: float = DEFAULT_DEVICE_FAULT_TTL
    """For how many seconds all jobs keep off a node on which one had a device fault."""

    @property
    def local(self) -> bool:
        return self.loopback_ports is not None


CLUSTER = PlannerConfig()


@dataclass(frozen=True)
class Nodes:
    """What is known of the cluster's nodes, by name. Nothing, if the operator may not see them."""

    created_at: Mapping[str, datetime] = field(default_factory=dict)
    """Has every node."""
    unhealthy: Mapping[str, str] = field(default_factory=dict)
    """What is wrong with each."""
    cordoned: Collection[str] = ()
    labelled: Collection[str] = ()
    """Those with NAME_LABEL."""
    device_faults: Mapping[str, DeviceFault] = field(default_factory=dict)
    heartbeats: Mapping[str, datetime] = field(default_factory=dict)
    """When each kubelet was last seen to renew its Lease, by the operator's clock."""
    may_patch: bool = False


@dataclass(frozen=True)
class Observed:
    """The children that the job owns. The view may be stale."""

    pods: Sequence[Pod] = ()
    services: Sequence[Service] = ()
    tensorboard: Deployment | None = None
    agents: Mapping[str, Contact] = field(default_factory=dict)
    """By pod UID."""
    listening_since: datetime | None = None
    """Since when an agent that spoke would have been heard."""
    credential: str = ""
    """The hash of a token that CreateCredential has stored for the job."""
    nodes: Nodes = Nodes()
    companions: Sequence[AuxiliaryResource] = ()
    departed: Mapping[str, Contact] = field(default_factory=dict)
    """The agents of pods that have gone, by pod UID. They have a say only in the history."""
    is_cut_off: bool = False
    """The agents of most nodes are silent, over all of the operator's jobs."""
    unavailable_kinds: Collection[str] = ()
    """The kinds of companion that the cluster lacks, or that the operator may not list."""
    pod_refusal: str | None = None
    """Why the API server refused the last pods. Empty if it took them, and None if none was sent yet."""


@dataclass(frozen=True)
class Plan:
    """Store `status` first and act only if that worked: the actions rely on what it records."""

    status: JobStatus
    actions: tuple[Action, ...] = ()
    events: tuple[Event, ...] = ()
    wake_at: datetime | None = None
    """When to plan again even if nothing changes."""
    orders: Mapping[str, Order] = field(default_factory=dict)
    """For a supervised job's agents, by pod UID."""


@dataclass(frozen=True)
class Holds:
    """What a policy asks the later policies of the same plan to postpone. Combine them with `|`."""

    roles: frozenset[str] = frozenset()
    """These roles get no new pods."""
    pods: frozenset[str] = frozenset()
    """The pods with these keys are not deleted, as a checkpoint is yet to be taken."""
    next_attempt: bool = False
    """No attempt starts, even if its pods are ready."""

    @classmethod
    def of_roles(cls, names: Iterable[str]) -> "Holds":
        return cls(roles=frozenset(names))

    def __or__(self, other: "Holds") -> "Holds":
        return Holds(
            self.roles | other.roles, self.pods | other.pods, self.next_attempt or other.next_attempt
        )


class WatchResult(NamedTuple):
    """What watching the live attempt means for the rest of the plan."""

    dump_stacks: bool = False
    """The agents are to report their ranks' stacks, as the attempt appears to hang."""
    holds: Holds = Holds()
