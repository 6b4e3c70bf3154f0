"""`CheckpointManager`: the one load, save, commit and prune, for a Session and for both callbacks.

A run starts from its own checkpoint, an earlier job's of that name, one that it is given, or none.
"""

from __future__ import annotations

import os
import posixpath
import secrets
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Callable, Iterator, NamedTuple, Protocol

from torchrelay.protocol.checkpoints import (
    CheckpointInfo,
    CheckpointName,
    CorruptCheckpoint,
    Manifest,
    NewerFormat,
    Origin,
    list_checkpoints,
    prunable,
    read_checkpoint,
    resume_candidates,
    verify,
)
from torchrelay.protocol.variables import FRESH_VARIABLE, KEEP_EVERY_VARIABLE, RESUME_FROM_VARIABLE
from torchrelay.train.errors import CheckpointFailed, FolderRefused, SessionError, StorageFull
from torchrelay.train.runtime.config import arguments_digest, positive, this_attempt
from torchrelay.train.runtime.ranks import RankGroup
from torchrelay.train.runtime.reporting import report_save_failure, say_on_rank0
from torchrelay.train.storage.factory import store_at
from torchrelay.train.storage.remote import Location, redacted
from torchrelay.train.storage.store import CheckpointStore, work_path

_SECONDS_TO_APPEAR = 3.0  # A network file system may show another machine's file late.

Accepts = Callable[[CheckpointInfo], bool]


@dataclass(frozen=True)
class ResumeOptions:
    """Where a run starts and what it keeps. The first two apply until it has a checkpoint of its own."""

    fresh: bool = False
    resume_from: str = ""
    """A step, a job's name, or a path or URL: of one checkpoint, or of a directory of them."""
    keep: int | None = None
    """None keeps all."""
    keep_every: int | None = None

    @classmethod
    def of(
        cls,
        *,
        fresh: bool = False,
        resume_from: int | str | os.PathLike[str] | None = None,
        keep: int | None = None,
        keep_every: int | None = None,
    ) -> ResumeOptions:
        """Check a script's arguments. The job's flags, which come as variables, override them."""
        if not isinstance(fresh, bool):
            raise TypeError(f"fresh={fresh!r} is not True or False")
        if isinstance(resume_from, os.PathLike):
            resume_from = os.path.join(os.curdir, resume_from)  # noqa: PTH118
        if isinstance(resume_from, bool) or not isinstance(resume_from, (int, str, type(None))):
            raise TypeError(f"resume_from={resume_from!r} is not a step, a path, a URL or a job's name")
        source = "" if resume_from is None else str(resume_from)
        if os.environ.get(FRESH_VARIABLE) or os.environ.get(RESUME_FROM_VARIABLE):
            fresh = os.environ.get(FRESH_VARIABLE, "").lower() not in ("", "0", "false")
            source = os.environ.get(RESUME_FROM_VARIABLE, "")
        if fresh and source:
            raise ValueError("fresh and resume_from exclude each other: give one of them")
        if every := os.environ.get(KEEP_EVERY_VARIABLE):
            keep_every = positive(KEEP_EVERY_VARIABLE, int(every) if every.isdecimal() else every)
        return cls(
            fresh,
            source,
            None if keep is None else positive("keep", keep),
            None if keep_every is None else positive("keep_every", keep_every),
        )


class ResumeSelection(NamedTuple):
    candidates: list[CheckpointInfo]
    """Best first. With none, the training starts anew."""
    continues: bool = False
    """Whether the run takes over their lineage, and so may prune them."""
    passed_over: bool = False
    """Whether it starts anew beside other checkpoints."""


class Payload(Protocol):
    """The content of one checkpoint: a Session's tensors, or a framework's files."""

    def write(self, ranks: RankGroup, draft: Location) -> Manifest:
        """Write it, as a collective that may be repeated. On rank 0, return what describes the content."""


class Tier(Protocol):
    """A place for checkpoints that is faster than storage, and less durable."""

    def find(self, is_wanted: Accepts) -> CheckpointInfo | None:
        """Return the newest wanted checkpoint that is whole on all ranks, as a collective."""


class CheckpointManager:
    """The checkpoints of one training. Each public method but `close` is a collective.

    `accepts` tells the caller's kind of checkpoint from others in the same place, which are left alone.
    """

    ranks: RankGroup

    def __init__(self, store: CheckpointStore, options: ResumeOptions, accepts: Accepts) -> None:
        self.store, self.options, self._accepts = store, options, accepts
        self.resumed: CheckpointInfo | None = None
        self.last_location = ""
        """The path or URL of the checkpoint that was last loaded or saved."""
        self._attempt = this_attempt()
        self._holds_lease = False
        self._serial = self.last_step = self._last_size = 0
        self._last_is_milestone = False
        self._damaged: list[CheckpointName] = []
        self._best: tuple[str, ...] = ()

    def open(self, ranks: RankGroup) -> None:
        """Take the lease, and check that every rank can write to the same directory or bucket as rank 0."""
        self.ranks = ranks
        self._generation, run, arguments, proof = ranks.gather_and_broadcast(self._connect, self._acquire)
        self._origin = Origin(self._attempt.name, run, secrets.token_hex(8), arguments)
        ranks.run_on_all(lambda: self._require_shared_storage(proof))

    def close(self) -> None:
        if self._holds_lease:
            self._holds_lease = False
            self.store.lease.release()

    def load(
        self, check: Callable[[CheckpointInfo], None] | None = None, memory: Tier | None = None
    ) -> CheckpointInfo | None:
        """Choose and log the best undamaged checkpoint. Return None if the training starts from scratch.

        Every rank runs `check`, which raises CorruptCheckpoint. By default they divide the checksums. A
        snapshot in `memory` comes first, if it is this run's and newer than all that the run has stored.
        """
        selection = self._select()
        if snapshot := memory and memory.find(lambda each: self._is_newer(each, selection.candidates)):
            if stored := next((each for each in selection.candidates if not each.damage), None):
                self._continue_from(stored, selection)
            self.resumed, self._origin = snapshot, replace(self._origin, lineage=snapshot.lineage)
            say_on_rank0(f"resuming from step {snapshot.step}: {snapshot.path}")
            return snapshot
        for candidate in selection.candidates:
            if damage := candidate.damage or self._damage_of(candidate, check or self.verify_share):
                say_on_rank0(f"skipping the damaged checkpoint {candidate.path}: {damage}")
                self._damaged += [candidate.name] if selection.continues else []
                continue
            self.resumed = candidate
            self._continue_from(candidate, selection)
            job = candidate.job_name if candidate.manifest.origin else candidate.manifest.job
            saved_by = f", saved by job {job}" if job else ""
            say_on_rank0(f"resuming from step {candidate.step}: {candidate.path}{saved_by}")
            return candidate
        if selection.candidates:
            root = selection.candidates[0].path.parent
            raise FolderRefused(f"every checkpoint in {root} is damaged: use --fresh to start over")
        if selection.passed_over:
            say_on_rank0(f"starting anew; the checkpoints in {self.store.root} stay")
        return None

    def describe_snapshot(self, serial: int, step: int, content: Manifest) -> CheckpointInfo:
        """Return the name and manifest of a snapshot that this attempt takes. It is no collective."""
        notes = {**content.notes, "root": str(self.store.root)}
        attempt, size = self._attempt.number, self.ranks.size
        manifest = replace(content, origin=self._origin, attempt=attempt, world_size=size, notes=notes)
        return CheckpointInfo(
            "a snapshot in memory", CheckpointName(self._generation, serial, step), manifest
        )

    def verify_share(self, checkpoint: CheckpointInfo) -> None:
        """Check this rank's share of a checkpoint's files."""
        for file, expected in sorted(checkpoint.manifest.files.items())[self.ranks.rank :: self.ranks.size]:
            verify(checkpoint.path, file, expected)

    @property
    def is_new_run(self) -> bool:
        """Whether another job, or an earlier one of this name, saved the checkpoint that was loaded."""
        if self.resumed is None:
            return False
        manifest = self.resumed.manifest
        return (manifest.origin.run if manifest.origin else manifest.job) != self._origin.run

    @property
    def has_new_arguments(self) -> bool:
        """Whether the checkpoint that was loaded is of another run, whose script had other arguments."""
        origin = self.resumed.manifest.origin if self.resumed else None
        return bool(origin and self.is_new_run and origin.arguments != self._origin.arguments)

    def refuse_idle_rerun(self, *, has_changes: bool = False) -> None:
        """Raise if arguments or settings have changed. Call it when nothing was left to train."""
        if self.has_new_arguments or has_changes:
            raise FolderRefused(
                f"{self.last_location} has finished its training with other arguments, so these would "
                "train nothing: use --fresh to start anew, or ask for more steps"
            )

    def is_milestone(self, step: int) -> bool:
        """Return whether `keep_every` wants a save at `step`: the first at or past each multiple."""
        every = self.options.keep_every
        return bool(every and step // every > self.last_step // every)

    def save(self, step: int, payload: Payload, best: Callable[[], str | None] = lambda: None) -> str:
        """Write, commit and prune. Return the checkpoint's path or URL, once it is committed.

        `best` is asked after the write, for the name of a checkpoint that must not be pruned.
        """
        is_milestone = self.is_milestone(step) or (step == self.last_step and self._last_is_milestone)

        def commit(name: CheckpointName, content: Manifest) -> None:
            stamp = {"origin": self._origin, "saved_at": time.time(), "is_milestone": is_milestone}
            attempt, size = self._attempt, self.ranks.size
            manifest = replace(content, job=attempt.job, attempt=attempt.number, world_size=size, **stamp)  # type: ignore[arg-type]
            self.store.commit(name, manifest)
            self._last_size, self._best = sum(manifest.sizes.values()), (best() or "",)
            self._prune()

        self._best = (*self._best, best() or "")
        while True:
            self._serial += 1
            name = CheckpointName(self._generation, self._serial, step)
            try:
                self._write(name, payload, commit)
                break
            except CheckpointFailed as error:
                self.ranks.run_on_rank0(lambda: self.store.abandon(name))  # noqa: B023
                if not (isinstance(error, StorageFull) and self.ranks.run_on_rank0(self._prune_oldest)):
                    report_save_failure(step, str(error))
                    raise CheckpointFailed(
                        f"cannot save step {step} in {self.store.root}: {error}"
                    ) from error
        self.last_step, self._last_is_milestone = step, is_milestone
        self.last_location = str(self.store.destination(name))
        return self.last_location

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Hold rank 0 on a collective's SessionError until every rank has received it."""
        try:
            yield
        except SessionError:
            self.ranks.exit_barrier()
            raise

    def _is_newer(self, snapshot: CheckpointInfo, stored: list[CheckpointInfo]) -> bool:
        """Return whether an earlier attempt of this training took it, after the last checkpoint."""

        def is_ours(each: CheckpointInfo) -> bool:
            return bool(each.manifest.origin and each.manifest.origin.run == self._origin.run)

        def age(each: CheckpointInfo) -> tuple[int, int, int]:
            # A framework's directories have no generation in their names.
            return each.manifest.attempt, each.name.generation or generation, each.step

        generation = snapshot.name.generation
        is_here = is_ours(snapshot) and snapshot.manifest.notes["root"] == str(self.store.root)
        is_newest = all(age(each) < age(snapshot) for each in stored if is_ours(each))
        return is_here and is_newest and generation < self._generation

    def _continue_from(self, checkpoint: CheckpointInfo, selection: ResumeSelection) -> None:
        self.last_location, self.last_step, self._last_size = (
            str(checkpoint.path),
            checkpoint.step,
            checkpoint.size,
        )
        if selection.continues:
            self._origin = replace(self._origin, lineage=checkpoint.lineage)
            self._last_is_milestone = checkpoint.manifest.is_milestone

    def _connect(self) -> None:
        self.store.require_durable()
        self.store.connect()

    def _acquire(self, _: object) -> tuple[int, str, str, str]:
        proof = f"proof-{time.time_ns()}"
        try:
            self.store.acquire(self._attempt)
            self._holds_lease = True
            (work_path(self.store.root, self.store.lease.generation) / proof).touch()
        except OSError as error:
            raise FolderRefused(f"cannot keep checkpoints in {self.store.root}: {error}") from error
        return self.store.lease.generation, self.store.lease.run, arguments_digest(), proof

    def _require_shared_storage(self, proof: str) -> None:
        root, rank = self.store.root, self.ranks.rank
        path = work_path(root, self._generation) / proof
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        try:
            while not path.exists():
                if time.monotonic() > deadline:
                    raise FolderRefused(
                        f"rank {rank} does not see the {root} that rank 0 sees: {self.store.how_to_share}"
                    )
                time.sleep(0.02)
                with suppress(OSError):
                    list(root.iterdir())  # A listing makes NFS forget that a name was absent.
            path.with_name(f"{proof}-{rank}").touch()
            path.with_name(f"{proof}-{rank}").unlink()
        except OSError as error:
            raise FolderRefused(f"rank {rank} cannot write to {root}: {error.strerror or error}") from error

    def _select(self) -> ResumeSelection:
        """Have rank 0 choose, and give every rank the result."""

        def choose() -> tuple[str | None, ResumeSelection]:
            source, chosen = choose_checkpoints(self.store, self.options, self._origin, self._accepts)
            # A path behind a URL holds a connection, so only its name travels.
            names = [replace(each, path=each.path.name) for each in chosen.candidates]
            return source, chosen._replace(candidates=names)

        source, chosen = self.ranks.run_on_rank0(choose)
        store = self.store if source is None else store_at(source)
        if source is not None:
            self.ranks.run_on_all(store.connect)
        candidates = [replace(each, path=store.root / each.path) for each in chosen.candidates]
        return chosen._replace(candidates=candidates)

    def _damage_of(self, checkpoint: CheckpointInfo, check: Callable[[CheckpointInfo], None]) -> str:
        def look() -> str:
            try:
                check(checkpoint)
            except CorruptCheckpoint as damage:
                return str(damage)
            return ""

        return self.ranks.gather_and_broadcast(look, lambda found: next(filter(None, found), ""))

    def _write(
        self, name: CheckpointName, payload: Payload, commit: Callable[[CheckpointName, Manifest], None]
    ) -> None:
        def begin() -> None:
            while not self.store.has_room_for(self._last_size) and self._prune_oldest():
                pass
            self.store.begin(name)

        self.ranks.run_on_rank0(begin)
        try:
            content = payload.write(self.ranks, self.store.draft(name))
        except SessionError:
            raise
        except Exception:
            if self.ranks.rank == 0:
                self.store.lease.require_newest()  # A takeover removes the draft.
            raise
        self.ranks.run_on_rank0(lambda: commit(name, content))

    def _lineage(self) -> tuple[list[CheckpointInfo], list[CheckpointInfo]]:
        """Return the checkpoints that this run may prune, newest first: the whole ones, and the damaged."""
        origin, whole, damaged = self._origin, [], []
        for each in self.store.checkpoints():
            is_ours = each.belongs_to(origin.job_name, origin.run) and each.lineage == origin.lineage
            if each.name in self._damaged:
                damaged.append(each)
            elif is_ours and not each.damage and each.name.generation <= self._generation:
                whole += [each] if self._accepts(each) else []
        return whole, damaged

    def _prune(self) -> None:
        try:
            whole, damaged = self._lineage()
            self.store.remove([*prunable(whole, self.options.keep or sys.maxsize, self._best), *damaged])
            self._damaged = []
        except OSError as error:
            say_on_rank0(f"cannot remove an old checkpoint: {error}")

    def _prune_oldest(self) -> bool:
        """Make room on a full volume. Return False if only the newest, the best and milestones are left."""
        whole, damaged = self._lineage()
        oldest = damaged or prunable(whole, 1, self._best)[-1:]
        for each in oldest:
            say_on_rank0(f"removing {each.path} to make room for the next checkpoint")
        self.store.remove(oldest)
        return bool(oldest)


def choose_checkpoints(
    store: CheckpointStore, options: ResumeOptions, origin: Origin, accepts: Accepts
) -> tuple[str | None, ResumeSelection]:
    """Return the selection, and the path or URL that it lies in unless that is `store`."""
    try:
        found = [each for each in store.checkpoints() if accepts(each)]
        default = resume_candidates(found, origin.job_name, origin.run)
        has_saved = any(each.manifest.origin and each.manifest.origin.run == origin.run for each in default)
        if has_saved or not (options.fresh or options.resume_from):
            if found and not default:
                raise _owned_by_other_job(store, found[0].job_name, origin.job_name)
            return None, ResumeSelection(default, continues=True)
        if options.fresh:
            return None, ResumeSelection([], passed_over=bool(found))
        source, named = _resolve_resume_from(options.resume_from, store, found, origin, accepts)
    except NewerFormat as error:
        raise FolderRefused(str(error)) from None
    except OSError as error:
        raise FolderRefused(f"cannot look for checkpoints: {error}") from error
    # To name the checkpoint that it would take anyway changes nothing.
    is_default = bool(default) and str(named[0].path) == str(default[0].path)
    return source, ResumeSelection(named, continues=is_default)


def _resolve_resume_from(
    text: str, store: CheckpointStore, found: list[CheckpointInfo], origin: Origin, accepts: Accepts
) -> tuple[str | None, list[CheckpointInfo]]:
    if text.isdecimal():
        own = [each for each in found if each.belongs_to(origin.job_name, origin.run)]
        if at_step := [each for each in own if each.step == int(text)]:
            return None, at_step
        steps = ", ".join(map(str, sorted({each.step for each in own})[-10:])) or "none"
        raise FolderRefused(f"{store.root} has no checkpoint of step {text} to resume from: it has {steps}")
    if "/" in text:
        return _checkpoints_at(text, accepts)
    if of_job := [each for each in found if each.job_name.rpartition("/")[2] == text]:
        return None, resume_candidates(of_job, of_job[0].job_name)
    if os.path.isdir(text):  # noqa: PTH112
        return _checkpoints_at(os.path.join(os.curdir, text), accepts)  # noqa: PTH118
    # Outputs lie side by side under their jobs' names, and a script may use a directory inside its own.
    above, name, below = f"{store.root}/".rpartition(f"/{origin.job_name.rpartition('/')[2]}/")
    if origin.job_name and name:
        return _checkpoints_at(f"{above}/{text}/{below}", accepts)
    return _checkpoints_at(f"{posixpath.dirname(str(store.root))}/{text}", accepts)


def _checkpoints_at(location: str, accepts: Accepts) -> tuple[str, list[CheckpointInfo]]:
    """Return the checkpoint at a path or URL, or else the newest lineage in it, and their directory."""
    directory, _, name = location.rstrip("/").rpartition("/")
    if name.startswith(("checkpoint-", "replaced-")):
        parent = store_at(directory or "/")
        parent.connect()
        one = read_checkpoint(parent.root / name) if (parent.root / name).exists() else None
        if one and accepts(one):
            return directory or "/", [one]
    store = store_at(location)
    store.connect()
    if found := [each for each in list_checkpoints(store.root) if accepts(each)]:
        return location, resume_candidates(found, next((e for e in found if not e.damage), found[0]).job_name)
    raise FolderRefused(
        f"{redacted(location)} has no checkpoint that this script can resume from: "
        "`torchrelay checkpoints NAME` lists a job's"
    )


def _owned_by_other_job(store: CheckpointStore, job: str, own_job: str) -> FolderRefused:
    owner = f"job {job}" if job else "a script that ran outside any job"
    namespace, _, name = job.rpartition("/")
    source = name if name and namespace == own_job.rpartition("/")[0] else store.root
    return FolderRefused(
        f"the checkpoints in {store.root} belong to {owner}: use another directory, "
        f"--resume-from {source} to go on from them, or --fresh to start anew "
        "(in Python, resume_from= and fresh=True)"
    )
