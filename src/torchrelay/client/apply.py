"""Create or update the objects in manifest files. If one fails, none stays created."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torchrelay.client.backend import Applied, Backend, ClusterAccess, ClusterError, identity
from torchrelay.client.kubernetes.errors import delete_if_there, get_optional, is_missing, translated_errors
from torchrelay.client.kubernetes.train_jobs import runtime_path
from torchrelay.dialects.config_maps import read_config_map, referenced_names
from torchrelay.dialects.files import ManifestDocument, read_manifests
from torchrelay.dialects.registry import dialect_of, outline, update_patch
from torchrelay.dialects.trainer.runtimes import TORCH_DISTRIBUTED, runtime_ref, with_runtime
from torchrelay.dialects.yaml import MAX_BYTES
from torchrelay.kube import Api, KubeError
from torchrelay.kube.errors import suppress_status
from torchrelay.kube.resources import APPLY_PATCH, AS_TORCHRELAY, Resource
from torchrelay.model import patch
from torchrelay.model.errors import InvalidJob, JobNotFound, TorchrelayError
from torchrelay.model.meta import Files, Manifest
from torchrelay.model.patch import LAST_APPLIED
from torchrelay.model.schema import FindField


def read_file(file: str, find_field: FindField | None) -> list[ManifestDocument]:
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
    job: Manifest, others: Sequence[ManifestDocument], namespace: str
) -> tuple[Files, list[ManifestDocument]]:
    """Return the contents of the ConfigMaps that a job refers to, and their documents.

    `namespace` is that of a document which names none.
    """
    files, used = {}, []
    wanted = set(referenced_names(outline(job))) if others else ()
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


def with_its_runtime(
    job: Manifest, others: Sequence[ManifestDocument], namespace: str, api: Api | None
) -> tuple[Manifest, list[ManifestDocument]]:
    """Return a TrainJob with its runtime, and the document that this came from, if any.

    A runtime in the files comes before the cluster's. This machine has only the stock one.
    """
    reference, namespace = runtime_ref(job["spec"]), job["metadata"].get("namespace", namespace)
    with translated_errors():
        if api and is_missing(api, f"/apis/{job['apiVersion']}"):
            raise ClusterError("the cluster does not know TrainJobs; run 'torchrelay install --trainjobs'")
    if given := [each for each in others if reference.is_of(each.manifest, namespace)]:
        return with_runtime(job, given[-1].manifest["spec"]), given
    if api is None:
        is_stock = "runtime" not in job["spec"] and reference.is_of(TORCH_DISTRIBUTED, namespace)
        return with_runtime(job, TORCH_DISTRIBUTED["spec"]) if is_stock else job, []
    with translated_errors(), suppress_status(404):
        if path := runtime_path(job, namespace):
            return with_runtime(job, api.request("GET", path)["spec"]), []
    return with_runtime(job, None), []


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
    wanted = (
        patch.three_way_merge(before, outline(before), manifest, dialect_of(before).SUSPEND_PATH)
        if is_shared
        else manifest
    )
    after = backend.patch(*identity(manifest), update_patch(before, wanted), dry_run=dry_run)
    return Applied("unchanged" if _user_fields(before) == _user_fields(after) else "configured", after)


def _user_fields(manifest: Manifest) -> tuple[object, ...]:
    annotations = manifest["metadata"].get("annotations", {}) | {LAST_APPLIED: ""}
    return manifest["spec"], manifest["metadata"].get("labels", {}), annotations


class ExtraObjects:
    """The objects to apply. `namespace` is their default and, if it `is_chosen`, the only one allowed."""

    def __init__(
        self, api: Api, documents: Sequence[ManifestDocument], namespace: str, *, is_chosen: bool
    ) -> None:
        self._api = api
        self._resources: dict[str, list[Manifest]] = {}
        self._created: list[tuple[str, str]] = []
        self._documents = []
        for source, manifest in sorted(documents, key=lambda each: each.manifest["kind"] != "Namespace"):
            with _errors_in(source):
                self._documents.append((source, manifest, self._path(manifest, namespace, is_chosen)))

    def apply(self, *, dry_run: bool = False) -> list[Applied]:
        """Apply each with server-side apply, namespaces first."""
        applied = []
        params = AS_TORCHRELAY | {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        for source, manifest, path in self._documents:
            with _errors_in(source):
                before = get_optional(self._api, path)
                after = self._api.request(
                    "PATCH", path, params=params, body=manifest, content_type=APPLY_PATCH
                )
            if before:
                is_same = _content(before) == _content(after)
                applied.append(Applied("unchanged" if is_same else "configured", after))
                continue
            applied.append(Applied("created", after))
            # One that we may not read could have been there before, and is not ours to remove.
            with suppress(KubeError):
                if not dry_run and get_optional(self._api, path):
                    self._created.append((path, after["metadata"]["uid"]))
        return applied

    def has_new_namespace(self) -> bool:
        for source, manifest, path in self._documents:
            with _errors_in(source):
                if manifest["kind"] == "Namespace" and is_missing(self._api, path):
                    return True
        return False

    def undo(self) -> None:
        """Delete those that `apply` created."""
        for path, uid in reversed(self._created):
            with suppress(KubeError):
                delete_if_there(self._api, path, uid=uid)

    def _path(self, manifest: Manifest, namespace: str, is_chosen: bool) -> str:
        version, kind, metadata = manifest["apiVersion"], manifest["kind"], manifest["metadata"]
        if version not in self._resources:
            listed = get_optional(self._api, f"/apis/{version}" if "/" in version else f"/api/{version}")
            self._resources[version] = listed.get("resources", []) if listed else []
        served = (each for each in self._resources[version] if "/" not in each["name"])
        resource = next((each for each in served if each["kind"] == kind), None)
        if resource is None:
            raise InvalidJob(
                "kind", f"the cluster has no {kind} in {version}; correct it, or install its CRD"
            )
        own = metadata.get("namespace") or namespace
        if resource["namespaced"] and is_chosen and own != namespace:
            raise InvalidJob(
                "metadata.namespace", f"is {own!r}, but {namespace!r} was asked for; give only one"
            )
        return Resource(version, resource["name"]).path(
            own if resource["namespaced"] else None, metadata["name"]
        )


def _content(stored: Manifest) -> dict[str, Any]:
    """Return the object without the fields that the server changes by itself."""
    metadata = stored["metadata"] | {"managedFields": None, "resourceVersion": None}
    return stored | {"metadata": metadata, "status": None}


@contextmanager
def _errors_in(source: str) -> Iterator[None]:
    try:
        yield
    except InvalidJob as error:
        raise error.found_in(source) from None
    except KubeError as error:
        raise ClusterError(f"{source}: {error}") from error
