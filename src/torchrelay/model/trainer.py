"""What only a TrainJob has: its runtime's other replicated jobs, claims and network."""

from torchrelay.model.meta import Manifest, Record


class AuxiliaryPodStatus(Record, frozen=True):
    """A pod that does not train, such as an initializer."""

    succeeded: bool = False
    """Whether it has succeeded. It then never runs again."""
    failures: int = 0
    """How often it has failed."""
    last_failed: str = ""
    """The UID prefix of the last pod that is counted in failures."""
    abandoned: int = 0
    """How many of its pods were left on lost nodes. Those keep their names, so the next has this suffix."""


class ReplicatedJob(Record, frozen=True):
    """What a role has from its entry in the runtime's `replicatedJobs`, besides its pods."""

    depends_on: dict[str, str] = {}
    """Ready or Complete, by the name of the job to wait for."""
    backoff_limit: int | None = None
    rank_containers: tuple[str, ...] = ()
    """The containers that get the PET_* variables."""


class TrainerFeatures(Record, frozen=True):
    jobs: dict[str, ReplicatedJob]
    """By name, in the runtime's order. A role's `key` is that name."""
    num_nodes: int
    """The size that the SDK expects and that a queue admits."""
    subdomain: str = ""
    """The name of the pods' headless Service. Empty if they get no DNS names."""
    publishes_unready: bool = True
    claims: dict[str, Manifest] = {}
    """The templates of PersistentVolumeClaims, by their own names."""
    retained_claims: frozenset[str] = frozenset()
    """Those that outlive the job."""
    ttl_seconds: int | None = None
    """How long a finished job's pods stay."""
    ignored: tuple[str, ...] = ()
    """The runtime's fields that have no effect."""
