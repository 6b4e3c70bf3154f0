"""Choose where a run starts: its own checkpoint, an earlier job's of that name, a given one, or none."""

from __future__ import annotations

import os
import posixpath
from dataclasses import dataclass, replace
from typing import Callable, NamedTuple

from torchrelay.protocol.checkpoints import (
    CheckpointInfo,
    NewerFormat,
    Origin,
    list_checkpoints,
    read_checkpoint,
    resume_candidates,
)
from torchrelay.protocol.variables import FRESH_VARIABLE, KEEP_EVERY_VARIABLE, RESUME_FROM_VARIABLE
from torchrelay.train.errors import FolderRefused
from torchrelay.train.runtime.config import positive
from torchrelay.train.runtime.ranks import RankGroup
from torchrelay.train.storage.factory import store_at
from torchrelay.train.storage.remote import redacted
from torchrelay.train.storage.store import CheckpointStore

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


def select(
    ranks: RankGroup, store: CheckpointStore, options: ResumeOptions, origin: Origin, accepts: Accepts
) -> ResumeSelection:
    """Have rank 0 choose, and give every rank the result. It is a collective."""

    def choose() -> tuple[str | None, ResumeSelection]:
        source, chosen = choose_checkpoints(store, options, origin, accepts)
        # A path behind a URL holds a connection, so only its name travels.
        names = [replace(each, path=each.path.name) for each in chosen.candidates]
        return source, chosen._replace(candidates=names)

    source, chosen = ranks.run_on_rank0(choose)
    holder = store if source is None else store_at(source)
    if source is not None:
        ranks.run_on_all(holder.connect)
    return chosen._replace(
        candidates=[replace(each, path=holder.root / each.path) for each in chosen.candidates]
    )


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
                raise _foreign(store, found[0].job_name)
            return None, ResumeSelection(default, continues=True)
        if options.fresh:
            return None, ResumeSelection([], passed_over=bool(found))
        source, named = _named_by(options.resume_from, store, found, origin, accepts)
    except NewerFormat as error:
        raise FolderRefused(str(error)) from None
    except OSError as error:
        raise FolderRefused(f"cannot look for checkpoints: {error}") from error
    # To name the checkpoint that it would take anyway changes nothing.
    is_default = bool(default) and str(named[0].path) == str(default[0].path)
    return source, ResumeSelection(named, continues=is_default)


def _named_by(
    text: str, store: CheckpointStore, found: list[CheckpointInfo], origin: Origin, accepts: Accepts
) -> tuple[str | None, list[CheckpointInfo]]:
    if text.isdecimal():
        own = [each for each in found if each.belongs_to(origin.job_name, origin.run)]
        if at_step := [each for each in own if each.step == int(text)]:
            return None, at_step
        steps = ", ".join(map(str, sorted({each.step for each in own})[-10:])) or "none"
        raise FolderRefused(f"{store.root} has no checkpoint of step {text} to resume from: it has {steps}")
    if "/" in text:
        return _under(text, accepts)
    if of_job := [each for each in found if each.job_name.rpartition("/")[2] == text]:
        return None, resume_candidates(of_job, of_job[0].job_name)
    if os.path.isdir(text):  # noqa: PTH112
        return _under(os.path.join(os.curdir, text), accepts)  # noqa: PTH118
    # Outputs lie side by side under their jobs' names, and a script may use a directory inside its own.
    above, name, below = f"{store.root}/".rpartition(f"/{origin.job_name.rpartition('/')[2]}/")
    if origin.job_name and name:
        return _under(f"{above}/{text}/{below}", accepts)
    return _under(f"{posixpath.dirname(str(store.root))}/{text}", accepts)


def _under(location: str, accepts: Accepts) -> tuple[str, list[CheckpointInfo]]:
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


def _foreign(store: CheckpointStore, job: str) -> FolderRefused:
    owner = f"job {job}" if job else "a script that ran outside any job"
    return FolderRefused(
        f"the checkpoints in {store.root} belong to {owner}: use another directory, "
        f"--resume-from {job.rpartition('/')[2] or store.root} to go on from them, or --fresh to start anew "
        "(in Python, resume_from= and fresh=True)"
    )
