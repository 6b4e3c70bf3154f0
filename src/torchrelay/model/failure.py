"""Why a job has failed, for programs. The Failed condition says the same to people."""

from torchrelay.model.meta import Record

# The values of `Failure.reason`.
STOPPED = "Stopped"
"""A local job's processes were ended from outside."""
DEADLINE_EXCEEDED = "DeadlineExceeded"
BACKOFF_LIMIT_EXCEEDED = "BackoffLimitExceeded"
POD_FAILED = "PodFailed"
FAULT = "Fault"
"""A supervised job's last cause has ended it, with no retry to use or in spite of those left."""
RETRIES_USED_UP = "RetriesUsedUp"
"""The same, after its last retry."""

POD_DELETED = "Deleted"
"""A value of `Failure.pod_reason`. The others are the kubelet's."""


class Failure(Record, frozen=True):
    reason: str
    message: str
    """The cause as a clause, with no mention of the job."""
    pod: str = ""
    container: str = ""
    exit_code: int | None = None
    pod_reason: str = ""
    """Such as `OOMKilled`, `Evicted` or `Deleted`."""

    @property
    def is_last_cause(self) -> bool:
        """Return whether `status.supervision.lastCause` tells more of it."""
        return self.reason in (FAULT, RETRIES_USED_UP)
