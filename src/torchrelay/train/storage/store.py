"""The interface of a directory or bucket that holds checkpoints."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Sequence

from torchrelay.protocol.checkpoints import CheckpointInfo, CheckpointName, Manifest
from torchrelay.train.runtime.environment import AttemptInfo
from torchrelay.train.storage.lease import CheckpointLease
from torchrelay.train.storage.remote import Location


class CheckpointStore(ABC):
    """Stores checkpoints. Any rank may connect and list.

    Only rank 0 calls the methods from `acquire` on, which may raise Superseded.
    """

    root: Location
    lease: CheckpointLease
    how_to_share: str
    """The fix for ranks that do not see the same `root`."""

    @abstractmethod
    def connect(self) -> None:
        """Prepare to read. It changes nothing."""

    @abstractmethod
    def require_durable(self) -> None:
        """Refuse a place that would be lost with the pod."""

    @abstractmethod
    def checkpoints(self) -> list[CheckpointInfo]:
        """Return those that are committed, newest first."""

    @abstractmethod
    def draft(self, name: CheckpointName) -> Location:
        """Return where all ranks write a checkpoint, between `begin` and `commit`."""

    @abstractmethod
    def destination(self, name: CheckpointName) -> Location:
        """Return where a checkpoint is once it is committed."""

    @abstractmethod
    def acquire(self, attempt: AttemptInfo) -> None:
        """Take the lease. From then on, no older attempt can commit or prune."""

    @abstractmethod
    def begin(self, name: CheckpointName) -> None: ...

    @abstractmethod
    def commit(self, name: CheckpointName, manifest: Manifest) -> None: ...

    @abstractmethod
    def abandon(self, name: CheckpointName) -> None:
        """Clear up after a failed save, which is also how an attempt learns that it has been replaced."""

    @abstractmethod
    def remove(self, checkpoints: Sequence[CheckpointInfo]) -> None:
        """Remove these, and what earlier removals have left."""

    def has_room_for(self, size: int) -> bool:
        """Return False only if it is known that so many bytes do not fit."""
        return True
