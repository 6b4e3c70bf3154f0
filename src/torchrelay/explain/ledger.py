"""`JobHistory`: where a job's time went, up to now."""

from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from torchrelay.model.history import AttemptRecord, Earlier, History, Times
from torchrelay.model.job import Job
from torchrelay.model.meta import Record
from torchrelay.model.status import RUNNING
from torchrelay.model.supervision import DIVERGED, TERMINATED, Cause
from torchrelay.protocol.messages import started_over


class Span(NamedTuple):
    """A stretch of the timeline. An attempt's saves are added up into one, after its training."""

    activity: str
    start: float
    """Seconds since the job was created."""
    seconds: float
    attempt: int
    """The attempt that it led up to or was part of, or 0 for a wait that has led to none."""


class JobHistory(Record, frozen=True):
    """A job's attempts, and its time by activity."""

    name: str
    namespace: str
    state: str
    message: str
    created_at: datetime
    until: datetime
    """When the job finished, or now."""
    seconds: Times
    """Seconds by activity. They add up to the time from `created_at` to `until`."""
    gpu_seconds: Times
    """GPU-seconds by activity. A queued job's GPUs count although they were only requested."""
    attempts: tuple[AttemptRecord, ...]
    earlier: Earlier
    wait: Times
    """The time since the last attempt, or all the time of an unsupervised job."""
    note: str = ""
    """A caveat about the figures, if any."""

    @property
    def spans(self) -> list[Span]:
        """Return the timeline in order and with no gaps, from the end of `earlier` on."""
        spans, start = [], self.earlier.seconds.total
        for number, times in (*((each.number, each.seconds) for each in self.attempts), (0, self.wait)):
            for activity, seconds in times.items():
                if seconds > 0:
                    spans.append(Span(activity, start, seconds, number))
                    start += seconds
        return spans


def history_of(job: Job, now: datetime) -> JobHistory:
    """Return the job's recorded history, extended to `now` or to its end."""
    status, created_at = job.status, job.metadata.creation_timestamp or now
    recorded = status.supervision and status.supervision.history
    history = recorded or _from_conditions(job, created_at)
    # Conditions are in whole seconds, and `now` is by another machine's clock.
    until = max(status.finished_at or now, history.booked_until)
    message = status.current.message if status.current else ""
    attempts, wait = history.attempts, history.wait
    rest = Times(**{history.activity: (until - history.booked_until).total_seconds()})
    if attempts and attempts[-1].ended_at is None:
        last = replace(attempts[-1], seconds=attempts[-1].seconds + rest)
        if status.finished:  # From outside, as by Ctrl-C.
            last = replace(
                last, ended_at=until, cause=Cause(kind=TERMINATED, message=message, attempt=last.number)
            )
        attempts = (*attempts[:-1], last)
    else:
        wait += rest
    earlier = history.earlier
    return JobHistory(
        name=job.name,
        namespace=job.namespace,
        state=status.state,
        message=message,
        created_at=created_at,
        until=until,
        seconds=sum((each.seconds for each in attempts), earlier.seconds + wait),
        gpu_seconds=sum(
            (each.seconds * each.gpus for each in attempts), earlier.gpu_seconds + wait * job.gpus
        ),
        attempts=attempts,
        earlier=earlier,
        wait=wait,
        note=_note(job, attempts, is_recorded=recorded is not None),
    )


def _from_conditions(job: Job, created_at: datetime) -> History:
    """Estimate a history from when the job started and whether it has run."""
    status = job.status
    if status.start_time is None:
        return History(booked_until=created_at)
    started_at = max(created_at, status.start_time)
    was_running = any(each.type == RUNNING for each in status.conditions)
    return History(
        booked_until=started_at,
        wait=Times(queued=(started_at - created_at) / timedelta(seconds=1)),
        activity="unknown" if was_running or status.finished or job.supervised else "starting",
    )


def _note(job: Job, attempts: tuple[AttemptRecord, ...], *, is_recorded: bool) -> str:
    if not job.supervised:
        return "only a supervised job's time is told apart; start it with 'run' or 'submit --supervise'"
    if not is_recorded and job.status.supervision:
        return "no history was kept; upgrade the operator and its CRDs with 'install'"
    if attempts and not any(each.seconds.training or each.last_step for each in attempts):
        return "no step has been seen, so all that the script has done counts as its start-up"
    has_steps = any(each.last_step is not None or each.optimizer_steps for each in attempts)
    if attempts and attempts[-1].ended_at is None and not has_steps:
        return "no step has been seen, but the script prints, so its time counts as training for now"
    if len(attempts) > 1 and all(each.last_step is None for each in attempts):
        return "the script reports no steps, so what it did twice counts as training"
    return ""


AFTER_DIVERGENCE = "lower the learning rate or clip the gradients, and --resume-from an earlier step"


def notes_on(record: AttemptRecord) -> list[str]:
    """Return clauses that can follow the attempt's number."""
    cause, failure, notes = record.cause, record.save_failure, []
    if record.kept_files:
        notes.append(f"it {started_over(record.kept_files)}")
    if failure and not (cause and cause.lost_steps and failure.step > (record.saved_step or 0)):
        notes.append(failure.message)
    if cause and cause.kind == DIVERGED:
        notes.append(f"if it diverges again, {AFTER_DIVERGENCE}")
    return notes
