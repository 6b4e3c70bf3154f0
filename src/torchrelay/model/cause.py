"""Why an attempt ended. `supervision` lists the kinds."""

from torchrelay.model.meta import Record


class Cause(Record, frozen=True):
    """Why an attempt ended, or why none could start."""

    kind: str
    message: str
    attempt: int = 0
    rank: int | None = None
    pod: str = ""
    node: str = ""
    container: str = ""
    """The one that failed the pod."""
    exit_code: int | None = None
    signal: str = ""
    error: str = ""
    place: str = ""
    traceback: str = ""
    lost_steps: int = 0
    """Of a planned stop: the steps since the last checkpoint. The message says why they were not saved."""
