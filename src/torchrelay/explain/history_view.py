"""`JobHistory`, where a job's time went, and the figures that its text, HTML and JSON forms share."""

import math
from collections import Counter
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from torchrelay.model.history import ActivitySeconds, AttemptRecord, CompactedTotals, History
from torchrelay.model.job import Job
from torchrelay.model.meta import Record
from torchrelay.model.safe_text import count
from torchrelay.model.status import RUNNING, SUCCEEDED
from torchrelay.model.supervision import DIVERGED, PLANNED_CAUSES, TERMINATED, Cause
from torchrelay.model.units import precise_duration
from torchrelay.protocol.messages import started_over

_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
_ROUND_STEPS = (
    *(milliseconds / 1000 for milliseconds in (1, 2, 5, 10, 20, 50, 100, 200, 500)),
    *(amount * size for size in (1, 60) for amount in (1, 2, 5, 10, 15, 30)),
    *(hours * 3600 for hours in (1, 2, 3, 6, 12)),
)

MEANINGS = {
    "unknown": "not measured",
    "queued": "no nodes yet, or suspended",
    "starting": "up to the first step",
    "training": "taking new steps",
    "saving": "waiting for a checkpoint",
    "hung": "no progress, until acted on",
    "restarting": "between attempts",
    "redone": "taking lost steps again",
}
"""In the ledger's order."""
NOTHING = "-"
AFTER_DIVERGENCE = "lower the learning rate or clip the gradients, and --resume-from an earlier step"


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
    seconds: ActivitySeconds
    """Seconds by activity. They add up to the time from `created_at` to `until`."""
    gpu_seconds: ActivitySeconds
    """GPU-seconds by activity. A queued job's GPUs count although they were only requested."""
    attempts: tuple[AttemptRecord, ...]
    earlier: CompactedTotals
    wait: ActivitySeconds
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
    history = status.supervision_state.history or _from_conditions(job, created_at)
    # Conditions are in whole seconds, and `now` is by another machine's clock.
    until = max(status.finished_at or now, history.booked_until)
    message = status.current.message if status.current else ""
    attempts, wait = history.attempts, history.wait
    rest = ActivitySeconds(**{history.activity: (until - history.booked_until).total_seconds()})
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
        note=_note(job, attempts),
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
        wait=ActivitySeconds(queued=(started_at - created_at) / timedelta(seconds=1)),
        activity="unknown" if was_running or status.finished or job.supervised else "starting",
    )


def _note(job: Job, attempts: tuple[AttemptRecord, ...]) -> str:
    if not job.supervised:
        return "only a supervised job's time is told apart; start it with 'run' or 'submit --supervise'"
    if attempts and not any(each.seconds.training or each.last_step for each in attempts):
        return "no step has been seen, so all that the script has done counts as its start-up"
    has_steps = any(each.last_step is not None or each.optimizer_steps for each in attempts)
    if attempts and attempts[-1].ended_at is None and not has_steps:
        return "no step has been seen, but the script prints, so its time counts as training for now"
    if len(attempts) > 1 and all(each.last_step is None for each in attempts):
        return "the script reports no steps, so what it did twice counts as training"
    return ""


def gpu_time(seconds: float, total: float) -> str:
    """Format GPU time in hours, as it is billed, unless the total is below one hour."""
    if total < 3600:
        return precise_duration(seconds)
    return "<0.1 h" if 0 < seconds < 180 else f"{seconds / 3600:,.1f} h"


def percent(share: float) -> str:
    """Format a share. Only exactly none or all is shown as 0% or 100%."""
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 - 1e-9 else f"{share:.1%}"


def ticks(start: float, end: float, most: int) -> list[tuple[float, str]]:
    """Return round axis ticks from `start` to `end` with their labels, for at most `most` intervals."""
    least = (end - start) / most
    step = next((each for each in _ROUND_STEPS if each >= least), math.ceil(least / 86400) * 86400)
    moments = (index * step for index in range(math.ceil(start / step), math.floor(end / step) + 1))
    return [(moment, _tick_label(moment)) for moment in moments]


def _tick_label(seconds: float) -> str:
    rest, parts = round(seconds, 3), []
    for unit, size in _UNITS:
        amount = rest // size if size > 1 else round(rest, 3)
        rest -= amount * size
        parts += [f"{amount:g}{unit}"] if amount else []
    return "".join(parts) or "0"


class LedgerRow(NamedTuple):
    activity: str
    seconds: float
    share: float
    gpu_time: str
    """Empty if the job has no GPUs."""

    @property
    def time(self) -> str:
        return precise_duration(self.seconds)

    @property
    def percent(self) -> str:
        return percent(self.share)


class AttemptView(NamedTuple):
    record: AttemptRecord
    start: float
    """The start of the wait before it, in seconds since the job was created."""
    lost_steps: int | None
    """None until its stop, or a later attempt, shows where the job goes on from."""
    outcome: str
    """The kind of its cause, if it has one."""

    @property
    def end(self) -> float:
        return self.start + self.record.seconds.total

    @property
    def waited(self) -> float:
        seconds = self.record.seconds
        return seconds.queued + seconds.starting + seconds.restarting

    @property
    def ran(self) -> float:
        return round(self.record.seconds.total - self.waited, 6)

    @property
    def is_planned(self) -> bool:
        return self.outcome in PLANNED_CAUSES

    @property
    def steps(self) -> str:
        first, last = self.record.first_step, self.record.last_step
        if last is None:
            return f"+{self.record.optimizer_steps}" if self.record.optimizer_steps else NOTHING
        return f"{'?' if first is None else first}-{last}"

    @property
    def tier(self) -> str:
        """Where it resumed from."""
        return "memory" if self.record.from_snapshot else "storage" if self.record.first_step else NOTHING

    @property
    def notes(self) -> list[str]:
        """Return clauses that can follow the attempt's number."""
        record, cause, failure = self.record, self.record.cause, self.record.save_failure
        notes = [f"it {started_over(record.kept_files)}"] if record.kept_files else []
        if failure and not (cause and cause.lost_steps and failure.step > (record.saved_step or 0)):
            notes.append(failure.message)
        if cause and cause.kind == DIVERGED:
            notes.append(f"if it diverges again, {AFTER_DIVERGENCE}")
        return notes

    @property
    def lost(self) -> str:
        return NOTHING if self.lost_steps is None else str(self.lost_steps)


def ledger(history: JobHistory) -> list[LedgerRow]:
    total, gpu_total = history.seconds.total, history.gpu_seconds.total
    seconds, gpu_seconds = dict(history.seconds.items()), dict(history.gpu_seconds.items())
    return [
        LedgerRow(
            activity,
            seconds[activity],
            seconds[activity] / total if total else 0,
            gpu_time(gpu_seconds[activity], gpu_total) if gpu_total else "",
        )
        for activity in MEANINGS
        if activity != "unknown" or seconds[activity]
    ]


def ledger_total(history: JobHistory) -> LedgerRow:
    total, gpu_total = history.seconds.total, history.gpu_seconds.total
    return LedgerRow("total", total, 1 if total else 0, gpu_time(gpu_total, gpu_total) if gpu_total else "")


def attempts(history: JobHistory) -> list[AttemptView]:
    found, start = [], history.earlier.seconds.total
    for index, record in enumerate(history.attempts):
        lost = _lost_steps(record, history.attempts[index + 1 :])
        found.append(AttemptView(record, start, lost, _outcome(record, history)))
        start += record.seconds.total
    return found


def attempt_count(history: JobHistory) -> int:
    return history.earlier.attempts + len(history.attempts)


def cause_counts(history: JobHistory) -> list[tuple[str, int]]:
    """Count the causes of all attempts, the most common first."""
    kinds = Counter(record.cause.kind for record in history.attempts if record.cause)
    return (kinds + Counter(history.earlier.causes)).most_common()


def fault_count(history: JobHistory) -> int:
    return sum(times for kind, times in cause_counts(history) if kind not in PLANNED_CAUSES)


def about_earlier(history: JobHistory) -> str:
    earlier = history.earlier
    if not earlier.attempts:
        return ""
    causes = ", ".join(f"{times:,} {kind}" for kind, times in Counter(earlier.causes).most_common())
    facts = "; ".join(filter(None, [precise_duration(earlier.seconds.total), causes]))
    return f"In the ledger, but not shown: {count(earlier.attempts, 'earlier attempt')} ({facts})."


def _lost_steps(record: AttemptRecord, later: tuple[AttemptRecord, ...]) -> int | None:
    resumed_from = next((each.first_step for each in later if each.first_step is not None), None)
    if record.last_step is None or resumed_from is None:
        return record.cause.lost_steps if record.cause and record.cause.lost_steps else None
    return max(0, record.last_step - resumed_from)


def _outcome(record: AttemptRecord, history: JobHistory) -> str:
    if record.cause:
        return record.cause.kind
    if record.ended_at is None:
        return "Running"
    return SUCCEEDED if history.state == SUCCEEDED and record is history.attempts[-1] else "Ended"


def is_training_known(history: JobHistory) -> bool:
    """Return False if no step was seen: a script that takes none cannot be told from one that is starting."""
    return bool(history.seconds.training or any(each.last_step for each in history.attempts))


def training_share(history: JobHistory) -> float | None:
    """Return the share of the job's time that went into new steps, or None if no step was seen."""
    return history.seconds.training / (history.seconds.total or 1) if is_training_known(history) else None


def time_lost(seconds: ActivitySeconds) -> float:
    """Return the seconds, or GPU-seconds, that faults and restarts have cost."""
    return seconds.hung + seconds.restarting + seconds.redone


def as_data(history: JobHistory) -> dict[str, Any]:
    """Return the history for JSON or YAML. Each ledger has all its keys, even those that are zero."""
    data: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(history))
    data["seconds"], data["gpuSeconds"] = _by_activity(history.seconds), _by_activity(history.gpu_seconds)
    data["wait"] = _by_activity(history.wait)
    for item, attempt in zip(data["attempts"], attempts(history), strict=True):
        item.update(seconds=_by_activity(attempt.record.seconds), lostSteps=attempt.lost_steps)
    return data


def _by_activity(times: ActivitySeconds) -> dict[str, float]:
    return {activity: round(float(seconds), 6) for activity, seconds in times.items()}
