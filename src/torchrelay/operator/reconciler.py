"""The reconcile loop: a change queues its job, and a worker plans, stores the status and submits writes."""

import asyncio
import logging
import time
from collections.abc import Iterable
from datetime import datetime, timezone
from functools import partial
from itertools import chain, count

from msgspec.structs import replace

from torchrelay import plan
from torchrelay.coordinator import Coordinator
from torchrelay.dialects import registry
from torchrelay.kube import ApiError, KubeError, Unreachable
from torchrelay.kube.async_client import AsyncApi, wait_until
from torchrelay.kube.request import retry_after_of
from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import Job
from torchrelay.model.meta import Child
from torchrelay.model.status import WARNING, Event
from torchrelay.operator.events import EventRecorder
from torchrelay.operator.informers.children import NO_OWNER, OwnedInformers
from torchrelay.operator.informers.jobs import JobInformer, JobKey, StaleJob, StoredJob, key_of
from torchrelay.operator.informers.nodes import NodeInformer
from torchrelay.operator.metrics import Metrics
from torchrelay.operator.task_group import run_together
from torchrelay.operator.workqueue import WorkQueue
from torchrelay.operator.write_scheduler import EXPECTATION_SECONDS, WriteScheduler
from torchrelay.operator.writes import JOB, WriteFactory
from torchrelay.plan.replicas import is_active

log = logging.getLogger(__name__)

_REST_PER_PLANNING = 2
"""After planning, a job waits this many times as long, so that none takes over a third of the CPU."""
_SHORTEST_REST_SECONDS = 0.004
_NOT_CHILDREN = (plan.CreateCredential, plan.PatchNode)
"""Actions that bypass the write scheduler, because no informer of children would show their effect."""
_OLD_CRD = "the cluster's CRD drops a supervised job's status; run 'torchrelay install --crds-only'"
_NO_HISTORY = "the cluster's CRD drops the job's history or progress; run 'torchrelay install --crds-only'"


class Reconciler:
    """Reconciles jobs for one term as leader.

    Its state is valid only while no other operator acts, so each term gets a new one.
    """

    def __init__(
        self,
        api: AsyncApi,
        planner_config: plan.PlannerConfig,
        jobs: JobInformer,
        owned: OwnedInformers,
        nodes: NodeInformer,
        coordinator: Coordinator,
        metrics: Metrics,
        workers_per_namespace: int,
    ) -> None:
        self.queue = WorkQueue[JobKey](
            lambda key: key.namespace, self._priority_of, metrics.queue_delay.observe, workers_per_namespace
        )
        # A namespace whose passes hang, as on a dead webhook, leaves room for the rest.
        self._workers = 2 * workers_per_namespace
        self._planner_config = planner_config
        self._jobs = jobs
        self._owned = owned
        self._nodes = nodes
        self._coordinator = coordinator
        self._metrics = metrics
        self._may_write = api.may_write
        self._writes = WriteFactory(api, planner_config, jobs, owned)
        self._scheduler = WriteScheduler(self.queue, self._priority_of, self._emit, coordinator.reset_silence)
        self._recorder = EventRecorder(api, self._scheduler.has_backlog)
        self._supervised: dict[str, JobKey] = {}
        """The keys of supervised jobs, by UID."""
        self._credentials: dict[str, str] = {}
        """The hash of the token in each job's new Secret, by the job's UID."""
        self._planning_seconds: dict[JobKey, float] = {}
        self._arrivals: dict[JobKey, int] = {}
        """The order of the jobs that were submitted in this term."""
        self._arrival_numbers = count(1)

    async def run(self) -> None:
        self.enqueue_all()
        try:
            await run_together(self._recorder.run(), *(self._work() for _ in range(self._workers)))
        finally:
            self._scheduler.stop()
            for uid in self._supervised:
                self._coordinator.forget(uid)

    def enqueue_all(self) -> None:
        """Queue every job, and every pod's owner, which may have been deleted while no operator ran."""
        for key in chain((stored.key for stored in self._jobs), self._owned.pods.jobs()):
            self.queue.add(key)

    def enqueue_supervised(self) -> None:
        for key in self._supervised.values():
            self.queue.add(key)

    def on_job_change(self, old: StoredJob | None, new: StoredJob | None, is_own_write: bool) -> None:
        changed = new or old
        assert changed
        if old is None:
            self._arrivals[changed.key] = next(self._arrival_numbers)
        if is_own_write:
            self._scheduler.enqueue_when_settled(changed.key)
        else:
            self.queue.add(changed.key)
        if old and (new is None or new.metadata.uid != old.metadata.uid):
            self._forget(old.key, old.metadata.uid)
            if old.is_ours:
                self._metrics.job_deleted(self._jobs.outline(old))

    def on_child_change(self, key: JobKey, kind: str, old: Child | None, new: Child | None) -> None:
        changed = new or old
        assert changed
        if self._scheduler.observe_change(key, kind, changed.name) and old is None:
            self._scheduler.enqueue_when_settled(key)
        else:
            self.queue.add(key)

    def _priority_of(self, key: JobKey) -> int:
        return self._arrivals.get(key, 0)

    def _forget(self, key: JobKey, uid: str) -> None:
        self._arrivals.pop(key, None)
        self._scheduler.forget(key)
        self._recorder.forget(uid)
        self._coordinator.forget(uid)
        self._supervised.pop(uid, None)
        self._credentials.pop(uid, None)

    async def _work(self) -> None:
        while True:
            key = await self.queue.take()
            await wait_until(self._may_write)
            started, done, failed, retry_after = time.monotonic(), False, True, 0.0
            try:
                await self._reconcile(key)
                done, failed = True, False
            except StaleJob:
                failed = False
            except KubeError as error:
                log.warning("will retry", extra={"job": key, "error": error})
                if isinstance(error, Unreachable):
                    self._coordinator.reset_silence()
                retry_after = retry_after_of(error)
            except Exception:
                log.exception("will retry", extra={"job": key})
            rest = max(retry_after, _REST_PER_PLANNING * self._planning_seconds.pop(key, 0))
            self.queue.done(key, failed=not done, rest=rest if rest >= _SHORTEST_REST_SECONDS else 0)
            self._metrics.reconcile_seconds.observe(time.monotonic() - started)
            if failed:
                self._metrics.reconcile_errors.inc()
            await asyncio.sleep(0)  # A pass with nothing to store never waits, and the watches must go on.

    async def _reconcile(self, key: JobKey) -> None:
        await self._jobs.prepare(key)
        orphans = await self._plan_orphans(key)
        stored = self._jobs.get(key)
        if stored is None or not stored.is_ours:
            writes = (self._writes.of(None, action) for action in orphans)
            self._scheduler.submit(key, None, self._scheduler.prepare(key, writes))
            return

        started = time.thread_time()
        job, decided = self._plan(stored)
        actions = [*orphans, *(each for each in decided.actions if not isinstance(each, _NOT_CHILDREN))]
        planned = replace(job, status=decided.status)  # Pods are rendered from what this plan records.
        chains = self._scheduler.prepare(key, (self._writes.of(planned, action) for action in actions))
        self._planning_seconds[key] = time.thread_time() - started

        job = await self._store_status(job, decided)
        self._coordinator.set_orders(job.metadata.uid, decided.orders)
        if (JOB, job.name) in chains:  # These name the resourceVersion, which has just changed.
            own = (each for each in actions if isinstance(each, plan.PatchJob | plan.DeleteJob))
            chains[JOB, job.name] = [self._writes.of(job, action) for action in own]
        self._scheduler.submit(key, job, chains)
        if decided.wake_at:
            self.queue.add_after(key, (decided.wake_at - datetime.now(timezone.utc)).total_seconds())
        if actions:
            self.queue.add_after(key, EXPECTATION_SECONDS)
        for action in decided.actions:
            if isinstance(action, plan.CreateCredential):
                await self._create_credential(job)
            elif isinstance(action, plan.PatchNode):
                await self._nodes.patch(action)

    async def _plan_orphans(self, key: JobKey) -> tuple[plan.Action, ...]:
        """Return the actions for pods whose job no longer exists."""
        stored, owners = self._jobs.get(key), self._owned.pods.by_owner(key)
        suspects = {
            uid: actions
            for uid, pods in owners.items()
            if not (stored and uid == stored.metadata.uid) and (actions := plan.plan_orphans(pods.values()))
        }
        if suspects.keys() - {NO_OWNER}:
            # Their job may be one that the cache has yet to show, or that is hidden from us.
            try:
                if living := await self._jobs.uid_of(key):
                    suspects.pop(living, None)
            except ApiError as error:
                if error.status != 403:
                    raise
                return suspects.get(NO_OWNER, ())
        return tuple(chain.from_iterable(suspects.values()))

    def _plan(self, stored: StoredJob) -> tuple[Job, plan.Plan]:
        now = datetime.now(timezone.utc)
        try:
            job = self._jobs.job(stored)
        except InvalidJob as error:
            job = self._jobs.outline(stored)
            suspended = registry.to_suspended_job(stored.manifest()) if job.status.start_time else None
            if suspended is None:
                return job, plan.plan_invalid(job, str(error), now, self._observe(job))
            job = replace(
                suspended, metadata=job.metadata, status=job.status, published_status=job.published_status
            )
        if refusal := self._scheduler.take_rejection(stored.key, job.metadata.generation):
            decided = plan.plan_refused(job, refusal, now)
            if decided.status != job.status:
                return job, decided
        return job, plan.plan(job, self._observe(job), now, self._planner_config)

    def _observe(self, job: Job) -> plan.Observed:
        key, uid, owned = key_of(job), job.metadata.uid, self._owned
        pods = list(owned.pods.owned_by(key, uid).values())
        if state := job.status.supervision:
            self._supervised[uid] = key
            uids = {pod.metadata.uid for pod in pods}
            self._coordinator.admit(uid, state.credential, uids, partial(self.queue.add, key))
            running = (pod for pod in pods if is_active(pod) and not pod.is_cut_off)
            self._coordinator.set_nodes(uid, {pod.metadata.uid: pod.spec.node_name for pod in running})
        return plan.Observed(
            pods,
            list(owned.services.owned_by(key, uid).values()),
            owned.deployments.owned_by(key, uid).get(job.tensorboard_name),
            agents=self._coordinator.contacts(uid),
            departed=self._coordinator.departed(uid),
            listening_since=self._coordinator.listening_since(uid),
            credential=self._credentials.get(uid, ""),
            nodes=self._nodes.observe(),
            unavailable_kinds=[each.kind for each in owned.auxiliary_resources if each.refusal],
            pod_refusal=self._scheduler.pod_refusal(key),
            is_cut_off=self._coordinator.is_cut_off(),
            load=self._coordinator.load(),
            auxiliary_resources=[
                each for kind in owned.auxiliary_resources for each in kind.owned_by(key, uid).values()
            ],
        )

    async def _store_status(self, job: Job, decided: plan.Plan) -> Job:
        """Store the plan's status if no one has changed the job meanwhile, then emit its events."""
        if decided.status != job.status:
            stored = await self._jobs.store_status(job, decided.status)
            wanted, kept = decided.status.supervision, stored.status.supervision
            if wanted and not kept:
                self._emit(job, [Event(type=WARNING, reason="OutdatedCRD", message=_OLD_CRD)])
                raise KubeError(_OLD_CRD)
            if (
                wanted
                and kept
                and ((wanted.history and not kept.history) or (wanted.progress and not kept.progress))
            ):
                self._emit(job, [Event(type=WARNING, reason="OutdatedCRD", message=_NO_HISTORY)])
            before, job = job, replace(job, metadata=stored.metadata, status=decided.status)
            self._metrics.status_stored(before, job)
        self._emit(job, decided.events)
        return job

    def _emit(self, job: Job, events: Iterable[Event]) -> None:
        self._recorder.record(job, events)
        if not self._jobs.has(job):  # It was deleted during a write.
            self._recorder.forget(job.metadata.uid)

    async def _create_credential(self, job: Job) -> None:
        try:
            self._credentials[job.metadata.uid] = await self._writes.create_credential(job)
        except KubeError as error:
            self._emit(job, [Event(type=WARNING, reason="FailedCreateSecret", message=str(error))])
            raise
        self.queue.add(key_of(job))  # No watch shows a Secret.
