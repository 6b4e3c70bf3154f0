"""Gauges of the jobs' state. They are computed at each scrape, so that no series outlives its job."""

import heapq
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric

from torchrelay.explain.failure import failure_of
from torchrelay.model.job import Job
from torchrelay.model.status import FAILED
from torchrelay.model.supervision import Supervision
from torchrelay.protocol.messages import Contact, last_advance

MAX_JOBS = 1000
"""How many jobs that run get series of their own, and how many that failed."""
_FAILURE_SHOWN_FOR = timedelta(hours=1)

_HELP = {
    "attempt": "The number of the job's newest attempt.",
    "retries_used": "What counts against its backoffLimit.",
    "step": "The highest step that it has reported.",
    "saved_step": "The step of its last checkpoint.",
    "idle_seconds": "How long the attempt that runs has made no progress.",
    "phase_limit_seconds": "How long the phase that it has declared may go without progress, or 0.",
    "waiting_seconds": "How long it has had too few ready pods for an attempt.",
}


class _Failure(NamedTuple):
    at: datetime
    namespace: str
    name: str
    cause: str


class JobGauges:
    def __init__(self, contacts_of: Callable[[str], Mapping[str, Contact]]) -> None:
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
            for name, text in _HELP.items()
        }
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
        yield from gauges.values()


def _gauge_values(
    state: Supervision, contacts: Mapping[str, Contact], now: datetime
) -> dict[str, float | None]:
    attempt = state.attempt
    figures: dict[str, float | None] = {
        "attempt": attempt.number if attempt else 0,
        "retries_used": state.retries_used,
        "step": state.step,
        "saved_step": state.saved_step,
        "waiting_seconds": (now - state.waiting_since).total_seconds() if state.waiting_since else None,
    }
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
    # The last setback may be long past, as when a deadline ends a job that waits.
    cause = last.kind if last and failure_of(status).is_last_cause else status.current.reason
    return _Failure(status.finished_at, job.namespace, job.name, cause)
