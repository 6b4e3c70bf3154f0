"""The informer for the PyTorchJobs of both dialects, and the writes to their status and metadata."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from torchrelay.dialects import registry
from torchrelay.dialects.registry import DIALECTS, PYTORCHJOB_DIALECTS
from torchrelay.dialects.trainer import backing
from torchrelay.kube import ApiError, Resource
from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.errors import suppress_status
from torchrelay.kube.informer import Informer
from torchrelay.kube.resources import JOBS, MERGE_PATCH
from torchrelay.model.job import Job
from torchrelay.model.meta import Manifest, Meta
from torchrelay.model.status import JobStatus

log = logging.getLogger(__name__)


class JobKey(NamedTuple):
    api_version: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    def path(self, subresource: str | None = None) -> str:
        return _resource(self.api_version).path(self.namespace, self.name, subresource)


class StoredJob(msgspec.Struct, frozen=True, gc=False):
    """One version of a job. The manifest stays JSON, which is far smaller than dicts."""

    key: JobKey
    metadata: Meta
    annotations: dict[str, str]
    status: JobStatus
    is_ours: bool
    document: bytes
    backing_document: bytes = b""
    """Of a TrainJob, the PyTorchJob that holds its status."""
    published_status: Manifest = {}

    @property
    def version(self) -> str:
        return self.metadata.resource_version

    def manifest(self) -> Manifest:
        manifest: Manifest = msgspec.json.decode(self.document)
        if self.backing_document:
            return backing.joined(manifest, msgspec.json.decode(self.backing_document))
        return manifest


class StaleJob(Exception):
    """The job has changed or been deleted since it was read. The watch will queue it again."""


class JobInformer:
    """Caches jobs, and writes to them by compare-and-swap.

    `on_change(old, new, is_own_write)` follows the watch. The flag is true for a status that `store_status`
    wrote.
    """

    def __init__(
        self,
        api: AsyncApi,
        namespace: str | None,
        on_change: Callable[[StoredJob | None, StoredJob | None, bool], None],
    ) -> None:
        self._api = api
        self._notify = on_change
        self._validated: dict[JobKey, Job] = {}
        self._successors: dict[JobKey, dict[str, StoredJob | None]] = {}
        """For each version that our own write replaced, the result, until the watch shows it.

        None if the result is not known yet.
        """
        self.informers: dict[str, Informer[StoredJob]] = {}
        for dialect in PYTORCHJOB_DIALECTS:
            self._add_informer(dialect.API_VERSION, namespace, _decode)

    def __iter__(self) -> Iterator[StoredJob]:
        return (stored for informer in self.informers.values() for stored in informer.values())

    def get(self, key: JobKey) -> StoredJob | None:
        """Return the job, including our own writes that the watch has yet to show.

        Planning from a replaced version could recreate a finished job's pods.
        """
        informer = self.informers.get(key.api_version)  # The pods of a kind that is turned off may be left.
        stored = informer.get(key.namespace, key.name) if informer else None
        successors = self._successors.get(key, {})
        while stored and stored.version in successors:
            if (stored := successors[stored.version]) is None:
                raise StaleJob
        return stored

    async def prepare(self, key: JobKey) -> None:
        """Make what the job needs before it can be planned. A PyTorchJob needs nothing."""

    def has(self, job: Job) -> bool:
        stored = self.informers[job.api_version].get(job.namespace, job.name)
        return stored is not None and stored.metadata.uid == job.metadata.uid

    def job(self, stored: StoredJob) -> Job:
        """Return the validated job, or raise InvalidJob. Each spec is validated once."""
        if (job := self._cached_job(stored)) is None:
            job = replace(registry.to_job(stored.manifest()), metadata=stored.metadata)
        self._validated[stored.key] = job = replace(job, published_status=stored.published_status)
        return job

    def outline(self, stored: StoredJob) -> Job:
        job = self._cached_job(stored) or registry.outline(stored.manifest())
        return replace(job, metadata=stored.metadata, published_status=stored.published_status)

    async def uid_of(self, key: JobKey) -> str | None:
        """Ask the server, not the cache, for the job's UID. Return None if there is no such job."""
        with suppress_status(404):
            response = await self._api.request("GET", key.path())
            return str(msgspec.json.decode(response)["metadata"]["uid"])
        return None

    async def store_status(self, job: Job, status: JobStatus) -> StoredJob:
        """Store the status, or raise StaleJob if the job has changed since it was read."""
        return await self._put_status(key_of(job), job.metadata.resource_version, status)

    async def _put_status(self, key: JobKey, version: str, status: JobStatus) -> StoredJob:
        body = {
            "apiVersion": key.api_version,
            "kind": DIALECTS[key.api_version].KIND,
            "metadata": {"name": key.name, "namespace": key.namespace, "resourceVersion": version},
            "status": registry.write_status(status),
        }
        try:
            response = await self._api.request("PUT", key.path("status"), body=body)
        except ApiError as error:
            if error.status in (404, 409):
                raise StaleJob from error
            raise
        stored = _decode(response)
        if stored.version != version:
            self._note_successor(key, version, stored)
        return stored

    async def patch(self, job: Job, patch: Manifest) -> None:
        """Patch the job, unless it has changed since it was read. Either way, the watch queues it again."""
        key, version = key_of(job), job.metadata.resource_version
        body = patch | {"metadata": patch.get("metadata", {}) | {"resourceVersion": version}}
        self._note_successor(key, version, None)
        is_replaced = False
        try:
            response = await self._api.request("PATCH", key.path(), body=body, content_type=MERGE_PATCH)
            is_replaced = _decode(response).version != version
        except ApiError as error:
            is_replaced = error.status in (404, 409)
            if not is_replaced:
                raise
        finally:
            if not is_replaced:
                self._successors.get(key, {}).pop(version, None)

    def _add_informer(
        self, api_version: str, namespace: str | None, decode: Callable[[bytes], StoredJob]
    ) -> Informer[StoredJob]:
        self.informers[api_version] = Informer(
            self._api,
            _resource(api_version).path(namespace),
            decode=decode,
            on_change=self._on_change,
            on_unavailable=None
            if api_version == JOBS.api_version
            else partial(_log_availability, api_version),
        )
        return self.informers[api_version]

    def _note_successor(self, key: JobKey, version: str, successor: StoredJob | None) -> None:
        seen = self.informers[key.api_version].get(key.namespace, key.name)
        if seen and not (successor and successor.version == seen.version):
            self._successors.setdefault(key, {})[version] = successor

    def _cached_job(self, stored: StoredJob) -> Job | None:
        known = self._validated.get(stored.key)
        if known is None or _validated_fields(known) != _validated_fields(stored):
            return None
        job = replace(known, metadata=stored.metadata, status=stored.status)
        # `supervised` depends on the status, and a supervised job must pass more checks.
        return job if job.supervised == known.supervised else None

    def _on_change(self, old: StoredJob | None, new: StoredJob | None) -> None:
        changed = new or old
        assert changed
        successors = self._successors.get(changed.key, {})
        is_own_write = bool(new and any(each and each.version == new.version for each in successors.values()))
        if old:
            successors.pop(old.version, None)
        if new is None or new.version not in successors:
            self._successors.pop(changed.key, None)
        if new is None:
            self._validated.pop(changed.key, None)
        self._notify(old, new, is_own_write)


def key_of(job: Job) -> JobKey:
    return JobKey(job.api_version, job.namespace, job.name)


def _resource(api_version: str) -> Resource:
    return Resource(api_version, DIALECTS[api_version].PLURAL)


def _validated_fields(job: Job | StoredJob) -> object:
    return job.metadata.uid, job.metadata.generation, job.metadata.labels, job.annotations


def _decode(data: bytes) -> StoredJob:
    return stored_job(msgspec.json.decode(data))


def stored_job(manifest: Manifest) -> StoredJob:
    manifest["metadata"].pop("managedFields", None)
    metadata = msgspec.convert(manifest["metadata"], Meta)
    return StoredJob(
        key=JobKey(manifest["apiVersion"], metadata.namespace, metadata.name),
        metadata=metadata,
        annotations=manifest["metadata"].get("annotations", {}),
        status=registry.read_status(manifest),
        is_ours=registry.dialect_of(manifest).is_ours(manifest),
        # The encoder's own buffer has room to spare.
        document=bytes(memoryview(msgspec.json.encode(manifest))),
    )


def _log_availability(api_version: str, refusal: ApiError | None) -> None:
    if refusal:
        log.info("jobs are not run until they can be listed", extra={"api": api_version, "error": refusal})
    else:
        log.info("jobs can now be listed, and are run", extra={"api": api_version})
