"""The types of the fields that only a KubeDL job has."""

from torchrelay.model.meta import Int64, Record, Time

AI_MASTER = "AIMaster"

IN_PROGRESS = "InProgress"
SUCCEEDED = "Succeeded"
FAILED = "Failed"


class SpotReplicaSpec(Record, frozen=True):
    """`spotReplicaSpec`: settings for the given number of a role's highest indexes."""

    spot_replica_number: int = 0
    priority_class_name: str = ""
    labels: dict[str, str] = {}


class Ingress(Record, frozen=True):
    host: str = ""
    path_prefix: str = ""
    annotations: dict[str, str] = {}


class TensorBoardConfig(Record, frozen=True):
    """The content of the annotation `kubedl.io/tensorboard-config`."""

    log_dir: str
    image: str = ""
    ttl_seconds_after_job_finished: int = 0
    ingress_spec: Ingress | None = None


class KubeDLFeatures(Record, frozen=True):
    """What a job's KubeDL annotations and fields turn on."""

    elastic: bool = False
    monitored: bool = False
    """Its AIMaster decides what follows a failure."""
    host_network: bool = False
    tensorboard: TensorBoardConfig | None = None
    has_model: bool = False
    wants_model_image: bool = False


class CheckpointRequest(Record, frozen=True):
    """The newest round of the checkpoint handshake. The request's annotation is a copy of it."""

    version: Int64
    """The job's generation when it was requested."""
    requested_at: Time
    """When it was requested. It fails if it is not completed within the save grace."""
    context: str = ""
    """Why it was requested."""
    outcome: str = IN_PROGRESS
    """InProgress, if absent; Succeeded or Failed."""
    attempt: int = 0
    """The one that was asked to save, in a supervised job."""
    published: bool = False
    """Whether the annotation has shown the outcome, and so the generation has risen."""
