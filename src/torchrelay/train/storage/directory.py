"""Checkpoints in a directory, and the exclusive, fenced lease that rank 0 holds on it.

A checkpoint is committed by a rename out of the lease's work directory, and pruned by a rename into it.
Whoever takes over removes that directory before it loads. So an older attempt that still runs cannot do
either, however long it pauses between looking and acting.

The new lease is published before that removal. An NFS client's handle follows a directory that is renamed, so
until the removal is through, only the sight of the new lease stops an older attempt there.

On the holder's own machine a file lock tells at once whether it lives. Locks may not reach other machines,
which go by a heartbeat. Its age is measured by the file system's clock, so the machines' need not agree.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import secrets
import shutil
import socket
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Sequence

from torchrelay.protocol.checkpoints import (
    MANIFEST_FILE,
    RECORD_FILE,
    REPLACED,
    CheckpointInfo,
    CheckpointName,
    Manifest,
    checkpoints_in,
    list_checkpoints,
)
from torchrelay.protocol.launch import DURABLE_VARIABLE
from torchrelay.train.errors import FolderRefused
from torchrelay.train.runtime.config import AttemptInfo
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
    work_path,
)

_MOUNTS = Path("/proc/self/mounts")
_SPARE_ROOM = 1.05  # Files take whole blocks, and a checkpoint may grow a little.

HEARTBEAT_SECONDS = 1.0
_SECONDS_TO_DIE = 1.0  # A killed process keeps its locks until its memory is freed.
_RECORD, _HEARTBEAT = "holder.json", "pulse"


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
        mounts = os.environ.get(DURABLE_VARIABLE)
        if mounts is None:
            return
        real = self.root.resolve()
        volumes = [Path(mount).resolve() for mount in mounts.split(os.pathsep) if mount]
        if not any(volume == real or volume in real.parents for volume in volumes):
            choice = f"use a directory under {' or '.join(map(str, volumes))}, or " if volumes else ""
            raise FolderRefused(
                f"checkpoints in {real} would die with the pod: {choice}mount a volume with --data PVC:/path"
            )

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


class DirectoryLease(CheckpointLease):
    def __init__(self, root: Path, attempt: AttemptInfo) -> None:
        self._root = root
        root.mkdir(parents=True, exist_ok=True)
        while not self._try_to_acquire(attempt):
            pass
        for generation in leases_in(root):
            if generation < self.generation:
                _revoke(root, generation)
                shutil.rmtree(lease_path(root, generation), ignore_errors=True)

    def require_newest(self) -> None:
        """Raise Superseded after a takeover. It goes by listings, since NFS caches look-ups."""
        work = work_path(self._root, self.generation)
        with suppress(FileNotFoundError):
            if leases_in(self._root)[:1] == [self.generation] and work in work.parent.iterdir():
                return
        raise superseded(self._root)

    def release(self) -> None:
        self._heartbeat.stop(lease_path(self._root, self.generation))

    def _try_to_acquire(self, attempt: AttemptInfo) -> bool:
        """Return False if someone else took the lease meanwhile."""
        root, holder = self._root, None
        # In this order, a competitor that comes in between ends up with the number that we then fail to get.
        saved_by = [name.generation for name in checkpoints_in(root)]
        leases = leases_in(root)
        if leases and (holder := LeaseRecord.read((last := lease_path(root, leases[0])) / _RECORD)):
            require_vacant(attempt, holder, root, partial(_is_alive, holder, last))
        self.generation = 1 + max([0, *leases, *saved_by])
        record = LeaseRecord.following(holder, attempt)
        self.run = record.run
        try:
            return self._publish(record)
        except OSError as error:
            if not leases or error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        _revoke(root, leases[0])  # Its half-written checkpoint may be what fills the disk.
        return self._publish(record)

    def _publish(self, record: LeaseRecord) -> bool:
        root = self._root
        draft = root / f".claim-draft-{secrets.token_hex(8)}"
        try:
            (draft / work_path(root, self.generation).name).mkdir(parents=True)
            self._heartbeat = Heartbeat(draft, record)
            try:
                draft.rename(lease_path(root, self.generation))
            except OSError as error:
                self._heartbeat.stop(draft)
                if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
                    return False
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        if leases_in(root)[0] > self.generation:
            self.release()
            return False
        return True


class Heartbeat:
    """Shows that this process lives, in a lease that is about to be published."""

    def __init__(self, lease: Path, record: LeaseRecord) -> None:
        self._file = (lease / _HEARTBEAT).open("wb")
        scope = ""
        with suppress(OSError):
            # Unlike flock's, this lock is not passed to loader workers, which can outlive a killed rank.
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            scope = _lock_scope(lease)
        (lease / _RECORD).write_bytes(record._replace(lock_scope=scope).encode())
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="torchrelay-heartbeat", daemon=True)
        self._thread.start()

    def stop(self, lease: Path) -> None:
        self._stopped.set()
        self._thread.join(HEARTBEAT_SECONDS)
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            (lease / _HEARTBEAT).unlink()

    def _beat(self) -> None:
        while not self._stopped.wait(HEARTBEAT_SECONDS):
            with suppress(OSError, ValueError):
                os.utime(self._file.fileno())


def _is_alive(holder: LeaseRecord, lease: Path) -> bool:
    try:
        if holder.lock_scope == _lock_scope(lease):
            return _stays_locked(lease / _HEARTBEAT)
        return _beats(lease / _HEARTBEAT)
    except FileNotFoundError:
        return False


def _lock_scope(lease: Path) -> str:
    try:
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        kernel = socket.gethostname()
    return f"{kernel}/{lease.stat().st_dev}"


def _stays_locked(heartbeat: Path) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while time.monotonic() < deadline:
        with heartbeat.open("rb") as file, suppress(BlockingIOError, PermissionError):
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return False
        time.sleep(0.01)
    return True


def _beats(heartbeat: Path) -> bool:
    last = _modified_at(heartbeat)
    with tempfile.TemporaryFile(dir=heartbeat.parent.parent) as probe:
        age = max(0.0, os.fstat(probe.fileno()).st_mtime - last)
    deadline = time.monotonic() + DEAD_AFTER_SECONDS - age
    while time.monotonic() < deadline:
        time.sleep(HEARTBEAT_SECONDS / 10)
        if _modified_at(heartbeat) != last:
            return True
    return False


def _modified_at(path: Path) -> float:
    with path.open("rb") as file:  # NFS answers a bare stat from its cache, and an open from the server.
        return os.fstat(file.fileno()).st_mtime


def _revoke(root: Path, generation: int) -> None:
    work = work_path(root, generation)
    revoked = work.with_name("revoked")
    # The rename keeps a half-deleted checkpoint from being committed.
    with suppress(FileNotFoundError):
        work.rename(revoked)
        for unfinished in checkpoints_in(revoked):
            say_discarding(unfinished)
    shutil.rmtree(revoked, ignore_errors=True)
