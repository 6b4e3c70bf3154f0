"""How an attempt has spent its time, by its agents' reports."""

from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from torchrelay.model import supervision as kinds
from torchrelay.model.history import Times
from torchrelay.model.supervision import Attempt, Cause
from torchrelay.plan.supervised import causes
from torchrelay.protocol.messages import Contact
from torchrelay.protocol.step_timer import is_saving

_FOUND_BY_TIMEOUT = (kinds.HANG, kinds.NODE_LOST, kinds.UNREACHABLE, kinds.CONNECTION_LOST)
"""These show only as a wait."""
_LATE = timedelta(seconds=5)
"""A success that is seen this long after the last rank's end had no operator to see it."""


class Work(NamedTuple):
    seconds: Times
    """What they leave of the time from the attempt's start to `until` was start-up."""
    until: datetime


def to_milliseconds(moment: datetime) -> datetime:
    """Rounded seconds between such moments add up exactly."""
    return moment - timedelta(microseconds=moment.microsecond % 1000)


def has_begun(heard: list[Contact]) -> bool:
    """An agent of an older release says neither when nor from which step."""
    reports = (each.report.progress for each in heard)
    return any(
        each.began_at is not None or (each.has_stepped and each.first_step is None) for each in reports
    )


def with_output_as_work(heard: list[Contact], start_up_seconds: float) -> list[Contact]:
    """Return the reports, as if a script that has only printed, and for that long, had begun at once."""
    reports = [each.report.progress for each in heard]
    if has_begun(heard) or any(each.step is not None or each.phase for each in reports):
        return heard
    if not any(each.has_printed and (each.printed_at or 0) >= start_up_seconds for each in reports):
        return heard
    return [
        each._replace(report=replace(each.report, progress=replace(each.report.progress, began_at=0)))
        for each in heard
    ]


def of_running(attempt: Attempt, heard: list[Contact], now: datetime) -> Work:
    return _divide(attempt, heard, now, hung_since=attempt.stalled_since)


def of_success(attempt: Attempt, heard: list[Contact], now: datetime) -> Work:
    """If no step was ever seen, the script is of another kind, and all that it did was its work."""
    finished_at = max(_moments(heard, "finished_at"), default=now)
    until = max(finished_at if now - finished_at > _LATE else now, attempt.started_at)
    if has_begun(heard):
        return _divide(attempt, heard, until)
    return Work(Times(training=_seconds(attempt.started_at, until)), until)


def of_stopped(attempt: Attempt, heard: list[Contact], now: datetime, cause: Cause) -> Work:
    """The ranks' exits come after `until`, and so count towards the restart."""
    stopped_at, reports = attempt.stopped_at or now, [each.report.progress for each in heard]
    stepped_at = max(_moments(heard, "stepped_at"), default=None)
    if cause.kind in _FOUND_BY_TIMEOUT or attempt.stalled_since:
        last = stepped_at or max(_moments(heard, "printed_at"), default=attempt.started_at)
        return _divide(attempt, heard, stopped_at, hung_since=min(attempt.stalled_since or last, last))
    until = min(now, max(min([stopped_at, *_moments(heard, "ended_at")]), stepped_at or attempt.started_at))
    if stepped_at and any(is_saving(each.phase) for each in reports):
        cut_short_at = now if cause.kind in causes.GRACEFUL else until
        return _divide(attempt, heard, cut_short_at, saving_since=stepped_at)
    if cause.kind in causes.GRACEFUL and all(each.step is None for each in reports):
        # Only its own handler of SIGTERM can have kept it.
        return _divide(attempt, heard, now, saving_since=until)
    return _divide(attempt, heard, until)


def _divide(
    attempt: Attempt,
    heard: list[Contact],
    until: datetime,
    *,
    hung_since: datetime | None = None,
    saving_since: datetime | None = None,
) -> Work:
    """Each part is cut to what is left, so no report can make the parts exceed the whole."""
    until = max(until, attempt.started_at)
    worked_until = min(until, max(hung_since or saving_since or until, attempt.started_at))
    rest = _seconds(worked_until, until)
    seconds = Times(hung=rest) if hung_since else Times()
    if has_begun(heard):
        began_at = max(min(_moments(heard, "began_at"), default=attempt.started_at), attempt.started_at)
        worked = _seconds(began_at, worked_until)
        saving = min(worked, round(max(each.report.progress.saving_seconds for each in heard), 3))
        redone = min(worked - saving, round(max(each.report.progress.redone_seconds for each in heard), 3))
        last_save = rest if saving_since else 0
        seconds += Times(redone=redone, training=worked - saving - redone, saving=saving + last_save)
    return Work(seconds, until)


def _moments(heard: list[Contact], field: str) -> list[datetime]:
    reported = ((each, getattr(each.report.progress, field)) for each in heard)
    return [contact.moment(seconds) for contact, seconds in reported if seconds is not None]


def _seconds(start: datetime, end: datetime) -> float:
    return max(0.0, (to_milliseconds(end) - to_milliseconds(start)).total_seconds())
