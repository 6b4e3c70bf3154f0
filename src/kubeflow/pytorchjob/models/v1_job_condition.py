from datetime import datetime

from kubeflow.pytorchjob.models.base import Model


class V1JobCondition(Model):
    """One state that a job is or was in."""

    swagger_types = {
        "last_transition_time": "datetime",
        "last_update_time": "datetime",
        "message": "str",
        "reason": "str",
        "status": "str",
        "type": "str",
    }
    _required = ("status", "type")

    def __init__(
        self,
        last_transition_time: datetime | str | None = None,
        last_update_time: datetime | str | None = None,
        message: str | None = None,
        reason: str | None = None,
        status: str | None = None,
        type: str | None = None,
    ) -> None:
        self.last_transition_time = last_transition_time
        self.last_update_time = last_update_time
        self.message = message
        self.reason = reason
        self.status = status
        self.type = type
