"""Checkpoints in a directory. They come and go by renames through the lease's work directory."""

from __future__ import annotations

import errno
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Sequence

from torchrelay.protocol.checkpoints import (
    MANIFEST_FILE,
    RECORD_FILE,
    REPLACED,
    CheckpointInfo,
    CheckpointName,
    Manifest,
    list_checkpoints,
)
from torchrelay.train.errors import FolderRefused
from torchrelay.train.runtime.environment import AttemptInfo, require_durable
from torchrelay.train.storage.directory_lease import DirectoryLease
from torchrelay.train.storage.lease import work_path
from torchrelay.train.storage.store import CheckpointStore

_MOUNTS = Path("/proc/self/mounts")
_SPARE_ROOM = 1.05  # Files take whole blocks, and a checkpoint may grow a little.


class DirectoryStore(CheckpointStore):
    """A directory in a Session's layout."""

    root: Path
    how_to_share = "use a volume that all pods share, mounted with --data PVC:/path"

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listed: list[CheckpointInfo] = []

    def connect(self) -> None:
        pass

    def require_durable(self) -> None:
        require_durable(self.root)

    def checkpoints(self) -> list[CheckpointInfo]:
        self._listed = list_checkpoints(self.root, self._listed)
        return [each for each in self._listed if self._has_layout_of(each)]

    def draft(self, name: CheckpointName) -> Path:
        return work_path(self.root, name.generation) / self.destination(name).name

    def destination(self, name: CheckpointName) -> Path:
        return self.root / str(name)

    def acquire(self, attempt: AttemptInfo) -> None:
        try:
            self.lease = DirectoryLease(self.root, attempt)
        except OSError as error:
            url = _url_of_mounted_bucket(self.root)
            if url and error.errno not in (errno.EACCES, errno.EROFS):
                raise FolderRefused(
                    f"{self.root} is a mounted bucket, which cannot rename a directory ({error.strerror}), "
                    f"and so cannot commit a checkpoint: use the URL {url} instead"
                ) from error
            raise

    def begin(self, name: CheckpointName) -> None:
        self.lease.require_newest()
        self.draft(name).mkdir()  # Never its parents: they are gone after a takeover.

    def commit(self, name: CheckpointName, manifest: Manifest) -> None:
        (self.draft(name) / MANIFEST_FILE).write_bytes(manifest.encode())
        _sync(self.draft(name) / MANIFEST_FILE)
        self.lease.require_newest()
        self._publish(name)

    def abandon(self, name: CheckpointName) -> None:
        shutil.rmtree(self.draft(name), ignore_errors=True)
        self.lease.require_newest()

    def remove(self, checkpoints: Sequence[CheckpointInfo]) -> None:
        self.lease.require_newest()
        for each in checkpoints:
            pruned = work_path(self.root, self.lease.generation) / f"pruned-{each.path.name}"
            try:
                each.path.rename(pruned)
            except OSError:
                self.lease.require_newest()
                raise
            shutil.rmtree(pruned, ignore_errors=True)

    def has_room_for(self, size: int) -> bool:
        usage = shutil.disk_usage(self.root)
        return not usage.total or usage.free >= size * _SPARE_ROOM  # Some file systems report no size.

    def _has_layout_of(self, checkpoint: CheckpointInfo) -> bool:
        return bool(checkpoint.name.generation)

    def _publish(self, name: CheckpointName) -> None:
        _sync(self.draft(name))
        self.draft(name).rename(self.destination(name))
        _sync(self.root)


class FrameworkDirectoryStore(DirectoryStore):
    """The callbacks' layout, in which a checkpoint has the name that its framework expects."""

    def destination(self, name: CheckpointName) -> Path:
        return self.root / f"checkpoint-{name.step}"

    def commit(self, name: CheckpointName, manifest: Manifest) -> None:
        draft, destination = self.draft(name), self.destination(name)
        serial = 1 + max((each.name.serial for each in self.checkpoints()), default=0)
        record = {"serial": serial, "notes": manifest.notes, "manifest": manifest.to_json()}
        (draft / RECORD_FILE).write_text(json.dumps(record))
        for path in draft.rglob("*"):
            _sync(path)
        self.lease.require_newest()  # After the writes: a framework makes a removed work directory again.
        if destination.exists():  # It may be the only one, so it stays in sight until the new one is there.
            destination.rename(destination.with_name(f"{REPLACED}{serial}-{destination.name}"))
        self._publish(name)

    def _has_layout_of(self, checkpoint: CheckpointInfo) -> bool:
        return not checkpoint.name.generation and checkpoint.path.is_dir()


def _sync(path: Path) -> None:
    """Make a file, or a directory's entries, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not path.is_dir() and error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _url_of_mounted_bucket(path: Path) -> str:
    """Return the URL of a path that gcsfuse or Mountpoint serves, and otherwise an empty string."""
    path = path.resolve()
    mounts = {}
    with suppress(OSError):
        for line in _MOUNTS.read_text(errors="replace").splitlines():
            source, point, kind = line.split()[:3]
            mounts[Path(point.replace(r"\040", " "))] = (source, kind)
    top = next((each for each in (path, *path.parents) if each in mounts), path)
    source, kind = mounts.get(top, ("", ""))
    below = "/".join(path.relative_to(top).parts)
    if kind == "fuse.gcsfuse":
        return f"gs://{below}" if source == "gcsfuse" else f"gs://{source}/{below}"
    return f"s3://BUCKET/{below}" if source == "mountpoint-s3" else ""  # Mountpoint does not name it.
