"""Local jobs and their logs on disk. docs/reference/local.md gives the layout."""

from torchrelay.store.folder import JobFolder
from torchrelay.store.home import Store
from torchrelay.store.records import Caller, LoggedEvent, Shell, State, StopRequest, Submission

__all__ = ["Caller", "JobFolder", "LoggedEvent", "Shell", "State", "StopRequest", "Store", "Submission"]
