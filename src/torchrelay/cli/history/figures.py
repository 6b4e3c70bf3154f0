"""What is said of a history, wherever it is shown."""

from collections import Counter
from typing import NamedTuple

from torchrelay.cli.history.units import gpu_time, percent
from torchrelay.explain.ledger import JobHistory, notes_on
from torchrelay.model.history import AttemptRecord
from torchrelay.model.status import SUCCEEDED
from torchrelay.model.text import count
from torchrelay.model.units import precise_duration as duration
from torchrelay.plan.supervised.causes import PLANNED

MEANINGS = {
    "unknown": "nobody kept count",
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


class Entry(NamedTuple):
    activity: str
    seconds: float
    share: float
    gpu_time: str
    """Empty if the job has no GPUs."""

    @property
    def time(self) -> str:
        return duration(self.seconds)

    @property
    def percent(self) -> str:
        return percent(self.share)


class Attempt(NamedTuple):
    record: AttemptRecord
    start: float
    """Of the wait before it, in seconds since the job was created."""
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
        return self.outcome in PLANNED

    @property
    def steps(self) -> str:
        first, last = self.record.first_step, self.record.last_step
        if last is None:
            return f"+{self.record.optimizer_steps}" if self.record.optimizer_steps else NOTHING
        return f"{'?' if first is None else first}-{last}"

    @property
    def notes(self) -> list[str]:
        return notes_on(self.record)

    @property
    def lost(self) -> str:
        return NOTHING if self.lost_steps is None else str(self.lost_steps)


def ledger(history: JobHistory) -> list[Entry]:
    total, gpu_total = history.seconds.total, history.gpu_seconds.total
    seconds, gpu_seconds = dict(history.seconds.items()), dict(history.gpu_seconds.items())
    return [
        Entry(
            activity,
            seconds[activity],
            seconds[activity] / total if total else 0,
            gpu_time(gpu_seconds[activity], gpu_total) if gpu_total else "",
        )
        for activity in MEANINGS
        if activity != "unknown" or seconds[activity]
    ]


def ledger_total(history: JobHistory) -> Entry:
    total, gpu_total = history.seconds.total, history.gpu_seconds.total
    return Entry("total", total, 1 if total else 0, gpu_time(gpu_total, gpu_total) if gpu_total else "")


def attempts(history: JobHistory) -> list[Attempt]:
    found, start = [], history.earlier.seconds.total
    for index, record in enumerate(history.attempts):
        lost = _lost_steps(record, history.attempts[index + 1 :])
        found.append(Attempt(record, start, lost, _outcome(record, history)))
        start += record.seconds.total
    return found


def attempt_count(history: JobHistory) -> int:
    return history.earlier.attempts + len(history.attempts)


def cause_counts(history: JobHistory) -> list[tuple[str, int]]:
    """Of all attempts, the commonest first."""
    kinds = Counter(record.cause.kind for record in history.attempts if record.cause)
    return (kinds + Counter(history.earlier.causes)).most_common()


def fault_count(history: JobHistory) -> int:
    return sum(times for kind, times in cause_counts(history) if kind not in PLANNED)


def about_earlier(history: JobHistory) -> str:
    earlier = history.earlier
    if not earlier.attempts:
        return ""
    causes = ", ".join(f"{times:,} {kind}" for kind, times in Counter(earlier.causes).most_common())
    facts = "; ".join(filter(None, [duration(earlier.seconds.total), causes]))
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
