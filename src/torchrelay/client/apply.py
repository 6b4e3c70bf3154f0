"""Create or update the objects in manifest files. If one fails, none stays created."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from torchrelay.client.backend import Backend, ClusterAccess, identity
from torchrelay.dialects.config_maps import read_config_map, referenced_names
from torchrelay.dialects.registry import outline, to_job, update_patch
from torchrelay.model import patch
from torchrelay.model.errors import InvalidJob, JobNotFound, TorchrelayError
from torchrelay.model.meta import Files, Manifest
from torchrelay.model.patch import LAST_APPLIED
from torchrelay.model.schema import FindField

if TYPE_CHECKING:
    from torchrelay.client.kubernetes.objects import ExtraObjects
    from torchrelay.dialects.files import ManifestDocument


class Applied(NamedTuple):
    outcome: Literal["created", "configured", "unchanged"]
    manifest: Manifest


def read_file(file: str, find_field: FindField | None) -> list["ManifestDocument"]:
    from torchrelay.dialects.files import read_manifests
    from torchrelay.dialects.yaml import MAX_BYTES

    source = "standard input" if file == "-" else file
    try:
        with open(0, "rb", closefd=False) if file == "-" else Path(file).open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidJob(
            "", f"cannot be read ({error.strerror}); give a YAML or JSON file", source
        ) from error
    return read_manifests(data, source, find_field)


def local_files(
    job: Manifest, others: Sequence["ManifestDocument"], namespace: str
) -> tuple[Files, list["ManifestDocument"]]:
    """Return the contents of the ConfigMaps that a job refers to, and their documents.

    `namespace` is that of a document which names none.
    """
    files, used = {}, []
    wanted = set(referenced_names(to_job(job))) if others else ()
    for found in others:
        metadata = found.manifest["metadata"]
        is_beside = metadata.get("namespace", namespace) == job["metadata"].get("namespace", namespace)
        if found.manifest["kind"] == "ConfigMap" and metadata["name"] in wanted and is_beside:
            try:
                files[metadata["name"]] = read_config_map(found.manifest)
            except InvalidJob as error:
                raise error.found_in(found.source) from None
            used.append(found)
    return files, used


def store_all(
    backend: Backend, jobs: list[tuple[Manifest, Files]], others: "ExtraObjects | None"
) -> list[Applied]:
    """Apply the objects and jobs, after a dry run. If one still fails, delete those that were created."""
    # Nothing can be tried in a namespace that is yet to be made.
    if not (others and others.has_new_namespace()):
        if others:
            others.apply(dry_run=True)
        for manifest, files in jobs if others or len(jobs) > 1 else ():
            _store(backend, manifest, files, dry_run=True)
    applied: list[Applied] = []
    try:
        beside = others.apply() if others else []
        for manifest, files in jobs:
            applied.append(_store(backend, manifest, files))
    except BaseException:
        for outcome, manifest in applied:
            if outcome == "created":
                with suppress(TorchrelayError):
                    backend.delete(*identity(manifest))
        if others:
            others.undo()
        raise
    return beside + applied


def _store(backend: Backend, manifest: Manifest, files: Files, *, dry_run: bool = False) -> Applied:

    is_shared = isinstance(backend, ClusterAccess)  # On this machine no other program adds to a job.
    try:
        before = backend.get(*identity(manifest))
    except JobNotFound:
        new = patch.with_last_applied(manifest) if is_shared else manifest
        return Applied("created", backend.create(new, files, dry_run=dry_run))
    if before["apiVersion"] != manifest["apiVersion"]:
        raise InvalidJob(
            "metadata.name",
            f"{identity(manifest)[1]!r} names a job of {before['apiVersion']}; delete that, or rename this",
        )
    wanted = patch.three_way_merge(before, outline(before), manifest) if is_shared else manifest
    after = backend.patch(*identity(manifest), update_patch(before, wanted), dry_run=dry_run)
    return Applied("unchanged" if _user_fields(before) == _user_fields(after) else "configured", after)


def _user_fields(manifest: Manifest) -> tuple[object, ...]:
    annotations = manifest["metadata"].get("annotations", {}) | {LAST_APPLIED: ""}
    return manifest["spec"], manifest["metadata"].get("labels", {}), annotations
