"""Find a job's checkpoints, and say which of them a resume would take."""

import os
import posixpath
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from functools import partial

from msgspec import Struct

from torchrelay.client.backend import Backend
from torchrelay.client.checkpoints.snapshot import FileTree, read_tree
from torchrelay.client.info import JobInfo, declared_variables
from torchrelay.client.transfer.copy import choose_instance
from torchrelay.dialects.registry import outline
from torchrelay.jobspec.builder import absolute
from torchrelay.model.errors import NotFound, TorchrelayError
from torchrelay.model.job import is_within
from torchrelay.protocol.checkpoints import CheckpointInfo, NewerFormat, list_checkpoints, resume_candidates
from torchrelay.protocol.variables import FRESH_VARIABLE, RESUME_FROM_VARIABLE

SEARCH_DEPTH = 2
"""How far below its output a script's own directory for checkpoints is found."""

Choose = Callable[[list[CheckpointInfo]], list[CheckpointInfo]]
"""From a directory's checkpoints to those that a resume would try, best first."""


class Checkpoint(Struct, frozen=True, kw_only=True, rename="camel"):
    """A committed checkpoint of a Session or a callback."""

    step: int
    saved_at: datetime | None
    size: int
    """In bytes."""
    world_size: int | None
    job: str
    """NAMESPACE/NAME of the job that saved it. Empty if its record does not say."""
    path: str
    """As the job sees it."""
    resumes: bool
    """Whether a resume would take it."""
    milestone: bool
    damage: str
    """What is wrong with its record or its files' sizes. Checksums are verified only by a resume."""


def of_job(backend: Backend, job: JobInfo, notify: Callable[[str], None]) -> list[Checkpoint]:
    """List the checkpoints where the job last saved and, if none there is its own, in its output."""
    output, saved = as_location(backend.output(job.manifest)), saved_directory(job)
    locations = {saved: 0, output: SEARCH_DEPTH}
    if output and is_within(saved, output):
        locations = {output: max(SEARCH_DEPTH, saved.removeprefix(output).count("/"))}
    locations.pop("", None)
    if not locations:
        raise NotFound(f"job {job.name} has no --output and has reported no save, so it has no checkpoints")
    owner, found = f"{job.namespace}/{job.name}", []
    for location, depth in locations.items():
        tree = read_as(backend, job, location, depth, notify)
        found += describe(tree, partial(_candidates_of, job))
        if any(each.job in (owner, "") for each in found):
            break
    return found


def of_directory(text: str) -> list[Checkpoint]:
    """List a directory of this machine or a URL, as a user typed it."""
    location = as_location(text)
    if "://" not in location and not os.path.isdir(location := str(absolute(location))):  # noqa: PTH112
        raise NotFound(f"there is no directory {location}; check the path")
    return at_location(location)


def at_location(location: str, owner: str = "") -> list[Checkpoint]:
    """List a path of this machine or a URL, for the job NAMESPACE/NAME or else whichever saved last."""
    return describe(read_tree(as_location(location), SEARCH_DEPTH), partial(candidates_for, owner))


def read_as(
    backend: Backend, job: JobInfo, location: str, depth: int, notify: Callable[[str], None]
) -> FileTree:
    """Read a path as the job sees it, or a URL."""
    return read_tree(location, depth, notify, partial(backend.send_files, job, choose_instance(job, None)))


def describe(tree: FileTree, choose: Choose) -> list[Checkpoint]:
    """Return each directory's checkpoints newest first, and the directory that was last saved to first."""
    try:
        listings = [list(_describe_directory(each, choose)) for each in tree.directories()]
    except NewerFormat as error:
        raise TorchrelayError(str(error)) from None
    never = datetime.min.replace(tzinfo=timezone.utc)
    listings = sorted(filter(None, listings), key=lambda found: found[0].saved_at or never, reverse=True)
    return [each for found in listings for each in found]


def candidates_for(owner: str, found: list[CheckpointInfo]) -> list[CheckpointInfo]:
    """Return what a new job of that NAMESPACE/NAME would try. By default it is the one that saved last."""
    return resume_candidates(found, owner or next(filter(None, map(_job_of, found)), ""))


def saved_directory(job: JobInfo) -> str:
    """Return the directory or URL of the last checkpoint in the job's status, if there is one."""
    return as_location(posixpath.dirname(job.supervision.saved_place)) if job.supervision else ""


def as_location(text: str) -> str:
    """Normalise a path or URL. A `file://` or `local://` URL becomes a path."""
    text = text.removeprefix("file://").removeprefix("local://")
    return text.rstrip("/") or text


def _candidates_of(job: JobInfo, found: list[CheckpointInfo]) -> list[CheckpointInfo]:
    """Return what the job would try to resume from.

    --fresh and --resume-from apply until it saves or ends.
    """
    owner, variables = f"{job.namespace}/{job.name}", declared_variables(outline(job.manifest))
    default, source = resume_candidates(found, owner, job.uid), variables.get(RESUME_FROM_VARIABLE, "")
    has_saved = any(each.manifest.origin and each.manifest.origin.run == job.uid for each in default)
    if has_saved or job.finished or not (source or variables.get(FRESH_VARIABLE)):
        return default
    if source.isdecimal():
        return [each for each in found if each.step == int(source) and each.belongs_to(owner)]
    if any(posixpath.dirname(str(each.path)) == as_location(source) for each in found):
        return candidates_for("", found)
    by_name = [each for each in found if source and _job_of(each).rpartition("/")[2] == source]
    return candidates_for("", by_name) or [each for each in found if str(each.path) == as_location(source)]


def _describe_directory(directory: FileTree, choose: Choose) -> Iterator[Checkpoint]:
    found = list_checkpoints(directory)
    taken = next((each for each in choose(found) if not _damage_of(each)), None)
    for each in found:
        files = each.path.files.values()
        # Format 1 has no time in its record.
        moment = each.manifest.saved_at or max((file.modified_at or 0 for file in files), default=0)
        yield Checkpoint(
            step=each.step,
            saved_at=datetime.fromtimestamp(moment, timezone.utc) if moment else None,
            size=sum(file.size for file in files),
            world_size=each.manifest.world_size or None,
            job=_job_of(each),
            path=str(each.path),
            resumes=each is taken,
            milestone=each.manifest.is_milestone,
            damage=_damage_of(each),
        )


def _job_of(checkpoint: CheckpointInfo) -> str:
    return checkpoint.manifest.origin.job_name if checkpoint.manifest.origin else ""


def _damage_of(checkpoint: CheckpointInfo) -> str:
    for name, size in checkpoint.manifest.sizes.items():
        if name not in checkpoint.path.files:
            return f"{name} is missing"
        if checkpoint.path.files[name].size != size:
            return f"{name} has changed its size"
    return checkpoint.damage
