"""Prometheus metrics: the operator's own, each job's, and those of the operators that it replaces.

Only the leader reports on jobs, so a sum over the replicas is correct.
"""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timezone

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from torchrelay.model.job import Job
from torchrelay.operator.controller import Controller
from torchrelay.operator.metrics.inherited import LegacyMetrics
from torchrelay.operator.metrics.jobs import JobGauges
from torchrelay.operator.reconciler import Observer
from torchrelay.protocol.messages import Contact

_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Observer):
    def __init__(
        self, contacts_of: Callable[[str], Mapping[str, Contact]], leads: Callable[[], bool]
    ) -> None:
        self._leads = leads
        self._queue_delay = Histogram(
            "torchrelay_queue_delay_seconds",
            "From a change to its job's pass.",
            buckets=_BUCKETS,
            registry=None,
        )
        self._reconcile = Histogram(
            "torchrelay_reconcile_seconds", "A pass over one job.", buckets=_BUCKETS, registry=None
        )
        self._errors = Counter("torchrelay_reconcile_errors", "Passes that will be retried.", registry=None)
        self._process = ProcessCollector(registry=None)
        self._legacy = LegacyMetrics()
        self._jobs = JobGauges(contacts_of)

    def queue_delay(self, seconds: float) -> None:
        self._queue_delay.observe(seconds)

    def reconciled(self, seconds: float, failed: bool) -> None:
        self._reconcile.observe(seconds)
        if failed:
            self._errors.inc()

    def recorded(self, before: Job, after: Job) -> None:
        self._legacy.recorded(before, after, datetime.now(timezone.utc))

    def job_deleted(self, outline: Job) -> None:
        self._legacy.deleted(outline)
        self._jobs.deleted(outline)

    def render(self, controller: Controller) -> bytes:
        return generate_latest(_FixedRegistry(list(self._families(controller))))

    def _families(self, controller: Controller) -> Iterator[Metric]:
        leads = self._leads()
        for collector in (self._queue_delay, self._reconcile, self._errors, self._process):
            yield from collector.collect()
        for name in ("torchrelay_leader", "pytorch_operator_is_leader"):
            yield GaugeMetricFamily(name, "1 on the replica that acts.", int(leads))
        depth = controller.queue_depth if leads else 0
        yield GaugeMetricFamily("torchrelay_queue_depth", "Jobs that wait for a pass.", depth)
        jobs = list(controller.outlines()) if leads else []
        yield from self._legacy.families(jobs)
        if leads:
            yield from self._jobs.families(jobs, datetime.now(timezone.utc))


class _FixedRegistry(CollectorRegistry):
    """A registry of metrics that are already collected."""

    def __init__(self, families: list[Metric]) -> None:
        super().__init__()
        self._families = families

    def collect(self) -> Iterator[Metric]:
        for family in self._families:
            # The library adds the time at which each series began, as one more series.
            family.samples = [each for each in family.samples if each.name != f"{family.name}_created"]
            yield family
