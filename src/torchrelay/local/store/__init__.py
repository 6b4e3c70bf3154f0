"""Store local jobs and their logs on disk. docs/reference/local.md gives the layout."""

from torchrelay.local.store.directory import JobDirectory
from torchrelay.local.store.jobs import JobStore
from torchrelay.local.store.records import (
    Caller,
    ExecEnvironment,
    LoggedEvent,
    StopRequest,
    StoredState,
    Submission,
)

__all__ = [
    "Caller",
    "ExecEnvironment",
    "JobDirectory",
    "JobStore",
    "LoggedEvent",
    "StopRequest",
    "StoredState",
    "Submission",
]
