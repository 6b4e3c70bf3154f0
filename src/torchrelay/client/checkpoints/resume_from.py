"""Check `--resume-from` before a job is created, and resolve it to a location that the ranks can read."""

import os
import posixpath
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from msgspec.structs import replace

from torchrelay.client.backend import Backend, ClusterAccess, LocalControl
from torchrelay.client.checkpoints import listing
from torchrelay.client.checkpoints.listing import Checkpoint, as_location
from torchrelay.client.info import JobInfo, describe_all
from torchrelay.client.kubernetes.preflight import missing_references
from torchrelay.dialects.output import mount_of
from torchrelay.dialects.registry import outline
from torchrelay.jobspec.builder import BuiltJob, absolute
from torchrelay.model.errors import InvalidArguments, InvalidJob, JobNotFound, TorchrelayError
from torchrelay.model.job import Role, is_persistent, is_within
from torchrelay.model.meta import Manifest
from torchrelay.protocol.checkpoints import list_checkpoints, read_checkpoint

_MOUNT_POINT = "/torchrelay/resume-from"
_STEPS_SHOWN = 10


class _VolumePath(NamedTuple):
    """A path on a volume, wherever that is mounted."""

    claim: str
    """Empty for the node's disk."""
    path: str


class ResumeResolver:
    """Resolves the option for the new job `manifest`. With `dry_run`, no pod is started to read a volume."""

    def __init__(
        self,
        backend: Backend,
        job: BuiltJob,
        manifest: Manifest,
        get_job: Callable[[str], JobInfo],
        notify: Callable[[str], None],
        *,
        dry_run: bool,
    ) -> None:
        self._backend, self._job, self._manifest = backend, job, manifest
        self._get_job, self._notify = get_job, notify
        self._api = backend.api if isinstance(backend, ClusterAccess) else None
        self._is_local = self._api is None
        self._can_list = self._is_local or not dry_run
        self._namespace: str = manifest["metadata"]["namespace"]
        self._role = outline(manifest).chief.role
        self._output = as_location(backend.output_for(outline(manifest)))

    def resolve(self) -> BuiltJob:
        """Return the job with the source as its ranks need it, or raise InvalidArguments."""
        source = self._job.args.resume_from
        if source.isdecimal():
            self._check_step(int(source))
            return self._job
        if "/" in source:
            return self._with(self._checked_path(as_location(source)))
        try:
            other = self._get_job(source)
        except JobNotFound:
            return self._from_deleted_job(source)
        return self._from_job(other)

    def _check_step(self, step: int) -> None:
        """Refuse a step with no checkpoint. The ranks check too, but only after a replaced job is deleted."""
        owner = f"{self._namespace}/{self._job.name}"
        try:
            found = self._checkpoints_of(self._get_job(self._job.name))
        except JobNotFound:
            found = self._checkpoints_at(self._output, owner) if self._is_local else None
        steps = sorted({each.step for each in found or () if each.job in (owner, "")})
        if steps and step not in steps:
            shown = ", ".join(map(str, steps[-_STEPS_SHOWN:]))
            _refuse(f"{self._job.name} has no checkpoint of step {step}; choose among {shown}")

    def _checked_path(self, path: str) -> str:
        if "://" in path:  # Only the job may have the credentials.
            return path
        if self._is_local:
            path = str(absolute(path))
            if not os.path.isdir(path):  # noqa: PTH112
                _refuse(f"there is no directory {path}; name a checkpoint, or a directory of them")
            is_checkpoint = read_checkpoint(Path(path)) is not None
            if not (is_checkpoint or list_checkpoints(Path(path))):
                _refuse(f"{path} has no checkpoint; `torchrelay checkpoints NAME` lists a job's")
            return path
        held = mount_of(self._role, path) if path.startswith("/") else None
        if not (held and is_persistent(held[1])):
            _refuse(f"{path} is on none of the job's volumes; give its path in the pod, and --data PVC:/path")
        return path

    def _from_job(self, other: JobInfo) -> BuiltJob:
        """Resolve another job's name to a path.

        By name, the ranks would look only beside their own directory.
        """
        location, output = listing.saved_directory(other), as_location(self._backend.output(other.manifest))
        if not location or location != output:  # Other jobs may save there too.
            found = self._checkpoints_of(other)
            owner = f"{other.namespace}/{other.name}"
            location = (location or output) if found is None else _source_among(found, owner)
        if not location:
            _refuse(f"job {other.name} has no checkpoint of a Session or a callback; name another")
        if self._is_local or "://" in location:
            return self._with(location)
        stored = _stored_at(outline(other.manifest).chief.role, location)
        if stored and (path := _mounted_at(self._role, stored)):
            return self._with(path)
        if not (stored and stored.claim):
            _refuse(
                f"job {other.name} saved in {location}, which this job cannot see; "
                "mount the same volume, and give the path"
            )
        self._notify(f"{self._job.name}: claim {stored.claim} is mounted at {_MOUNT_POINT}, to resume from")
        return self._with(_MOUNT_POINT + stored.path.rstrip("/"), (stored.claim, _MOUNT_POINT))

    def _from_deleted_job(self, name: str) -> BuiltJob:
        """Resolve the name of a deleted job to the output that it left."""
        owner = f"{self._namespace}/{name}"
        # The output that a job of that name would have with this job's flags, if any.
        above, _, own = self._output.rpartition("/")
        locations = [f"{above}/{name}"] if own == self._job.name else []
        if isinstance(self._backend, LocalControl):
            locations.append(self._backend.default_output(self._namespace, name))
        for location in dict.fromkeys(locations):
            found = self._checkpoints_at(location, owner)
            if found is None:
                self._notify(
                    f"{self._job.name}: there is no job {name}, so the ranks will look in {location}"
                )
                return self._job
            if source := _source_among(found, owner):
                return self._with(source)
        if not (self._is_local and Path(name).is_dir()):
            _refuse(
                f"there is no job {name} in namespace {self._namespace}, nor an output of one with "
                "checkpoints; check the name, or give a path or URL"
            )
        return self._with(self._checked_path(name))

    def _checkpoints_of(self, job: JobInfo) -> list[Checkpoint] | None:
        """List a job's checkpoints.

        None if that fails, as for a permission that the job itself does not need.
        """
        if not (self._backend.output(job.manifest) or listing.saved_directory(job)):
            return []
        with suppress(TorchrelayError):
            if self._can_list:
                return listing.of_job(self._backend, job, self._notify)
        return None

    def _checkpoints_at(self, location: str, owner: str) -> list[Checkpoint] | None:
        """List a location as the new job would see it. None if that cannot be done."""
        with suppress(TorchrelayError):
            if self._api is None or "://" in location:
                return listing.at_location(location, owner)
            # A pod would wait for a claim that does not exist.
            if self._can_list and not missing_references(
                self._api, self._namespace, self._job.args, with_data=True
            ):
                [job] = describe_all([self._manifest], [])
                tree = listing.read_as(self._backend, job, location, listing.SEARCH_DEPTH, self._notify)
                return listing.describe(tree, partial(listing.candidates_for, owner))
        return None

    def _with(self, source: str, *claims: tuple[str, str]) -> BuiltJob:
        arguments = self._job.args
        resolved = BuiltJob(replace(arguments, resume_from=source, data=[*arguments.data, *claims]))
        resolved.notes = self._job.notes
        return resolved


def _source_among(found: list[Checkpoint], owner: str) -> str:
    """Return the directory of the job's newest checkpoint, or that one if another job saved there later."""
    newest = next((each for each in found if each.job in (owner, "") and not each.damage), None)
    if newest is None:
        return ""
    directory = posixpath.dirname(newest.path)
    last = next(each for each in found if posixpath.dirname(each.path) == directory and not each.damage)
    return directory if last is newest else newest.path


def _stored_at(role: Role, path: str) -> _VolumePath | None:
    mount, volume = mount_of(role, path) or ({}, {})
    if "persistentVolumeClaim" in volume:
        claim, root = volume["persistentVolumeClaim"]["claimName"], "/"
    elif "hostPath" in volume:
        claim, root = "", volume["hostPath"]["path"]
    else:
        return None
    inside = posixpath.join(root, mount.get("subPath", ""), posixpath.relpath(path, mount["mountPath"]))
    return _VolumePath(claim, posixpath.normpath(inside))


def _mounted_at(role: Role, stored: _VolumePath) -> str:
    """Return the path at which the role's container sees it, if it does."""
    for mount in role.main_container.get("volumeMounts", ()):
        if (top := _stored_at(role, mount["mountPath"])) and is_within(stored.path, top.path):
            path = posixpath.normpath(
                posixpath.join(mount["mountPath"], posixpath.relpath(stored.path, top.path))
            )
            if _stored_at(role, path) == stored:
                return path
    return ""


def _refuse(problem: str) -> NoReturn:
    raise InvalidArguments([InvalidJob("--resume-from", problem)])
