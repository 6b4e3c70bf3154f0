"""Prometheus metrics: the operator's own, each job's, and those of the operators that it replaces.

Only the leader reports on jobs, so a sum over the replicas is correct.
"""

import heapq
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace
from typing import NamedTuple

import prometheus_client
from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, UnknownMetricFamily

from torchrelay.dialects.registry import DIALECTS
from torchrelay.explain.failure import failure_of
from torchrelay.model.job import Job
from torchrelay.model.status import CREATED, FAILED, RESTARTING, RUNNING, SUCCEEDED, JobStatus
from torchrelay.model.supervision import Supervision
from torchrelay.plan.supervised.causes import PLANNED
from torchrelay.protocol.messages import LastReport, last_advance

_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

MAX_JOBS = 1000
"""The most running jobs, and the most failed jobs, that get series of their own."""
_FAILURE_SHOWN_FOR = timedelta(hours=1)

_JOB_GAUGES = {
    "attempt": "The number of the job's newest attempt.",
    "retries_used": "What counts against its backoffLimit.",
    "step": "The highest step that it has reported.",
    "saved_step": "The step of its last checkpoint.",
    "total_steps": "The step at which it expects to end.",
    "steps_per_second": "The speed of the attempt that runs.",
    "idle_seconds": "How long the attempt that runs has made no progress.",
    "phase_limit_seconds": "How long the phase that it has declared may go without progress, or 0.",
    "waiting_seconds": "How long it has had too few ready pods for an attempt.",
}

_LEGACY_COUNTERS = {
    "created": "Jobs first seen.",
    "deleted": "Jobs deleted, by anyone.",
    "successful": "Jobs that succeeded.",
    "failed": "Jobs that failed, for any reason.",
    "restarted": "Restarts after a fault.",
}
_ON_ENTERING = {CREATED: "created", SUCCEEDED: "successful", FAILED: "failed"}
_KIND = "pytorchjob"
_MAX_LAUNCHES = 200
"""KubeDL labels its histograms by job, so only the newest are kept."""
MAX_EMPTY_NAMESPACES = 200
"""How many keep their counters once they have no jobs. A CI system may make one for each run."""


class Metrics:
    """Everything that `/metrics` serves. The reconciler updates it, on the event loop."""

    def __init__(self, contacts_of: Callable[[str], Mapping[str, LastReport]]) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = prometheus_client.CollectorRegistry()
        self.queue_delay = Histogram(
            "torchrelay_queue_delay_seconds",
            "From a change to its job's pass.",
            buckets=_BUCKETS,
            registry=registry,
        )
        self.reconcile_seconds = Histogram(
            "torchrelay_reconcile_seconds", "A pass over one job.", buckets=_BUCKETS, registry=registry
        )
        self.reconcile_errors = prometheus_client.Counter(
            "torchrelay_reconcile_errors", "Passes that will be retried.", registry=registry
        )
        prometheus_client.ProcessCollector(registry=registry)
        self._legacy = LegacyMetrics()
        self._jobs = JobGauges(contacts_of)

    def status_stored(self, before: Job, after: Job) -> None:
        self._legacy.status_stored(before, after, datetime.now(timezone.utc))

    def job_deleted(self, outline: Job) -> None:
        self._legacy.deleted(outline)
        self._jobs.deleted(outline)

    def render(self, leads: bool, queue_depth: int, jobs: Sequence[Job]) -> bytes:
        """Return all metrics in Prometheus' text format."""
        families = list(self._registry.collect())
        for name in ("torchrelay_leader", "pytorch_operator_is_leader"):
            families.append(GaugeMetricFamily(name, "1 on the replica that acts.", int(leads)))
        families.append(
            GaugeMetricFamily("torchrelay_queue_depth", "Jobs that wait for a pass.", queue_depth)
        )
        families += self._legacy.families(jobs)
        if leads:
            families += self._jobs.families(jobs, datetime.now(timezone.utc))
        return prometheus_client.generate_latest(SimpleNamespace(collect=lambda: families))


class _Failure(NamedTuple):
    at: datetime
    namespace: str
    name: str
    cause: str


class JobGauges:
    """Gauges of the jobs' state. They are computed at each scrape, so that no series outlives its job."""

    def __init__(self, contacts_of: Callable[[str], Mapping[str, LastReport]]) -> None:
        self._contacts_of = contacts_of
        self._failed_and_gone: deque[_Failure] = deque(maxlen=MAX_JOBS)

    def deleted(self, job: Job) -> None:
        """Remember a deleted job's failure, so that a short TTL cannot hide it from the next scrape."""
        if failure := _failure_of(job):
            self._failed_and_gone.append(failure)

    def families(self, jobs: Sequence[Job], now: datetime) -> Iterator[Metric]:
        by_state = GaugeMetricFamily("torchrelay_jobs", "Jobs by state.", labels=["job_namespace", "state"])
        for labels, count in Counter((job.namespace, job.status.state) for job in jobs).items():
            by_state.add_metric(labels, count)
        yield by_state

        failures = [*filter(None, map(_failure_of, jobs)), *self._failed_and_gone]
        recent = [each for each in failures if now - each.at < _FAILURE_SHOWN_FOR]
        failed = GaugeMetricFamily(
            "torchrelay_job_failed",
            "1 for an hour after a job fails.",
            labels=["job_namespace", "job_name", "cause"],
        )
        for which in {each[1:] for each in heapq.nlargest(MAX_JOBS, recent)}:  # A name may fail twice.
            failed.add_metric(which, 1)
        yield failed

        under_way = [job for job in jobs if job.status.supervision and not job.status.finished]
        yield from self._per_job(under_way, now)
        omitted = sum(max(len(each) - MAX_JOBS, 0) for each in (recent, under_way))
        yield GaugeMetricFamily("torchrelay_jobs_omitted", "Jobs left without series of their own.", omitted)

    def _per_job(self, jobs: Sequence[Job], now: datetime) -> Iterator[Metric]:
        gauges = {
            name: GaugeMetricFamily(f"torchrelay_job_{name}", text, labels=["job_namespace", "job_name"])
            for name, text in _JOB_GAUGES.items()
        }
        slow = GaugeMetricFamily(
            "torchrelay_job_slowness_ratio",
            "The share of its time that it loses to a slow rank, or to waiting for data.",
            labels=["job_namespace", "job_name", "kind", "cause", "rank", "node"],
        )
        # Past the limit the largest jobs keep theirs. The two dialects may each have a job of one name.
        largest = heapq.nlargest(
            MAX_JOBS, jobs, key=lambda job: (not job.suspended, job.size, job.metadata.uid)
        )
        for labels, job in {(job.namespace, job.name): job for job in reversed(largest)}.items():
            assert job.status.supervision
            for name, value in _gauge_values(
                job.status.supervision, self._contacts_of(job.metadata.uid), now
            ).items():
                if value is not None:
                    gauges[name].add_metric(labels, value)
            if found := job.status.supervision.slowness:
                rank = "" if found.rank is None else str(found.rank)
                slow.add_metric(
                    [*labels, found.kind, found.cause, rank, found.node], found.cost_percent / 100
                )
        yield from (*gauges.values(), slow)


def _gauge_values(
    state: Supervision, contacts: Mapping[str, LastReport], now: datetime
) -> dict[str, float | None]:
    attempt = state.attempt
    figures: dict[str, float | None] = {
        "attempt": attempt.number if attempt else 0,
        "retries_used": state.retries_used,
        "step": state.step,
        "saved_step": state.saved_step,
        "waiting_seconds": (now - state.waiting_since).total_seconds() if state.waiting_since else None,
    }
    if progress := state.current_progress:
        figures |= {"total_steps": progress.total_steps, "steps_per_second": progress.steps_per_second}
    number = attempt.number if attempt and not attempt.ended_at else None
    if members := [each for each in contacts.values() if each.report.attempt == number]:
        figures["idle_seconds"] = max((now - last_advance(members)).total_seconds(), 0)
        figures["phase_limit_seconds"] = max(each.report.progress.phase_limit for each in members)
    return figures


def _failure_of(job: Job) -> _Failure | None:
    status = job.status
    if not (status.holds(FAILED) and status.current and status.finished_at):
        return None
    last = status.supervision.last_cause if status.supervision else None
    # The last fault may be long past, as when a deadline ends a job that waits.
    cause = last.kind if last and failure_of(status).is_last_cause else status.current.reason
    return _Failure(status.finished_at, job.namespace, job.name, cause)


def counters_to_increment(before: JobStatus, after: JobStatus) -> list[str]:
    """Return the names of the counters that this change of status increments."""
    found = [name for state, name in _ON_ENTERING.items() if after.holds(state) and not before.holds(state)]
    return [*found, "restarted"] if _has_restarted(before, after) else found


def _has_restarted(before: JobStatus, after: JobStatus) -> bool:
    old, new = before.supervision, after.supervision
    if not (old and new):
        return after.holds(RESTARTING) and not before.holds(RESTARTING)
    # One pass can end an attempt and start the next, and then the job is never seen `Restarting`.
    cause = new.last_cause
    is_new = cause != old.last_cause or new.pod_round > old.pod_round
    return bool(is_new and cause and cause.kind not in PLANNED and not after.finished)


class LegacyMetrics:
    """The metrics of both Kubeflow operators and of KubeDL, under their names, for existing dashboards."""

    def __init__(self) -> None:
        self._kubeflow: dict[str, Counter[str]] = {}
        """The counters by namespace, least recently used first."""
        self._by_kind = Counter[str]()
        """KubeDL's counters, which have no namespace label."""
        self._first_pod = _LaunchDelays("first_pod")
        self._all_pods = _LaunchDelays("all_pods")

    def status_stored(self, before: Job, after: Job, now: datetime) -> None:
        self._counts(after).update(counters_to_increment(before.status, after.status))
        if _is_counted_by_kind(after) and not before.status.holds(RESTARTING):
            for launches, needed in (
                (self._first_pod, 1),
                (self._all_pods, after.size + bool(after.ai_master)),
            ):
                if _active(before) < needed <= _active(after):
                    launches.observe(after, now)

    def deleted(self, job: Job) -> None:
        self._counts(job)["deleted"] += 1
        for launches in (self._first_pod, self._all_pods):
            launches.forget(job.metadata.uid)

    def families(self, jobs: Sequence[Job]) -> Iterator[Metric]:
        for job in jobs:
            self._counts(job)  # A counter must be seen at 0, or `increase` misses its first step.
        in_use = {job.namespace for job in jobs}
        empty = [namespace for namespace in self._kubeflow if namespace not in in_use]
        for namespace in empty[:-MAX_EMPTY_NAMESPACES]:
            del self._kubeflow[namespace]
        for name, text in _LEGACY_COUNTERS.items():
            newer = CounterMetricFamily(
                f"training_operator_jobs_{name}", text, labels=["job_namespace", "framework"]
            )
            older = CounterMetricFamily(f"pytorch_operator_jobs_{name}", text, labels=["job_namespace"])
            for namespace, counts in self._kubeflow.items():
                newer.add_metric([namespace, "pytorch"], counts[name])
                older.add_metric([namespace], counts[name])
            # Untyped, as the library would add `_total` to a counter's name.
            kubedl = UnknownMetricFamily(f"kubedl_jobs_{name}", text, labels=["kind"])
            kubedl.add_metric([_KIND], self._by_kind[name])
            yield from (newer, older, kubedl)
        states = Counter(job.status.state for job in jobs if _is_counted_by_kind(job))
        for name, state in (("running", RUNNING), ("pending", CREATED)):
            gauge = GaugeMetricFamily(f"kubedl_jobs_{name}", f"Jobs that are {name}.", labels=["kind"])
            gauge.add_metric([_KIND], states[state])
            yield gauge
        yield from self._first_pod.histogram.collect()
        yield from self._all_pods.histogram.collect()

    def _counts(self, job: Job) -> Counter[str]:
        if _is_counted_by_kind(job):
            return self._by_kind
        counts = self._kubeflow[job.namespace] = self._kubeflow.pop(job.namespace, Counter())
        return counts


class _LaunchDelays:
    """One of KubeDL's launch delay histograms. Each job is observed once."""

    def __init__(self, which: str) -> None:
        self.histogram = Histogram(
            f"kubedl_jobs_{which}_launch_delay_seconds",
            f"From a job's creation to its {which.replace('_', ' ')} running.",
            ["kind", "name", "namespace", "uid"],
            registry=None,
        )
        self._labels: dict[str, tuple[str, ...]] = {}

    def observe(self, job: Job, now: datetime) -> None:
        uid, created_at = job.metadata.uid, job.metadata.creation_timestamp
        if created_at and uid not in self._labels:
            self._labels[uid] = (_KIND, job.name, job.namespace, uid)
            self.histogram.labels(*self._labels[uid]).observe(max((now - created_at).total_seconds(), 0))
            if len(self._labels) > _MAX_LAUNCHES:
                self.forget(next(iter(self._labels)))

    def forget(self, uid: str) -> None:
        if labels := self._labels.pop(uid, None):
            self.histogram.remove(*labels)


def _is_counted_by_kind(job: Job) -> bool:
    return DIALECTS[job.api_version].HAS_METRICS_BY_KIND


def _active(job: Job) -> int:
    return sum(role.active for role in job.status.replica_statuses.values())
