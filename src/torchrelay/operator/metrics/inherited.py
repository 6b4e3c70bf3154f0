"""The metrics of both Kubeflow operators and of KubeDL, under their names, for existing dashboards."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime

from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, UnknownMetricFamily

from torchrelay.dialects.registry import DIALECTS
from torchrelay.model.job import Job
from torchrelay.model.status import CREATED, FAILED, RESTARTING, RUNNING, SUCCEEDED, JobStatus
from torchrelay.plan.supervised.causes import PLANNED

_HELP = {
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
    def __init__(self) -> None:
        self._kubeflow: dict[str, Counter[str]] = {}
        """The counters by namespace, least recently used first."""
        self._by_kind = Counter[str]()
        """KubeDL's counters, which have no namespace label."""
        self._first_pod = _LaunchDelays("first_pod")
        self._all_pods = _LaunchDelays("all_pods")

    def recorded(self, before: Job, after: Job, now: datetime) -> None:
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
        for name, text in _HELP.items():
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
