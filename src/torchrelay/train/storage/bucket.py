"""Checkpoints behind an fsspec URL, where nothing can be renamed.

A checkpoint is written under its final name, and its manifest commits it. Two kinds of empty object say what
a directory's renames would:

    .unfinished/NAME    a save has begun; without a manifest it was cut short, and is not damaged
    .discarded/NAME     whatever is or comes to be under that name is no checkpoint

Each side writes before it looks, so at least one sees the other. A save is marked unfinished and then looks
for a newer lease; a newer attempt publishes its lease and then discards what is unfinished. So an older
attempt's late writes never count, however long it pauses.
"""

from __future__ import annotations

import itertools
import os
import random
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Sequence

from torchrelay.protocol.checkpoints import (
    DISCARDED,
    MANIFEST_FILE,
    UNFINISHED,
    CheckpointInfo,
    CheckpointName,
    CorruptCheckpoint,
    Manifest,
    checkpoints_in,
    list_checkpoints,
)
from torchrelay.protocol.launch import DURABLE_VARIABLE
from torchrelay.train.errors import FolderRefused
from torchrelay.train.runtime.config import AttemptInfo
from torchrelay.train.runtime.reporting import say
from torchrelay.train.storage.remote import RemoteFileSystem, RemotePath
from torchrelay.train.storage.store import (
    DEAD_AFTER_SECONDS,
    CheckpointLease,
    CheckpointStore,
    LeaseRecord,
    lease_path,
    leases_in,
    require_vacant,
    say_discarding,
    superseded,
)

HEARTBEAT_SECONDS = 3.0  # Every write costs money, and some stores allow an object only one a second.
_POLL_SECONDS = 0.5
_LONGEST_BACKOFF = 0.5
_SECONDS_TO_RELEASE = 5.0
_RECORD, _HEARTBEAT = "holder-", "pulse-"


class BucketStore(CheckpointStore):
    root: RemotePath
    lease: BucketLease
    how_to_share = "give every rank the same URL and the same endpoint"

    def __init__(self, url: str) -> None:
        self.root = RemotePath(RemoteFileSystem(url))
        self._listed: list[CheckpointInfo] = []
        self._uncommitted: CheckpointName | None = None
        self._has_begun = False

    def connect(self) -> None:
        self.root.remote.connect()

    def require_durable(self) -> None:
        if self.root.remote.protocol == "memory" and DURABLE_VARIABLE in os.environ:
            raise FolderRefused(
                f"checkpoints in {self.root} would die with the pod: use a bucket or a volume"
            )

    def checkpoints(self) -> list[CheckpointInfo]:
        """List the checkpoints. After a save there are no retries, since a stop must not wait for pruning."""
        listed = list_checkpoints(self.root.without_retries if self._has_begun else self.root, self._listed)
        self._listed = [replace(each, path=self.root / each.path.name) for each in listed]
        return [each for each in self._listed if each.name.generation]

    def destination(self, name: CheckpointName) -> RemotePath:
        return self.root / str(name)

    draft = destination

    def acquire(self, attempt: AttemptInfo) -> None:
        self.lease = BucketLease(self.root, attempt)
        try:
            self._settle_unfinished(self.root)
            self._sweep(self.root)
        except BaseException:
            self.lease.release()
            raise

    def begin(self, name: CheckpointName) -> None:
        self._uncommitted, self._has_begun = name, True
        (self.root / UNFINISHED / str(name)).touch()
        self.lease.require_newest()

    def commit(self, name: CheckpointName, manifest: Manifest) -> None:
        self.lease.require_newest()
        self._uncommitted = None  # From here on, a newer attempt may be resuming from it.
        (self.root / str(name) / MANIFEST_FILE).write_bytes(manifest.encode())
        self.lease.require_newest()  # So whoever comes next finds the manifest.
        with suppress(OSError):
            (self.root.without_retries / UNFINISHED / str(name)).unlink()

    def abandon(self, name: CheckpointName) -> None:
        """Remove a failed save.

        What an outage leaves is removed after the next commit, or by the next attempt.
        """
        root = self.root.without_retries
        with suppress(OSError):
            if name == self._uncommitted:
                (root / str(name)).abort_uploads()
                (root / str(name)).remove_tree()
                (root / UNFINISHED / str(name)).unlink()
            self.lease.require_newest(root)

    def remove(self, checkpoints: Sequence[CheckpointInfo]) -> None:
        root = self.root.without_retries
        self._settle_unfinished(root)
        for each in checkpoints:
            self.lease.require_newest(root)
            (root / DISCARDED / str(each.name)).touch()
        newest_pruned = max((each.name for each in checkpoints), default=None)
        for name in self._sweep(root):
            if newest_pruned and name <= newest_pruned:  # What comes late under it is too old to be chosen.
                (root / DISCARDED / str(name)).unlink()

    def _settle_unfinished(self, root: RemotePath) -> None:
        """Discard the saves that were cut short. None of our own may be under way."""
        for name in checkpoints_in(root / UNFINISHED):
            is_whole = _has_manifest(root / str(name))
            self.lease.require_newest(root)
            if not is_whole:
                say_discarding(name)
                (root / DISCARDED / str(name)).touch()
                (root / str(name)).abort_uploads()
            (root / UNFINISHED / str(name)).unlink()

    def _sweep(self, root: RemotePath) -> list[CheckpointName]:
        """Remove older leases, and what is discarded. Return the names that are marked so."""
        discarded, present = checkpoints_in(root / DISCARDED), checkpoints_in(root)
        for name in discarded:
            if name in present:
                (root / str(name)).remove_tree()
        for generation in leases_in(root):
            if generation < self.lease.generation:
                lease_path(root, generation).remove_tree()
        return discarded


def _has_manifest(checkpoint: RemotePath) -> bool:
    """Return whether it has a whole one: a driver for real files can be killed halfway through."""
    try:
        Manifest.read(checkpoint)
    except CorruptCheckpoint:
        return False
    return True


class BucketLease(CheckpointLease):
    """An exclusive lease on a store with no rename and no conditional write, held by rank 0.

    It needs listings that show every finished write. Each candidate writes its record before it looks for
    others, so of two at least one sees the other and withdraws. Only a heartbeat shows that a holder lives.
    """

    def __init__(self, root: RemotePath, attempt: AttemptInfo) -> None:
        self._root = root
        while not self._try_to_acquire(attempt):
            time.sleep(random.SystemRandom().uniform(0, _LONGEST_BACKOFF))
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="torchrelay-heartbeat", daemon=True)
        self._thread.start()

    def require_newest(self, root: RemotePath | None = None) -> None:
        """Raise Superseded after a takeover. `root` is for a caller that wants no retries."""
        root = root or self._root
        record = lease_path(root, self.generation) / self._candidate.record.name
        if leases_in(root)[:1] != [self.generation] or not record.exists():
            raise superseded(root)

    def release(self) -> None:
        self._released.set()
        self._thread.join(_SECONDS_TO_RELEASE)  # An outage does not hold up the exit.

    def _try_to_acquire(self, attempt: AttemptInfo) -> bool:
        """Return False if someone else tried meanwhile."""
        root, holder = self._root, None
        used = [name.generation for each in (root, root / DISCARDED) for name in checkpoints_in(each)]
        leases = leases_in(root)
        for other in LeaseCandidate.all_for(lease_path(root, leases[0])) if leases else []:
            if holder := LeaseRecord.read(other.record):
                require_vacant(attempt, holder, root, other.is_alive)
            if not other.record.exists():  # Withdrawn, so it is about to try again.
                return False
        self.generation = 1 + max([0, *leases, *used])
        lease, record = lease_path(root, self.generation), LeaseRecord.following(holder, attempt)
        self._candidate, self.run = LeaseCandidate(lease / f"{_RECORD}{secrets.token_hex(8)}"), record.run
        self._candidate.heartbeat.touch()  # First, or a competitor would take it for a released one.
        self._candidate.record.write_bytes(record.encode())
        records = [each.record for each in LeaseCandidate.all_for(lease)]
        if records == [self._candidate.record] and leases_in(root)[:1] == [self.generation]:
            return True
        self._candidate.record.unlink()
        self._candidate.heartbeat.unlink()
        if not records and not leases_in(root):
            raise OSError("the store's listings do not show what has been written")
        return False

    def _beat(self) -> None:
        record, heartbeat = self._candidate.record.without_retries, self._candidate.heartbeat.without_retries
        for count in itertools.count():
            if self._released.wait(HEARTBEAT_SECONDS):
                break
            with suppress(OSError):
                if not record.exists():  # A beat would bring the removed lease back.
                    break
                heartbeat.write_bytes(b"%d" % count)
        with suppress(OSError):
            heartbeat.unlink()


class LeaseCandidate:
    """One attempt's two objects in a lease: its record, and a heartbeat for as long as it holds that."""

    def __init__(self, record: RemotePath) -> None:
        self.record = record
        self.heartbeat = record.with_name(record.name.replace(_RECORD, _HEARTBEAT))

    @classmethod
    def all_for(cls, lease: RemotePath) -> list[LeaseCandidate]:
        return [cls(each) for each in lease.iterdir() if each.name.startswith(_RECORD)]

    def is_alive(self) -> bool:
        """Watch the heartbeat. It counts looks and not time, so that an outage is not taken for death."""
        try:
            last = self.heartbeat.read_bytes()
            say(f"waiting up to {DEAD_AFTER_SECONDS:g} s to see if {self.record.parent.parent} is in use")
            for _ in range(round(DEAD_AFTER_SECONDS / _POLL_SECONDS)):
                time.sleep(_POLL_SECONDS)
                if self.heartbeat.read_bytes() != last:
                    return True
        except FileNotFoundError:
            pass
        return False
