from dataclasses import dataclass
from datetime import datetime

from kubeflow.pytorchjob.models.base import Model


@dataclass(eq=False, repr=False)
class V1JobCondition(Model):
    """One state that a job is or was in."""

    last_transition_time: datetime | str | None = None
    last_update_time: datetime | str | None = None
    message: str | None = None
    reason: str | None = None
    status: str | None = None
    type: str | None = None

    swagger_types = {
        "last_transition_time": "datetime",
        "last_update_time": "datetime",
        "message": "str",
        "reason": "str",
        "status": "str",
        "type": "str",
    }
    _required = ("status", "type")
