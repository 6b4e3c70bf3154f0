"""The loop: a change to a job or its children queues the job, and a worker plans and acts."""

import asyncio
import logging
import signal
import tempfile
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from torchrelay import plan
from torchrelay.coordinator import Coordinator
from torchrelay.dialects import kubeflow
from torchrelay.kube import Api, ApiError, Config, KubeError, Unreachable
from torchrelay.kube.aio import AsyncApi, Cache
from torchrelay.kube.resources import DEPLOYMENTS, JOBS, PODS, SERVICES
from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import Job
from torchrelay.model.meta import Manifest, Meta
from torchrelay.model.node import BAD_CONDITIONS
from torchrelay.model.pod import Deployment, Pod, Service
from torchrelay.model.status import WARNING, Event
from torchrelay.operator.children import EXPECTATION_SECONDS, Children, JobKey
from torchrelay.operator.listener import Listener, listen
from torchrelay.operator.nodes import NodeHealth
from torchrelay.operator.queue import KeyedQueue
from torchrelay.operator.recorder import Recorder
from torchrelay.operator.writer import Writer

log = logging.getLogger(__name__)

_WORKERS = 8
_OLD_CRD = "the cluster's CRD drops a supervised job's status; run 'torchrelay install --crds-only'"


def check_access(api: Api, namespace: str | None) -> None:
    """Fail at start, and in one line, if there is no CRD or no right to list what the caches hold."""
    for resource in (JOBS, PODS, SERVICES, DEPLOYMENTS):
        api.request("GET", resource.path(namespace), params={"limit": "1"})


def serve(
    config: Config,
    namespace: str | None,
    listener: Listener | None = None,
    bad_conditions: Collection[str] = BAD_CONDITIONS,
) -> None:
    """Run the jobs of one namespace, or of all, until SIGTERM or SIGINT.

    With no `listener`, the coordinator has the default address and a key that is not kept.
    """
    if listener is None:
        with tempfile.TemporaryDirectory() as folder:
            listener = listen(config, None, Path(folder, "key.pem"))

    async def until_signalled() -> None:
        async with AsyncApi(config) as api:
            running = asyncio.create_task(Controller(api, namespace, listener, bad_conditions).run())
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, running.cancel)
            with suppress(asyncio.CancelledError):
                await running

    asyncio.run(until_signalled())


class _Outdated(Exception):
    """The job has changed or gone since it was read. The watch will bring it back."""


class Controller:
    def __init__(
        self, api: AsyncApi, namespace: str | None, listener: Listener, bad_conditions: Collection[str]
    ) -> None:
        self._api = api
        self._namespace = namespace
        self._queue = KeyedQueue[JobKey]()
        self._jobs = Cache(api, JOBS.path(namespace), decode=_decode_job, on_change=self._on_job_change)
        self._pods = Children(api, PODS, Pod, namespace, self._queue.add)
        self._services = Children(api, SERVICES, Service, namespace, self._queue.add)
        self._deployments = Children(api, DEPLOYMENTS, Deployment, namespace, self._queue.add)
        self._children = (self._pods, self._services, self._deployments)
        self._site = plan.Site(coordinator=listener.endpoint)
        self._coordinator = Coordinator(listener.socket, listener.tls)
        self._supervised: set[JobKey] = set()
        self._nodes = NodeHealth(api, bad_conditions, self._wake_supervised)
        self._writer = Writer(api, self._site, *self._children)
        self._recorder = Recorder(api)
        self._overwritten: dict[JobKey, set[str]] = {}
        """The versions of each job that our own status writes have replaced."""

    async def run(self) -> None:
        caches = (self._jobs, *(children.cache for children in self._children))

        async def work_once_synced() -> None:
            # With a cache still empty, every pod would look missing.
            for cache in caches:
                await cache.synced.wait()
            log.info(
                "watching: server=%s namespace=%s coordinator=%s",
                self._api.config.server,
                self._namespace or "(all)",
                self._site.coordinator,
            )
            workers = (self._work() for _ in range(_WORKERS))
            await asyncio.gather(*workers, self._coordinator.run(), self._nodes.run())

        await asyncio.gather(*(cache.run() for cache in caches), self._recorder.run(), work_once_synced())

    def _on_job_change(self, old: Manifest | None, new: Manifest | None) -> None:
        metadata = (new or old or {})["metadata"]
        key = (metadata["namespace"], metadata["name"])
        if old and (new is None or new["metadata"]["uid"] != old["metadata"]["uid"]):
            for keeper in (self._recorder, self._coordinator, self._writer):
                keeper.forget(old["metadata"]["uid"])
            self._supervised.discard(key)
            for children in self._children:
                children.forget(key)
        self._queue.add(key)

    def _wake_supervised(self) -> None:
        for key in self._supervised:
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
                if isinstance(error, Unreachable):
                    self._coordinator.doubt_silence()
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
        except InvalidJob as error:
            job = kubeflow.outline(manifest)
            decided = plan.plan_invalid(job, str(error), now)
        else:
            decided = plan.plan(job, self._observe(job), now, self._site)
        job = await self._record(job, decided)
        self._coordinator.direct(job.metadata.uid, decided.orders)
        if decided.wake_at:
            self._queue.add_after(key, (decided.wake_at - datetime.now(timezone.utc)).total_seconds())
        if decided.actions:
            self._queue.add_after(key, EXPECTATION_SECONDS)
        outcome = await self._writer.carry_out(job, decided.actions)
        self._recorder.record(job.metadata, outcome.events)
        if outcome.has_news:
            self._queue.add(key)
        if outcome.refusal:
            await self._record(job, plan.plan_refused(job, outcome.refusal, now))
        return not outcome.failed

    def _observe(self, job: Job) -> plan.Observed:
        uid = job.metadata.uid
        tensorboard = next(
            (each for each in self._deployments.owned_by(uid) if each.name == job.tensorboard_name), None
        )
        pods = self._pods.owned_by(uid)
        if state := job.status.supervision:
            key = (job.namespace, job.name)
            self._supervised.add(key)
            uids = {pod.metadata.uid for pod in pods}
            self._coordinator.admit(uid, state.credential, uids, partial(self._queue.add, key))
        return plan.Observed(
            pods,
            self._services.owned_by(uid),
            tensorboard,
            agents=self._coordinator.contacts(uid),
            listening_since=self._coordinator.listening_since(uid),
            credential=self._writer.credentials.get(uid, ""),
            unhealthy_nodes=self._nodes.problems,
        )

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
            stored = _decode_job(answer)
            metadata = msgspec.convert(stored["metadata"], Meta)
            if metadata.resource_version != version:
                self._overwritten.setdefault((job.namespace, job.name), set()).add(version)
            if decided.status.supervision and "supervision" not in stored["status"]:
                self._recorder.record(metadata, [Event(type=WARNING, reason="OutdatedCRD", message=_OLD_CRD)])
                raise KubeError(_OLD_CRD)
            job = replace(job, metadata=metadata, status=decided.status)
        self._recorder.record(job.metadata, decided.events)
        return job


def _decode_job(data: bytes | msgspec.Raw) -> Manifest:
    manifest: Manifest = msgspec.json.decode(data)
    manifest["metadata"].pop("managedFields", None)
    return manifest
