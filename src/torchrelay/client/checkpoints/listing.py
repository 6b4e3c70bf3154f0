"""Find a job's checkpoints, and say which of them a resume would take.

The names, sizes and records under a directory or URL are read in one pass, into a `FileTree`.
"""

import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from torchrelay.client.backend import Backend
from torchrelay.client.info import JobInfo
from torchrelay.client.transfer import tar_stream
from torchrelay.client.transfer.copy import choose_instance, translated_driver_errors
from torchrelay.dialects.output import declared_variables
from torchrelay.dialects.registry import outline
from torchrelay.jobspec.builder import absolute
from torchrelay.model.errors import NotFound, TorchrelayError
from torchrelay.model.job import is_within
from torchrelay.protocol.checkpoints import (
    DISCARDED,
    MANIFEST_FILE,
    RECORD_FILE,
    REPLACED,
    UNFINISHED,
    CheckpointInfo,
    NewerFormat,
    list_checkpoints,
    resume_candidates,
)
from torchrelay.protocol.variables import FRESH_VARIABLE, RESUME_FROM_VARIABLE

_PREFIXES = ("checkpoint-", REPLACED)
_RECORDS = (MANIFEST_FILE, RECORD_FILE)

# For any Python 3. A running job prunes by renaming, so a checkpoint that has gone meanwhile is left out.
_SCRIPT = f"""\
import json, os, sys
def describe(checkpoint):
    for directory, _, names in os.walk(os.path.join(root, checkpoint)):
        for name in names:
            path = os.path.join(directory, name)
            if os.path.isfile(path):
                status, text = os.stat(path), ""
                if name in {_RECORDS!r}:
                    with open(path, "rb") as file:
                        text = file.read().decode("utf-8", "replace")
                yield os.path.relpath(path, root), [status.st_size, status.st_mtime, text]
def search(directory, depth):
    for name in os.listdir(os.path.join(root, directory)):
        child = os.path.join(directory, name)
        if name.startswith(".") or not os.path.isdir(os.path.join(root, child)):
            continue
        try:
            if name.startswith({_PREFIXES!r}):
                os.listdir(os.path.join(root, child))
                found = dict(describe(child))
                os.stat(os.path.join(root, child))
                files.update(found)
            elif depth:
                search(child, depth - 1)
        except FileNotFoundError:
            pass
        except PermissionError:
            if name.startswith({_PREFIXES!r}):
                raise
root, files = sys.argv[1], dict()
try:
    if os.path.isdir(root):
        search("", DEPTH)
except OSError as error:
    sys.exit(str(error))
json.dump(files, sys.stdout)
"""

SEARCH_DEPTH = 2
"""How far below its output a script's own directory for checkpoints is found."""

Choose = Callable[[list[CheckpointInfo]], list[CheckpointInfo]]
"""From a directory's checkpoints to those that a resume would try, best first."""


class FileStat(NamedTuple):
    size: int
    modified_at: float | None
    text: str = ""
    """Only of a record."""


@dataclass(frozen=True)
class FileTree:
    """An in-memory listing of a path, with the methods of `Path` that `protocol.checkpoints` uses."""

    location: str
    files: dict[str, FileStat]
    """Those at or below it, by their relative paths."""

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> "FileTree":
        below = {
            path[len(name) + 1 :]: file
            for path, file in self.files.items()
            if path == name or path.startswith(f"{name}/")
        }
        return FileTree(f"{self.location.rstrip('/')}/{name}", below)

    @property
    def name(self) -> str:
        return posixpath.basename(self.location)

    def iterdir(self) -> list["FileTree"]:
        children: dict[str, dict[str, FileStat]] = {}
        for path, file in self.files.items():
            name, _, rest = path.partition("/")
            children.setdefault(name, {})[rest] = file
        return [
            FileTree(f"{self.location.rstrip('/')}/{name}", files) for name, files in children.items() if name
        ]

    def read_bytes(self) -> bytes:
        if "" not in self.files:
            raise FileNotFoundError(self.location)
        return self.files[""].text.encode()

    def directories(self) -> Iterator["FileTree"]:
        """Yield this directory and those below it, but none of a checkpoint."""
        yield self
        for child in self.iterdir():
            if not child.name.startswith((".", *_PREFIXES)):
                yield from child.directories()


def read_tree(
    location: str,
    depth: int,
    notify: Callable[[str], None] = print,
    run: Callable[..., None] = tar_stream.run_here,
) -> FileTree:
    """Read a URL with this machine's credentials, or a path through `run`, `depth` directories deep."""
    if "://" in location:
        with translated_driver_errors(location, "list"):
            return FileTree(location, _read_url(location, depth))
    output = bytearray()
    run(location, notify, output.extend, _SCRIPT.replace("DEPTH", str(depth)))
    try:
        return FileTree(location, msgspec.json.decode(output, type=dict[str, FileStat]))
    except msgspec.DecodeError as error:
        raise TorchrelayError(f"the listing of {location} arrived damaged ({error}); try again") from error


def _read_url(url: str, depth: int) -> dict[str, FileStat]:
    from fsspec.core import url_to_fs

    storage, root = url_to_fs(url, use_listings_cache=False)
    root = root.rstrip("/")
    files: dict[str, FileStat] = {}

    def add(directory: str) -> None:
        for path, info in storage.find(directory, detail=True).items():
            with suppress(FileNotFoundError):
                text = storage.cat_file(path) if posixpath.basename(path) in _RECORDS else b""
                name = path.lstrip("/").removeprefix(root.lstrip("/")).lstrip("/")
                files[name] = FileStat(info["size"], _modified_at(info), text.decode(errors="replace"))

    def search(directory: str, depth: int) -> None:
        # A save is marked before its first file and a removal before its first deletion, so marks that are
        # read before and after the files explain every partial checkpoint.
        add(f"{directory}/{UNFINISHED}")
        with suppress(FileNotFoundError):
            for entry in storage.ls(directory, detail=True):
                child = entry["name"].rstrip("/")
                name = posixpath.basename(child)
                if entry["type"] != "directory" or child == directory or name.startswith("."):
                    continue
                if name.startswith(_PREFIXES):
                    add(child)
                elif depth:
                    search(child, depth - 1)
        for marks in (UNFINISHED, DISCARDED):
            add(f"{directory}/{marks}")

    search(root, depth)
    return files


def _modified_at(info: dict[str, Any]) -> float | None:
    """Return a file's modification time. fsspec's drivers differ in its key and its type."""
    moment = info.get("mtime") or info.get("LastModified") or info.get("last_modified")
    return (
        moment.timestamp() if isinstance(moment, datetime) else moment if isinstance(moment, float) else None
    )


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
    return resume_candidates(found, owner or next((each.job_name for each in found if each.job_name), ""))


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
    by_name = [each for each in found if source and each.job_name.rpartition("/")[2] == source]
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
            job=each.job_name,
            path=str(each.path),
            resumes=each is taken,
            milestone=each.manifest.is_milestone,
            damage=_damage_of(each),
        )


def _damage_of(checkpoint: CheckpointInfo) -> str:
    for name, size in checkpoint.manifest.sizes.items():
        if name not in checkpoint.path.files:
            return f"{name} is missing"
        if checkpoint.path.files[name].size != size:
            return f"{name} has changed its size"
    return checkpoint.damage
