"""`Job`: a PyTorchJob of any dialect or a TrainJob, with its defaults filled in."""

import math
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from torchrelay.model.errors import InvalidJob
from torchrelay.model.kubedl import KubeDLFeatures, SpotReplicaSpec
from torchrelay.model.meta import Manifest, Meta, Record
from torchrelay.model.options import DEFAULT_RETRIES, DEFAULT_SAVE_GRACE, Options
from torchrelay.model.pod import MAIN_CONTAINER as MAIN_CONTAINER
from torchrelay.model.pod import MAIN_CONTAINER_LABEL
from torchrelay.model.status import JobStatus
from torchrelay.model.trainer import TrainerFeatures
from torchrelay.model.units import parse_quantity

MASTER = "Master"
WORKER = "Worker"
NO_RANK = -1
GPU = "nvidia.com/gpu"
SUPERVISE_ANNOTATION = "torchrelay/supervise"
LOGDIR_ANNOTATION = "torchrelay/tensorboard-logdir"
TENSORBOARD_IMAGE_ANNOTATION = "torchrelay/tensorboard-image"
OUTPUT_ANNOTATION = "torchrelay/output"
"""The value of `--output`, for the job that replaces this one."""
POD_GROUP_LABEL = "scheduling.x-k8s.io/pod-group"
"""The label by which a pod joins a PodGroup of scheduler-plugins."""
QUEUE_ANNOTATION = "scheduling.x-k8s.io/suspend"
SUSPEND_ANNOTATION = "torchrelay/suspend"
"""Suspends a job whose dialect has no field for that."""
_EPHEMERAL_VOLUMES = {"emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI", "image"}


class Role(Record, frozen=True):
    """One entry of `pytorchReplicaSpecs`, such as the Master or the Workers."""

    name: str
    replicas: int
    restart_policy: str
    template: Manifest
    key: str = ""
    """Its key in the manifest, which may differ from `name` in case."""
    spot: SpotReplicaSpec | None = None

    @property
    def pod_spec(self) -> Manifest:
        spec: Manifest = self.template["spec"]
        return spec

    @property
    def main_name(self) -> str:
        """Return the name of the container that does the role's work."""
        labels = self.template.get("metadata", {}).get("labels", {})
        return str(labels.get(MAIN_CONTAINER_LABEL, MAIN_CONTAINER))

    @property
    def main_container(self) -> Manifest:
        containers: list[Manifest] = self.pod_spec["containers"]
        return next((each for each in containers if each["name"] == self.main_name), containers[0])

    @property
    def grace_seconds(self) -> int:
        return int(self.pod_spec.get("terminationGracePeriodSeconds", 30))

    @property
    def gpus(self) -> int:
        return requested_gpus(self.pod_spec)


class RunPolicy(Record, frozen=True):
    clean_pod_policy: str = "None"
    ttl_seconds_after_finished: int | None = None
    active_deadline_seconds: int | None = None
    backoff_limit: int | None = None
    suspend: bool = False
    scheduling_policy: Manifest = {}


class RendezvousSetting(Record, frozen=True):
    key: str = ""
    value: str = ""


class ElasticPolicy(Record, frozen=True):
    min_replicas: int
    max_replicas: int
    rdzv_backend: str = "c10d"
    rdzv_host: str | None = None
    rdzv_port: int | None = None
    rdzv_id: str | None = None
    rdzv_conf: tuple[RendezvousSetting, ...] = ()
    standalone: bool = False
    max_restarts: int | None = None
    metrics: tuple[Manifest, ...] = ()


class Replica(NamedTuple):
    """One index of a role. It is run by one pod at a time."""

    name: str
    role: Role
    number: int
    """Its index within the role."""
    rank: int
    """Its index within the job."""


class DialectTraits(Record, frozen=True):
    """Rules that a job's dialect sets for it. The defaults are Kubeflow's."""

    supervised_by_default: bool = False
    """Whether a new job is supervised without the annotation, provided that it has a command."""
    ordered_start: bool = False
    """Whether Workers are created only once the Master runs."""
    known_to_kueue: bool = True
    has_fixed_pod_sets: bool = False
    """Whether a queue goes on seeing the templates and the size that the job was created with."""
    tensorboard_logdir: str = ""
    """A log directory that was given in the dialect's own way. It overrides LOGDIR_ANNOTATION."""
    tensorboard_suffix: str = "-tensorboard"


class Job(Record, frozen=True):
    metadata: Meta
    roles: dict[str, Role]
    """The roles in rank order, the Master first."""
    annotations: dict[str, str] = {}
    policy: RunPolicy = RunPolicy()
    nproc_per_node: str | None = None
    elastic: ElasticPolicy | None = None
    options: Options = Options()
    status: JobStatus = JobStatus()
    api_version: str = "kubeflow.org/v1"
    traits: DialectTraits = DialectTraits()
    kubedl: KubeDLFeatures | None = None
    """Settings that only `dialects/kubedl` and `plan/kubedl` read."""
    ai_master: Role | None = None
    """KubeDL's coordinator. It has no rank, and so is not among `roles`."""
    trainer: TrainerFeatures | None = None
    """Settings that only `dialects/trainer` and `plan/trainer` read."""
    auxiliary_roles: dict[str, Role] = {}
    """The roles whose pods do not train, and run until they succeed, such as initializers."""
    published_status: Manifest = {}
    """The status on the job's own object, if `status` is stored elsewhere."""

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def namespace(self) -> str:
        return self.metadata.namespace

    @property
    def supervised(self) -> bool:
        """Return whether the ranks run under agents. This never turns off, since the pods wait for orders."""
        if self.annotations.get(SUPERVISE_ANNOTATION) == "true" or self.status.supervision is not None:
            return True
        # One that has started without agents, as under KubeDL's own controller, is not restarted for them.
        return (
            self.traits.supervised_by_default
            and self.status.start_time is None
            and all(role.main_container.get("command") for role in self.roles.values())
        )

    @property
    def starts_in_order(self) -> bool:
        """Return whether Workers wait for the Master. Agents do not need that, but an AIMaster may."""
        return self.traits.ordered_start and (self.ai_master is not None or not self.supervised)

    @property
    def retry_limit(self) -> int:
        """Return how many restarts a supervised job is allowed."""
        return DEFAULT_RETRIES if self.policy.backoff_limit is None else self.policy.backoff_limit

    @property
    def save_grace(self) -> int:
        """Return the seconds that a supervised job has to save. Its agents and pods share this deadline."""
        if self.options.save_grace is not None:
            return math.ceil(self.options.save_grace)
        own = (role.pod_spec.get("terminationGracePeriodSeconds") for role in self.roles.values())
        return max((seconds for seconds in own if seconds is not None), default=DEFAULT_SAVE_GRACE)

    @property
    def smallest_size(self) -> int:
        """Return the fewest pods that a supervised job trains with."""
        if not self.elastic:
            return self.training_size
        return self.size - max(0, self.roles[WORKER].replicas - self.elastic.min_replicas)

    @property
    def training_size(self) -> int:
        """Return the most pods that train at once. The others are spares, if the job can do without them."""
        spares = self.options.spares if self.supervised else 0
        return max(self.size - spares, self.smallest_size if self.elastic else min(self.size, 1))

    @property
    def processes_per_pod(self) -> int:
        """Return `nprocPerNode` if that is a number. Kubeflow's operator counts any other value as 1."""
        return int(self.nproc_per_node) if self.nproc_per_node and self.nproc_per_node.isdecimal() else 1

    @property
    def queued(self) -> bool:
        """Return whether kube-queue holds the job. It uses an annotation, where Kueue uses `suspend`."""
        return self.annotations.get(QUEUE_ANNOTATION) == "true"

    @property
    def suspended(self) -> bool:
        return self.policy.suspend or self.queued

    @property
    def logdir(self) -> str | None:
        """Return what the job's TensorBoard shows, if any: a URL, or a path in the chief's container."""
        return self.traits.tensorboard_logdir or self.annotations.get(LOGDIR_ANNOTATION) or None

    @property
    def tensorboard_name(self) -> str:
        return self.name + self.traits.tensorboard_suffix

    @property
    def all_roles(self) -> list[Role]:
        """Return the roles that train, and then the auxiliary ones."""
        return [*self.roles.values(), *self.auxiliary_roles.values()]

    @property
    def size(self) -> int:
        return sum(role.replicas for role in self.roles.values())

    @property
    def gpus(self) -> int:
        return sum(role.gpus * role.replicas for role in self.roles.values())

    @property
    def chief(self) -> Replica:
        """Return the Master, or Worker 0 if there is none. Raise InvalidJob for an outline with no pods."""
        for replica in self.replicas():
            return replica
        raise InvalidJob("spec.pytorchReplicaSpecs", "has no readable role; correct it", f"job {self.name}")

    def role_of(self, replica: str) -> Role:
        """Return the role of the replica of that name, or else the chief's."""
        return next((each.role for each in self.replicas() if each.name == replica), self.chief.role)

    def field_of(self, role: Role) -> str:
        """Return the field of the manifest that a role comes from, for messages."""
        if self.trainer:
            return "spec.trainer" if role.name in self.roles else "spec.runtimeRef"
        return f"spec.pytorchReplicaSpecs.{role.name}"

    def grace_of(self, role: Role) -> int:
        """Return the termination grace period of a role's pods, in seconds."""
        return self.save_grace if self.supervised else role.grace_seconds

    def replicas(self) -> Iterator[Replica]:
        """Yield the replicas in rank order."""
        first_rank = 0
        for role in self.roles.values():
            prefix = replica_name(self.name, role.name, 0).removesuffix("0")
            for number in range(role.replicas):
                yield Replica(f"{prefix}{number}", role, number, first_rank + number)
            first_rank += role.replicas

    def auxiliary_replicas(self) -> Iterator[Replica]:
        for role in self.auxiliary_roles.values():
            for number in range(role.replicas):
                yield Replica(replica_name(self.name, role.name, number), role, number, NO_RANK)

    def has_completed(self, role: Role) -> bool:
        """Return whether every pod of an auxiliary role has succeeded."""
        names = (replica_name(self.name, role.name, number) for number in range(role.replicas))
        return all((pod := self.status.auxiliary_pods.get(name)) and pod.succeeded for name in names)


def replica_name(job_name: str, role_name: str, number: int) -> str:
    return f"{job_name}-{role_name.lower()}-{number}"


def resolve_logdir(logdir: str, working_dir: str) -> str:
    """Return a URL unchanged, or a path made absolute."""
    return logdir if "://" in logdir else posixpath.normpath(posixpath.join(working_dir, logdir))


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or lies below it."""
    return f"{path}/".startswith(f"{posixpath.normpath(directory).rstrip('/')}/")


def is_persistent(volume: Manifest) -> bool:
    """Return whether a volume outlives its pod. One that has only a name is an emptyDir."""
    return len(volume) > 1 and not _EPHEMERAL_VOLUMES & volume.keys()


def requested_gpus(pod_spec: Manifest) -> int:
    total = 0
    for container in pod_spec["containers"]:
        resources = container.get("resources", {})
        amount = str((resources.get("requests", {}) | resources.get("limits", {})).get(GPU, 0))
        total += int(amount) if amount.isdecimal() else 0
    return total


def pod_resources(spec: Manifest, side: str = "requests") -> dict[str, Fraction]:
    """Return a pod's total requests or limits. A limit stands in for a missing request."""
    lasting, peak = defaultdict[str, Fraction](Fraction), defaultdict[str, Fraction](Fraction)
    for field in ("containers", "initContainers"):
        for container in spec.get(field, ()):
            given = container.get("resources", {})
            for name, amount in (given.get("limits", {}) | given.get(side, {})).items():
                if field == "containers" or container.get("restartPolicy") == "Always":
                    lasting[name] += parse_quantity(amount)
                else:
                    peak[name] = max(peak[name], parse_quantity(amount))
    return {name: max(lasting[name], peak[name]) for name in sorted({*lasting, *peak})}
