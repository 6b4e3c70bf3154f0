"""The figures and labels that the text, HTML and JSON forms of `history` share."""

import math
from collections import Counter
from typing import Any, NamedTuple

import msgspec

from torchrelay.explain.ledger import JobHistory, notes_on
from torchrelay.model.history import AttemptRecord, Times
from torchrelay.model.status import SUCCEEDED
from torchrelay.model.supervision import PLANNED_CAUSES
from torchrelay.model.text import count
from torchrelay.model.units import precise_duration
from torchrelay.model.units import precise_duration as duration

_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
_ROUND_STEPS = (
    *(milliseconds / 1000 for milliseconds in (1, 2, 5, 10, 20, 50, 100, 200, 500)),
    *(amount * size for size in (1, 60) for amount in (1, 2, 5, 10, 15, 30)),
    *(hours * 3600 for hours in (1, 2, 3, 6, 12)),
)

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
    return [(moment, _exactly(moment)) for moment in moments]


def _exactly(seconds: float) -> str:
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
        return duration(self.seconds)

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
    def notes(self) -> list[str]:
        return notes_on(self.record)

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


def as_data(history: JobHistory) -> dict[str, Any]:
    """Return the history for JSON or YAML. Each ledger has all its keys, even those that are zero."""
    data: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(history))
    data["seconds"], data["gpuSeconds"] = _lines(history.seconds), _lines(history.gpu_seconds)
    data["wait"] = _lines(history.wait)
    for item, attempt in zip(data["attempts"], attempts(history), strict=True):
        item.update(seconds=_lines(attempt.record.seconds), lostSteps=attempt.lost_steps)
    return data


def _lines(times: Times) -> dict[str, float]:
    return {activity: round(float(seconds), 6) for activity, seconds in times.items()}
