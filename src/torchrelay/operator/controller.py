"""The loop: a change to a job or its children queues the job, and a worker plans and acts."""

import asyncio
import logging
import signal
from contextlib import suppress
from datetime import datetime, timezone

import msgspec
from msgspec.structs import replace

from torchrelay import plan
from torchrelay.dialects import kubeflow
from torchrelay.kube import Api, ApiError, Config, KubeError
from torchrelay.kube.aio import AsyncApi, Cache
from torchrelay.kube.resources import DEPLOYMENTS, JOBS, PODS, SERVICES
from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import Job
from torchrelay.model.meta import Manifest, Meta
from torchrelay.model.pod import Deployment, Pod, Service
from torchrelay.operator.children import EXPECTATION_SECONDS, Children, JobKey
from torchrelay.operator.queue import KeyedQueue
from torchrelay.operator.recorder import Recorder
from torchrelay.operator.writer import Writer

log = logging.getLogger(__name__)

_WORKERS = 8


def check_access(api: Api, namespace: str | None) -> None:
    """Fail at start, and in one line, if there is no CRD or no right to list what the caches hold."""
    for resource in (JOBS, PODS, SERVICES, DEPLOYMENTS):
        api.request("GET", resource.path(namespace), params={"limit": "1"})


def serve(config: Config, namespace: str | None) -> None:
    """Run the jobs of one namespace, or of all, until SIGTERM or SIGINT."""

    async def until_signalled() -> None:
        async with AsyncApi(config) as api:
            running = asyncio.create_task(Controller(api, namespace).run())
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, running.cancel)
            with suppress(asyncio.CancelledError):
                await running

    asyncio.run(until_signalled())


class _Outdated(Exception):
    """The job has changed or gone since it was read. The watch will bring it back."""


class Controller:
    def __init__(self, api: AsyncApi, namespace: str | None) -> None:
        self._api = api
        self._namespace = namespace
        self._queue = KeyedQueue[JobKey]()
        self._jobs = Cache(api, JOBS.path(namespace), decode=_decode_job, on_change=self._on_job_change)
        self._pods = Children(api, PODS, Pod, namespace, self._queue.add)
        self._services = Children(api, SERVICES, Service, namespace, self._queue.add)
        self._deployments = Children(api, DEPLOYMENTS, Deployment, namespace, self._queue.add)
        self._children = (self._pods, self._services, self._deployments)
        self._writer = Writer(api, *self._children)
        self._recorder = Recorder(api)
        self._overwritten: dict[JobKey, set[str]] = {}
        """The versions of each job that our own status writes have replaced."""

    async def run(self) -> None:
        caches = (self._jobs, *(children.cache for children in self._children))

        async def work_once_synced() -> None:
            # With a cache still empty, every pod would look missing.
            for cache in caches:
                await cache.synced.wait()
            log.info("watching: server=%s namespace=%s", self._api.config.server, self._namespace or "(all)")
            await asyncio.gather(*(self._work() for _ in range(_WORKERS)))

        await asyncio.gather(*(cache.run() for cache in caches), self._recorder.run(), work_once_synced())

    def _on_job_change(self, old: Manifest | None, new: Manifest | None) -> None:
        metadata = (new or old or {})["metadata"]
        key = (metadata["namespace"], metadata["name"])
        if old and (new is None or new["metadata"]["uid"] != old["metadata"]["uid"]):
            self._recorder.forget(old["metadata"]["uid"])
            for children in self._children:
                children.forget(key)
        self._queue.add(key)

    async def _work(self) -> None:
        while True:
            key = await self._queue.take()
            succeeded = False
            try:
                succeeded = await self._reconcile(key)
            except _Outdated:
                succeeded = True
            except KubeError as error:
                log.warning("will retry: job=%s/%s error=%s", *key, error)
            except Exception:
                log.exception("will retry: job=%s/%s", *key)
            self._queue.done(key, failed=not succeeded)

    async def _reconcile(self, key: JobKey) -> bool:
        manifest = self._jobs.get(*key)
        # Planning from a status older than our own last write could undo it: remake a finished job's pods.
        if manifest and manifest["metadata"]["resourceVersion"] in self._overwritten.get(key, ()):
            return True
        self._overwritten.pop(key, None)
        if manifest is None or not kubeflow.is_ours(manifest):
            return True

        now = datetime.now(timezone.utc)
        try:
            job = kubeflow.to_job(manifest)
            job.check_runs_on_cluster()
        except InvalidJob as error:
            job = kubeflow.outline(manifest)
            decided = plan.plan_invalid(job, str(error), now)
        else:
            decided = plan.plan(job, self._observe(job), now)
        job = await self._record(job, decided)
        if decided.wake_at:
            self._queue.add_after(key, (decided.wake_at - datetime.now(timezone.utc)).total_seconds())
        if decided.actions:
            self._queue.add_after(key, EXPECTATION_SECONDS)
        outcome = await self._writer.carry_out(job, decided.actions)
        self._recorder.record(job.metadata, outcome.events)
        if outcome.refusal:
            await self._record(job, plan.plan_refused(job, outcome.refusal, now))
        return not outcome.failed

    def _observe(self, job: Job) -> plan.Observed:
        uid = job.metadata.uid
        tensorboard = next(
            (each for each in self._deployments.owned_by(uid) if each.name == job.tensorboard_name), None
        )
        return plan.Observed(self._pods.owned_by(uid), self._services.owned_by(uid), tensorboard)

    async def _record(self, job: Job, decided: plan.Plan) -> Job:
        """Store the plan's status if no one has changed the job meanwhile, then emit its events."""
        if decided.status != job.status:
            version = job.metadata.resource_version
            body = {
                "apiVersion": kubeflow.API_VERSION,
                "kind": kubeflow.KIND,
                "metadata": {"name": job.name, "namespace": job.namespace, "resourceVersion": version},
                "status": kubeflow.write_status(decided.status),
            }
            try:
                answer = await self._api.request(
                    "PUT", JOBS.path(job.namespace, job.name, "status"), body=body
                )
            except ApiError as error:
                if error.status in (404, 409):
                    raise _Outdated from error
                raise
            metadata = msgspec.convert(_decode_job(answer)["metadata"], Meta)
            if metadata.resource_version != version:
                self._overwritten.setdefault((job.namespace, job.name), set()).add(version)
            job = replace(job, metadata=metadata, status=decided.status)
        self._recorder.record(job.metadata, decided.events)
        return job


def _decode_job(data: bytes | msgspec.Raw) -> Manifest:
    manifest: Manifest = msgspec.json.decode(data)
    manifest["metadata"].pop("managedFields", None)
    return manifest
