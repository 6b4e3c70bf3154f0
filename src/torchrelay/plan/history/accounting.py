"""Divide an attempt's time among activities, from its agents' reports."""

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
"""The causes that are detected only after a wait."""
_LATE = timedelta(seconds=5)
"""A success that is seen this long after the last rank's end had no operator to see it."""


class Work(NamedTuple):
    """The time that an attempt has spent on work, up to `until`."""

    seconds: Times
    """The rest of the time from the attempt's start to `until` was start-up."""
    until: datetime


def to_milliseconds(moment: datetime) -> datetime:
    """Truncate a time to milliseconds, so that rounded durations add up exactly."""
    return moment - timedelta(microseconds=moment.microsecond % 1000)


def has_begun(contacts: list[Contact]) -> bool:
    """Return whether any rank has begun to train. An older agent reports only that it has taken a step."""
    reports = (each.report.progress for each in contacts)
    return any(
        each.began_at is not None or (each.has_stepped and each.first_step is None) for each in reports
    )


def with_output_as_work(contacts: list[Contact], start_up_seconds: float) -> list[Contact]:
    """Return the contacts, with a script that takes no steps but prints past start-up counted as working."""
    reports = [each.report.progress for each in contacts]
    if has_begun(contacts) or any(each.step is not None or each.phase for each in reports):
        return contacts
    if not any(each.has_printed and (each.printed_at or 0) >= start_up_seconds for each in reports):
        return contacts
    return [
        each._replace(report=replace(each.report, progress=replace(each.report.progress, began_at=0)))
        for each in contacts
    ]


def of_running(attempt: Attempt, contacts: list[Contact], now: datetime) -> Work:
    """Return the work so far of an attempt that is running."""
    return _divide(attempt, contacts, now, hung_since=attempt.stalled_since)


def of_success(attempt: Attempt, contacts: list[Contact], now: datetime) -> Work:
    """Return the work of an attempt that has succeeded. If no step was seen, all of its time was work."""
    finished_at = max(_moments(contacts, "finished_at"), default=now)
    until = max(finished_at if now - finished_at > _LATE else now, attempt.started_at)
    if has_begun(contacts):
        return _divide(attempt, contacts, until)
    return Work(Times(training=_seconds(attempt.started_at, until)), until)


def of_stopped(attempt: Attempt, contacts: list[Contact], now: datetime, cause: Cause) -> Work:
    """Return the work of an attempt that was stopped. The ranks' exits count towards the restart."""
    stopped_at, reports = attempt.stopped_at or now, [each.report.progress for each in contacts]
    stepped_at = max(_moments(contacts, "stepped_at"), default=None)
    if cause.kind in _FOUND_BY_TIMEOUT or attempt.stalled_since:
        last = stepped_at or max(_moments(contacts, "printed_at"), default=attempt.started_at)
        return _divide(attempt, contacts, stopped_at, hung_since=min(attempt.stalled_since or last, last))
    first_exit = min([stopped_at, *_moments(contacts, "ended_at")])
    until = min(now, max(first_exit, stepped_at or attempt.started_at))
    if stepped_at and any(is_saving(each.phase) for each in reports):
        cut_short_at = now if cause.kind in causes.GRACEFUL else until
        return _divide(attempt, contacts, cut_short_at, saving_since=stepped_at)
    if cause.kind in causes.GRACEFUL and all(each.step is None for each in reports):
        # Only the script's own SIGTERM handler can have saved its work.
        return _divide(attempt, contacts, now, saving_since=until)
    return _divide(attempt, contacts, until)


def _divide(
    attempt: Attempt,
    contacts: list[Contact],
    until: datetime,
    *,
    hung_since: datetime | None = None,
    saving_since: datetime | None = None,
) -> Work:
    """Divide the time up to `until`.

    Each part is capped, so no report can make the parts exceed the whole.
    """
    until = max(until, attempt.started_at)
    worked_until = min(until, max(hung_since or saving_since or until, attempt.started_at))
    rest = _seconds(worked_until, until)
    seconds = Times(hung=rest) if hung_since else Times()
    if has_begun(contacts):
        began_at = max(min(_moments(contacts, "began_at"), default=attempt.started_at), attempt.started_at)
        worked = _seconds(began_at, worked_until)
        saving = min(worked, round(max(each.report.progress.saving_seconds for each in contacts), 3))
        redone = min(worked - saving, round(max(each.report.progress.redone_seconds for each in contacts), 3))
        last_save = rest if saving_since else 0
        seconds += Times(redone=redone, training=worked - saving - redone, saving=saving + last_save)
    return Work(seconds, until)


def _moments(contacts: list[Contact], field: str) -> list[datetime]:
    reported = ((each, getattr(each.report.progress, field)) for each in contacts)
    return [contact.moment(seconds) for contact, seconds in reported if seconds is not None]


def _seconds(start: datetime, end: datetime) -> float:
    return max(0.0, (to_milliseconds(end) - to_milliseconds(start)).total_seconds())
