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

import os
from contextlib import suppress
from dataclasses import replace
from typing import Sequence

from torchrelay.protocol.checkpoints import (
    DISCARDED,
    MANIFEST_FILE,
    UNFINISHED,
    CheckpointInfo,
    CheckpointName,
    Damaged,
    Manifest,
    checkpoints_in,
    list_checkpoints,
)
from torchrelay.protocol.launch import DURABLE_VARIABLE
from torchrelay.train.errors import FolderRefused
from torchrelay.train.runtime.environment import AttemptInfo
from torchrelay.train.storage.bucket_lease import BucketLease
from torchrelay.train.storage.lease import lease_path, leases_in, say_discarding
from torchrelay.train.storage.remote import Remote, RemotePath
from torchrelay.train.storage.store import CheckpointStore


class BucketStore(CheckpointStore):
    root: RemotePath
    lease: BucketLease
    how_to_share = "give every rank the same URL and the same endpoint"

    def __init__(self, url: str) -> None:
        self.root = RemotePath(Remote(url))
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

    def draft(self, name: CheckpointName) -> RemotePath:
        return self.destination(name)

    def destination(self, name: CheckpointName) -> RemotePath:
        return self.root / str(name)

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
    except Damaged:
        return False
    return True
