"""The interface of a directory or bucket that holds checkpoints, and what their leases have in common.

.claim-0003/    the third lease: its holder's record and heartbeat, and in `work/` its unfinished saves
"""

from __future__ import annotations

import json
import re
import secrets
import socket
from abc import ABC, abstractmethod
from typing import Callable, NamedTuple, Protocol, Sequence, TypeVar, cast

from torchrelay.protocol.checkpoints import CheckpointInfo, CheckpointName, Manifest
from torchrelay.train.errors import FolderRefused, Superseded
from torchrelay.train.runtime.config import AttemptInfo
from torchrelay.train.runtime.reporting import say
from torchrelay.train.storage.remote import Location

AnyPath = TypeVar("AnyPath", bound=Location)

DEAD_AFTER_SECONDS = 15.0
_LEASE = re.compile(r"\.claim-([0-9]{4,})")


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
        """Return the checkpoints that are committed, newest first."""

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


class CheckpointLease(Protocol):
    """The permission to commit and prune checkpoints, which one attempt has at a time."""

    generation: int
    run: str

    def require_newest(self) -> None: ...

    def release(self) -> None:
        """Stop the heartbeat. The record stays, to tell who came last."""


class LeaseRecord(NamedTuple):
    """Who holds a lease, or held it last."""

    job: str
    attempt: int
    host: str
    lock_scope: str
    """Equal for processes that are sure to see each other's locks. Empty if it holds none."""
    run: str = ""

    @classmethod
    def following(cls, holder: LeaseRecord | None, attempt: AttemptInfo) -> LeaseRecord:
        """Return the record of `attempt`. Under plain torchrun, a restart continues the last holder's run."""
        is_restart = holder and holder.job == attempt.job and attempt.number > 1
        run = attempt.run or (holder.run if holder and is_restart else "") or secrets.token_hex(8)
        return cls(attempt.job, attempt.number, socket.gethostname(), "", run)

    @classmethod
    def read(cls, path: Location) -> LeaseRecord | None:
        try:
            record = json.loads(path.read_bytes())
            return cls(**{field: record[field] for field in cls._fields if field in record})
        except (FileNotFoundError, ValueError, TypeError):
            return None

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()


def leases_in(root: Location) -> list[int]:
    """Return the generations of the leases under `root`, newest first."""
    matches = (_LEASE.fullmatch(entry.name) for entry in root.iterdir())
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def lease_path(root: AnyPath, generation: int) -> AnyPath:
    return cast(AnyPath, root / f".claim-{generation:04}")


def work_path(root: AnyPath, generation: int) -> AnyPath:
    return cast(AnyPath, lease_path(root, generation) / "work")


def require_vacant(
    attempt: AttemptInfo, holder: LeaseRecord, root: Location, is_alive: Callable[[], bool]
) -> None:
    """Raise unless `attempt` may take the lease: from an older attempt of its job, or from a dead holder."""
    if attempt.job and holder.job == attempt.job:
        if attempt.number > holder.attempt:
            return
        if attempt.number < holder.attempt and attempt.supervised:
            raise Superseded(f"{root} was taken over by attempt {holder.attempt} of this job")
    if is_alive():
        who = f"job {holder.job}" if holder.job else "another job"
        raise FolderRefused(
            f"{root} is in use by {who} on {holder.host}: stop that job, or use another directory"
        )


def superseded(root: Location) -> Superseded:
    return Superseded(f"{root} was taken over by a newer attempt, or removed")


def say_discarding(name: CheckpointName) -> None:
    say(f"discarding the save of step {name.step}, which was cut short")
