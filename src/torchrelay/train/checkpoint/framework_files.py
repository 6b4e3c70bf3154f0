"""Checkpoints that a framework writes and reads itself, as files. Nothing here imports a framework.

Frameworks use local files, so a checkpoint behind a URL passes through a temporary directory.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator

import torch

from torchrelay.protocol.checkpoints import (
    BLOCK_BYTES,
    RECORD_FILE,
    CheckpointInfo,
    CorruptCheckpoint,
    Manifest,
    NewerFormat,
    Origin,
    checkpoints_in,
    fingerprint,
    read_record,
    verify,
)
from torchrelay.train.checkpoint.divergence import NonFiniteCheck
from torchrelay.train.checkpoint.manager import CheckpointManager, ResumeOptions, choose_checkpoints
from torchrelay.train.errors import FolderRefused, SessionError
from torchrelay.train.runtime.config import this_attempt
from torchrelay.train.runtime.ranks import RankGroup
from torchrelay.train.runtime.reporting import phase, report_save_failure, report_saved, say_on_rank0
from torchrelay.train.runtime.save_coordinator import save_requested, saved
from torchrelay.train.snapshots.frameworks import FrameworkSnapshots, files_in
from torchrelay.train.snapshots.placement import assign_files
from torchrelay.train.storage.directory import FrameworkDirectoryStore
from torchrelay.train.storage.factory import store_at
from torchrelay.train.storage.remote import Location, RemotePath, redacted

Write = Callable[[Path], None]
"""Run by every rank, on one path, which ends in `checkpoint-STEP`. Its errors are not shared with the other
ranks, which may be waiting in the framework's own barrier."""

_offered: dict[Path, Location] = {}
"""What `last` has returned in this process, and the checkpoint that each stands for."""


class FrameworkCheckpoints:
    """A callback's use of the `CheckpointManager`.

    `is_finished` judges a checkpoint that the framework wrote without the callback, and that has no record.
    """

    manager: CheckpointManager
    snapshots: FrameworkSnapshots
    """Both exist inside `opened`."""

    def __init__(
        self,
        location: str | os.PathLike[str] | None,
        is_finished: Callable[[Path], bool],
        options: ResumeOptions,
    ) -> None:
        self.store = store_at(location, FrameworkDirectoryStore)
        self._is_finished, self._options = is_finished, options
        self.notes: dict[str, Any] = {}
        """The notes of the checkpoint that was loaded."""
        self.divergence: NonFiniteCheck | None = None
        """If it is set, `save` runs it first."""
        self._is_from_snapshot = False

    def last(self) -> Path | None:
        """Return a local path of the checkpoint that `load` is likely to choose. Any process may ask."""
        attempt = this_attempt()
        origin = Origin(attempt.name, attempt.run, "", "")
        self.store.connect()
        try:
            with phase("load"):
                try:
                    found = choose_checkpoints(self.store, self._options, origin, self._accepts)[1].candidates
                except FolderRefused:  # To read another job's is harmless, and `load` refuses to train on it.
                    found = [each for each in self.store.checkpoints() if self._accepts(each)]
                for each in found:
                    try:
                        path = _local_path(each)
                    except CorruptCheckpoint as damage:
                        say_on_rank0(f"skipping the damaged checkpoint {each.path}: {damage}")
                        continue
                    _offered[path] = each.path
                    return path
        except NewerFormat as error:
            raise FolderRefused(str(error)) from None
        except OSError as error:
            raise FolderRefused(f"cannot fetch a checkpoint from {self.store.root}: {error}") from error
        if found:
            raise FolderRefused(
                f"every checkpoint in {self.store.root} is damaged: use --fresh to start over"
            )
        return None

    @contextmanager
    def opened(self, device: torch.device | None, snapshot_budget: float | None) -> Iterator[None]:
        """Hold the lease for the block. It is a collective."""
        self.manager = manager = CheckpointManager(self.store, self._options, self._accepts)
        self._copy: Path | None = None
        ranks = RankGroup(device)
        with closing(ranks), closing(manager), ExitStack() as stack:
            with manager.failing_together():
                manager.open(ranks)
            self.snapshots = FrameworkSnapshots(ranks, snapshot_budget)
            stack.push(lambda kind, *_: self.snapshots.close(is_saved=kind is None))
            yield
            if self._copy:  # After every rank has loaded, and before any can fetch again.
                ranks.run_on_rank0(lambda: None)
                ranks.run_on_all(partial(shutil.rmtree, self._copy.parent, ignore_errors=True))
            ranks.exit_barrier()

    def load(self, requested: str | os.PathLike[str] | None = None) -> Path | None:
        """Return a local path of the checkpoint to resume from. It is a collective.

        `requested` is the directory that the script gave its framework. Unless `last` found it here, it
        counts as `resume_from`, so a restart does not go back to it.
        """
        manager, options = self.manager, self._options
        if requested and not (options.fresh or options.resume_from or self.has_offered(Path(requested))):
            source = _offered.get(Path(requested)) or Path(requested).absolute()
            manager.options = replace(options, resume_from=str(source))
        with manager.failing_together():
            resumed = manager.load(self._check, self.snapshots)
        if resumed is None:
            return None
        self._is_from_snapshot = bool(self.snapshots.unpacked)
        if self._is_from_snapshot:
            self.notes = dict(resumed.manifest.notes)
            return self.snapshots.unpacked
        path = _local_path(resumed)
        self._copy = None if path == resumed.path else path
        self.notes = dict(read_record(path).get("notes", {}))
        return path

    def has_offered(self, path: Path) -> bool:
        """Return whether `last` found this checkpoint here."""
        return path in _offered and str(_offered[path].parent) == str(self.store.root)

    def save(
        self, step: int, write: Write, notes: dict[str, Any], best: Callable[[], str | None] = lambda: None
    ) -> str:
        """Commit what `write` writes, and prune. It is a collective, and returns the path or URL."""
        with self.manager.failing_together():
            if self.divergence:
                self.divergence.require_finite(step, self.manager.ranks)
            return self.manager.save(step, _FilesPayload(step, write, notes), lambda: Path(best() or "").name)

    def snapshot(self, step: int, write: Write, notes: dict[str, Any]) -> None:
        """Keep what `write` writes in memory. It is a collective, for when `snapshots.is_due`."""
        content = Manifest(position={"step": step}, notes=notes)
        self.snapshots.take(self.manager.describe_snapshot(step, step, content), write)

    def report_resumed(self, step: int, place: str) -> None:
        """After a resume, report the checkpoint in storage. A request to stop may end in SystemExit."""
        if not self._is_from_snapshot:
            save_requested()  # Nothing has moved, so a request needs no new checkpoint.
            saved(step, place)
        elif self.manager.last_location:
            report_saved(self.manager.last_step, redacted(place))

    def committed_path(self, draft: Path) -> str | None:
        """Return where this machine can read a draft once it is committed, if anywhere."""
        return str(self.store.root / draft.name) if isinstance(self.store.root, Path) else None

    def _accepts(self, checkpoint: CheckpointInfo) -> bool:
        if checkpoint.has_record:
            return not checkpoint.manifest.objects
        return isinstance(checkpoint.path, Path) and self._is_finished(checkpoint.path)

    def _check(self, checkpoint: CheckpointInfo) -> None:
        _local_path(checkpoint)
        if isinstance(checkpoint.path, Path):
            self.manager.verify_share(checkpoint)


class _FilesPayload:
    """The payload of a framework's checkpoint."""

    def __init__(self, step: int, write: Write, notes: dict[str, Any]) -> None:
        self._step, self._write, self._notes = step, write, notes

    def write(self, ranks: RankGroup, draft: Location) -> Manifest:
        if isinstance(draft, Path):
            return self._write_and_describe(ranks, draft, None)
        # One path for all ranks, as sharded strategies use rank 0's, and another for every attempt.
        home = _temporary_directory(draft.parent)
        local = home / draft.name / f"checkpoint-{self._step}"
        local.mkdir(parents=True, exist_ok=True)
        drafts = checkpoints_in(home)
        for name in drafts[[str(each) for each in drafts].index(draft.name) + 1 :]:  # Of killed ranks.
            shutil.rmtree(home / str(name), ignore_errors=True)
        try:
            return self._write_and_describe(ranks, local, draft)
        finally:
            shutil.rmtree(local.parent, ignore_errors=True)

    def _write_and_describe(self, ranks: RankGroup, local: Path, bucket: RemotePath | None) -> Manifest:
        def describe() -> dict[str, str]:
            if bucket:
                for file in share:
                    (bucket / file).copy_from(local / file)
            return {file: fingerprint(local / file) for file in share}

        def merge(shares: list[dict[str, str]]) -> Manifest:
            files = {file: value for each in shares for file, value in each.items()}
            return Manifest(position={"step": self._step}, files=files, notes=self._notes)

        if ranks.size == 1:  # No peer waits in a barrier, so a full volume can be pruned and retried.
            ranks.run_on_all(lambda: self._write(local))
        else:
            try:
                self._write(local)
            except Exception as error:
                report_save_failure(self._step, " ".join(str(error).split()))
                # The other ranks do not have it, so it must not pass for an error that they share.
                raise RuntimeError(str(error)) if isinstance(error, SessionError) else error from None
        record = json.dumps({"notes": self._notes})
        ranks.run_on_rank0(lambda: bucket and (local / RECORD_FILE).write_text(record))
        share = ranks.scatter(lambda: files_in(local), assign_files)
        return ranks.gather_and_broadcast(describe, merge)


def _local_path(checkpoint: CheckpointInfo) -> Path:
    """Return a checkpoint's own path after checking its sizes, or a verified copy if it is behind a URL."""
    if checkpoint.damage:
        raise CorruptCheckpoint(checkpoint.damage)
    if not isinstance(checkpoint.path, Path):
        with (_temporary_directory(checkpoint.path.parent) / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return _download(checkpoint.path, checkpoint.manifest)
    for file, size in checkpoint.manifest.sizes.items():
        try:
            if (checkpoint.path / file).stat().st_size != size:
                raise CorruptCheckpoint(f"{file} has changed its size")
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{file} is missing") from None
    return checkpoint.path


def _download(source: RemotePath, manifest: Manifest) -> Path:
    """Download and verify a checkpoint, and return the copy, which the ranks of one machine share."""
    copy = _temporary_directory(source.parent) / "copies" / source.name
    receipt = copy.with_name("fetched")
    if copy.is_dir() and receipt.exists() and receipt.read_bytes() == manifest.encode():
        return copy
    shutil.rmtree(copy.parent, ignore_errors=True)
    for file, expected in manifest.files.items():
        if copy not in Path(os.path.normpath(copy / file)).parents:
            raise CorruptCheckpoint(f"{file} lies outside it")
        (copy / file).parent.mkdir(parents=True, exist_ok=True)
        try:
            with (source / file).open("rb") as remote, (copy / file).open("wb") as local:
                shutil.copyfileobj(remote, local, BLOCK_BYTES)
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{file} is missing") from None
        verify(copy, file, expected)
    receipt.write_bytes(manifest.encode())
    return copy


def _temporary_directory(root: RemotePath) -> Path:
    """Return the local directory for a URL. It is this user's alone, since checkpoints hold pickles."""
    key = hashlib.sha256(f"{os.getuid()} {root}".encode()).hexdigest()[:16]
    directory = Path(tempfile.gettempdir(), f"torchrelay-{key}")
    directory.mkdir(mode=0o700, exist_ok=True)
    if directory.lstat().st_uid != os.getuid():
        raise FolderRefused(f"{directory} is another user's: set TMPDIR to a directory of your own")
    return directory
