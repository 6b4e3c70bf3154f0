"""Add TrainJobs to the job informer, each joined with the PyTorchJob that holds its status."""

from collections.abc import Callable, Iterator
from datetime import datetime, timedelta, timezone

import msgspec
from msgspec.structs import replace

from torchrelay.dialects import kubeflow, trainer
from torchrelay.dialects.trainer import backing
from torchrelay.dialects.trainer.runtimes import runtime_ref
from torchrelay.kube import ApiError, KubeError, Resource
from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.errors import suppress_status
from torchrelay.kube.resources import JOBS, MERGE_PATCH
from torchrelay.model.job import Job
from torchrelay.model.meta import Child, Manifest
from torchrelay.model.status import JobStatus
from torchrelay.model.validation import is_dns_name
from torchrelay.operator.informers.jobs import JobInformer, JobKey, StoredJob, key_of, stored_job
from torchrelay.plan.trainer.status import refusal

_JOBSETS = Resource(trainer.JOBSET_API_VERSION, "jobsets")
_RUNTIME_GRACE = timedelta(seconds=5)
"""How long a new job waits for its runtime, which may come later in the same `kubectl apply`."""


class TrainJobInformer(JobInformer):
    """Caches jobs of every dialect. A TrainJob is not ours to plan until `prepare` has made its PyTorchJob.

    A joined job's version is the PyTorchJob's and the TrainJob's, with a slash between them.
    """

    def __init__(
        self,
        api: AsyncApi,
        namespace: str | None,
        on_change: Callable[[StoredJob | None, StoredJob | None, bool], None],
    ) -> None:
        super().__init__(api, namespace, self._on_either_change)
        self._notify_joined = on_change
        self._train_jobs = self._add_informer(trainer.API_VERSION, namespace, _decode)
        self._backings = self.informers[kubeflow.API_VERSION]

    def __iter__(self) -> Iterator[StoredJob]:
        for stored in super().__iter__():
            is_train_job = stored.key.api_version == trainer.API_VERSION
            yield _join(stored, self._backings.get(*stored.key[1:])) if is_train_job else stored

    def get(self, key: JobKey) -> StoredJob | None:
        if key.api_version != trainer.API_VERSION:
            return super().get(key)
        train_job = self._train_jobs.get(key.namespace, key.name)
        return train_job and _join(train_job, super().get(_backing_key(key)))

    async def prepare(self, key: JobKey) -> None:
        """Create a new TrainJob's PyTorchJob, with a snapshot of its runtime, unless it has ended."""
        job = (
            self._train_jobs.get(key.namespace, key.name) if key.api_version == trainer.API_VERSION else None
        )
        if not (job and job.is_ours) or job.metadata.deleting or job.status.finished:
            return
        if existing := self._backings.get(key.namespace, key.name):
            # An earlier TrainJob's is about to be collected, which queues this one again.
            if not backing.owner_uid(existing.manifest()):
                await self._refuse(
                    job, f"metadata.name: a PyTorchJob is named {key.name}; delete it, or rename this"
                )
            return
        if await self._has_jobset(job):
            raise KubeError(
                f"its JobSet still runs it; to hand it over, run 'kubectl delete jobset {key.name}'"
            )
        manifest = job.manifest()
        body = backing.render(manifest, await self._read_runtime(job, manifest))
        try:
            await self._api.request("POST", JOBS.path(key.namespace), body=body)
        except ApiError as error:
            if causes := [
                each for each in error.details.get("causes", ()) if error.status == 422 and "field" in each
            ]:
                await self._refuse(job, f"{causes[0]['field']}: {causes[0].get('message')}")
            elif error.status != 409:
                raise

    async def store_status(self, job: Job, status: JobStatus) -> StoredJob:
        if job.api_version != trainer.API_VERSION:
            return await super().store_status(job, status)
        backing_version, _, own_version = job.metadata.resource_version.partition("/")
        stored = await self._put_status(_backing_key(key_of(job)), backing_version, status)
        metadata = replace(job.metadata, resource_version=f"{stored.version}/{own_version}")
        return replace(stored, key=key_of(job), metadata=metadata)

    async def patch(self, job: Job, patch: Manifest) -> None:
        if job.api_version != trainer.API_VERSION:
            await super().patch(job, patch)
        else:
            await self._patch(key_of(job), job.metadata.resource_version.partition("/")[2], patch)

    async def _patch(self, key: JobKey, version: str, patch: Manifest) -> None:
        """Patch a TrainJob or its status, unless it has changed. Either way, the watch queues it again."""
        body = patch | {"metadata": patch.get("metadata", {}) | {"resourceVersion": version}}
        path = key.path("status" if "status" in patch else None)
        with suppress_status(404, 409):
            await self._api.request("PATCH", path, body=body, content_type=MERGE_PATCH)

    async def _refuse(self, job: StoredJob, problem: str) -> None:
        await self._patch(job.key, job.version, {"status": refusal(problem, datetime.now(timezone.utc))})

    async def _has_jobset(self, job: StoredJob) -> bool:
        """Return whether Kubeflow's controller has started the job, whose pods then belong to JobSet's."""
        with suppress_status(404):
            found = await self._api.request("GET", _JOBSETS.path(job.key.namespace, job.key.name))
            owner = msgspec.json.decode(found, type=Child).metadata.controller
            return owner is not None and owner.uid == job.metadata.uid
        return False

    async def _read_runtime(self, job: StoredJob, manifest: Manifest) -> Manifest | None:
        """Return the job's runtime, or None if there is none. The planner then fails the job."""
        reference = runtime_ref(manifest.get("spec", {}))
        if reference.kind not in trainer.RUNTIME_KINDS or not is_dns_name(reference.name):
            return None
        path = Resource(trainer.API_VERSION, reference.plural).path(
            reference.scope(job.key.namespace), reference.name
        )
        with suppress_status(404):
            runtime: Manifest = msgspec.json.decode(await self._api.request("GET", path))
            return runtime
        created_at = job.metadata.creation_timestamp
        if created_at and datetime.now(timezone.utc) < created_at + _RUNTIME_GRACE:
            raise KubeError(f"there is no {reference} yet")
        return None

    def _on_either_change(self, old: StoredJob | None, new: StoredJob | None, is_own_write: bool) -> None:
        changed = new or old
        assert changed
        place = changed.key.namespace, changed.key.name
        if changed.key.api_version == trainer.API_VERSION:
            state = self._backings.get(*place)
            self._notify_joined(old and _join(old, state), new and _join(new, state), False)
            return
        self._notify_joined(old, new, is_own_write)
        if changed.key.api_version == kubeflow.API_VERSION and (train_job := self._train_jobs.get(*place)):
            if not (old and new):  # Another PyTorchJob has another snapshot.
                self._validated.pop(train_job.key, None)
            self._notify_joined(_join(train_job, old), _join(train_job, new), is_own_write)


def _backing_key(key: JobKey) -> JobKey:
    return key._replace(api_version=kubeflow.API_VERSION)


def _decode(data: bytes) -> StoredJob:
    manifest: Manifest = msgspec.json.decode(data)
    stored = stored_job(backing.joined(manifest, None))
    return replace(stored, published_status=manifest.get("status", {}))


def _join(train_job: StoredJob, state: StoredJob | None) -> StoredJob:
    owner = state.metadata.controller if state else None
    if not (state and owner and owner.uid == train_job.metadata.uid):
        return replace(train_job, is_ours=False)
    return replace(
        train_job,
        metadata=replace(train_job.metadata, resource_version=f"{state.version}/{train_job.version}"),
        status=state.status,
        backing_document=state.document,
    )
