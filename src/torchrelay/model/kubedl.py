"""What only a KubeDL job has."""

from datetime import datetime

from torchrelay.model.meta import Record

AI_MASTER = "AIMaster"

IN_PROGRESS = "InProgress"
SUCCEEDED = "Succeeded"
FAILED = "Failed"


class Spot(Record, frozen=True):
    """Applies to that many of a role's highest indexes."""

    spot_replica_number: int = 0
    priority_class_name: str = ""
    labels: dict[str, str] = {}


class Ingress(Record, frozen=True):
    host: str = ""
    path_prefix: str = ""
    annotations: dict[str, str] = {}


class TensorBoardConfig(Record, frozen=True):
    log_dir: str
    image: str = ""
    ttl_seconds_after_job_finished: int = 0
    ingress_spec: Ingress | None = None


class Features(Record, frozen=True):
    elastic: bool = False
    monitored: bool = False
    """Its AIMaster decides what follows a failure."""
    host_network: bool = False
    tensorboard: TensorBoardConfig | None = None
    has_model: bool = False
    wants_model_image: bool = False


class CheckpointRequest(Record, frozen=True):
    """The handshake's newest round. The request's annotation is a copy, so no edit of that can stall it."""

    version: int
    requested_at: datetime
    context: str = ""
    outcome: str = IN_PROGRESS
    attempt: int = 0
    """The one that was asked to save, in a supervised job."""
    published: bool = False
    """The outcome has been seen in the annotation, and so the generation has risen."""
