"""The controller: informers that every replica runs, and the reconciler that only the leader runs."""

import asyncio
import logging
from collections.abc import Collection
from typing import Any

from torchrelay import plan
from torchrelay.coordinator import Coordinator
from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.informer import Informer
from torchrelay.model.meta import Child
from torchrelay.model.node import BAD_CONDITIONS
from torchrelay.operator.informers.children import OwnedInformers
from torchrelay.operator.informers.jobs import JobInformer, JobKey, StoredJob
from torchrelay.operator.informers.nodes import NodeInformer
from torchrelay.operator.informers.train_jobs import TrainJobInformer
from torchrelay.operator.metrics import Metrics
from torchrelay.operator.reconciler import Reconciler
from torchrelay.operator.task_group import run_together
from torchrelay.protocol import bundle

log = logging.getLogger(__name__)

DEFAULT_WORKERS = 8


class Controller:
    """Connects the informers to the reconciler, which takes `workers` jobs of a namespace at a time."""

    def __init__(
        self,
        api: AsyncApi,
        namespace: str | None,
        planner_config: plan.PlannerConfig,
        coordinator: Coordinator,
        *,
        bad_conditions: Collection[str] = BAD_CONDITIONS,
        workers: int = DEFAULT_WORKERS,
        train_jobs: bool = False,
    ) -> None:
        self.synced = asyncio.Event()
        """Set once `watch` has listed every resource that exists and that the operator may list."""
        self.metrics = Metrics(coordinator.contacts)
        self._api = api
        self._namespace = namespace
        self._planner_config = planner_config
        self._coordinator = coordinator
        self._jobs = (TrainJobInformer if train_jobs else JobInformer)(api, namespace, self._on_job_change)
        self._owned = OwnedInformers(
            api, namespace, planner_config.gang_scheduler, self._on_child_change, self._on_new_kind
        )
        self._nodes = NodeInformer(api, bad_conditions, self._on_node_change)
        self._workers = workers
        self._reconciler: Reconciler | None = None

    def render_metrics(self) -> bytes:
        """Return the metrics. Only the leader reports on jobs."""
        leads = self._api.may_write()
        depth = len(self._reconciler.queue) if leads and self._reconciler else 0
        jobs = [self._jobs.outline(stored) for stored in self._jobs if leads and stored.is_ours]
        return self.metrics.render(leads, depth, jobs)

    async def watch(self) -> None:
        """Run the informers until cancelled. This writes nothing."""
        informers: list[Informer[Any]] = [*self._jobs.informers.values(), *self._nodes.informers]
        informers += [informer for children in self._owned for informer in children.informers]

        async def wait_for_sync() -> None:
            for informer in informers:
                await informer.synced.wait()
            self.synced.set()

        await run_together(
            *(informer.run() for informer in informers),
            *(children.confirm_deletions() for children in self._owned),
            wait_for_sync(),
        )

    async def lead(self) -> None:
        """Run the coordinator and the reconciler until cancelled. It may be called again afterwards."""
        # A standby's watch may lag, and a pod that the last leader counted would then look lost.
        informers: list[Informer[Any]] = [*self._jobs.informers.values(), *self._owned.pods.informers]
        await run_together(*(informer.relist() for informer in informers))
        await asyncio.to_thread(bundle.build)  # It is cached, so that no job need await it.
        await self.synced.wait()
        log.info(
            "watching",
            extra={
                "server": self._api.config.server,
                "namespace": self._namespace or "(all)",
                "coordinator": self._planner_config.coordinator,
            },
        )
        self._reconciler = Reconciler(
            self._api,
            self._planner_config,
            self._jobs,
            self._owned,
            self._nodes,
            self._coordinator,
            self.metrics,
            self._workers,
        )
        try:
            await run_together(self._coordinator.run(), self._reconciler.run())
        finally:
            self._reconciler = None

    def _on_job_change(self, old: StoredJob | None, new: StoredJob | None, is_own_write: bool) -> None:
        if self._reconciler:
            self._reconciler.on_job_change(old, new, is_own_write)

    def _on_child_change(self, key: JobKey, kind: str, old: Child | None, new: Child | None) -> None:
        if self._reconciler:
            self._reconciler.on_child_change(key, kind, old, new)

    def _on_new_kind(self) -> None:
        if self._reconciler:
            self._reconciler.enqueue_all()

    def _on_node_change(self) -> None:
        if self._reconciler:
            self._reconciler.enqueue_supervised()
