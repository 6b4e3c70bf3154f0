"""Local jobs and their logs on disk. docs/reference/local.md gives the layout."""

from torchrelay.local.store.directory import JobFolder
from torchrelay.local.store.jobs import Store
from torchrelay.local.store.records import Caller, LoggedEvent, Shell, State, StopRequest, Submission

__all__ = ["Caller", "JobFolder", "LoggedEvent", "Shell", "State", "StopRequest", "Store", "Submission"]
