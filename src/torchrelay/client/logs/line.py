"""A line of a job's output."""

from datetime import datetime, timezone

from torchrelay.model.meta import Record


class LogLine(Record, frozen=True):
    text: bytes
    """With its newline. While following, a state of a progress bar ends in a carriage return instead."""
    time: datetime
    """When it was logged, by its node's clock."""
    pod: str
    rank: int | None = None
    """None for the agent's own lines, and where the log does not tell."""
    attempt: int | None = None
    """None before the pod's first, and in a job that is not supervised."""
    is_saved: bool = False
    """It comes from the job's history. It has no pod then, and its time is that of the attempt's end."""

    @property
    def stamp(self) -> bytes:
        """What `--timestamps` puts before it."""
        return self.time.astimezone(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ ").encode()
