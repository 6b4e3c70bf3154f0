"""Keep the job's history, in which every moment since its creation is booked to one activity.

An attempt's own time is divided among the activities by its agents' reports.
"""

import dataclasses
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from msgspec.structs import replace

from torchrelay.model import supervision as kinds
from torchrelay.model.history import ActivitySeconds, AttemptRecord, CompactedTotals, History
from torchrelay.model.supervision import Attempt, Cause
from torchrelay.plan.builder import pod_key
from torchrelay.plan.history import compaction, excerpts
from torchrelay.plan.supervised import causes, progress
from torchrelay.plan.supervised.group import Group, Phase
from torchrelay.protocol.messages import LastReport
from torchrelay.protocol.shared_progress import is_saving

_FOUND_BY_TIMEOUT = (kinds.HANG, kinds.NODE_LOST, kinds.UNREACHABLE, kinds.CONNECTION_LOST)
"""The causes that are detected only after a wait."""
_LATE = timedelta(seconds=5)
"""A success that is seen this long after the last rank's end had no operator to see it."""


class _WorkTime(NamedTuple):
    """The time that an attempt has spent on work, up to `until`."""

    seconds: ActivitySeconds
    """The rest of the time from the attempt's start to `until` was start-up."""
    until: datetime


def initialize(group: Group) -> None:
    """Start a new history if the job has none, or one that does not match its attempt.

    If the history was edited or removed, the time before is booked as unknown.
    """
    live = group.live_attempt
    if history := group.state.history:
        still_open = [each.number for each in history.attempts[-1:] if each.ended_at is None]
        if still_open == ([live.number] if live else []):
            return
    created_at = _to_milliseconds(group.job.metadata.creation_timestamp or group.now)
    if group.state.attempt is None:
        activity = "starting" if group.builder.config.local else "queued"
        group.update(history=History(booked_until=created_at, activity=activity))
        return
    known_from = max(created_at, _to_milliseconds(live.started_at if live else group.now))
    earlier = CompactedTotals(
        attempts=group.state.attempt.number - bool(live),
        seconds=ActivitySeconds(unknown=(known_from - created_at).total_seconds()),
    )
    group.update(
        history=History(booked_until=known_from, earlier=earlier, activity=_start_up_activity(group))
    )
    if live:
        open_record(group, live)


def open_record(group: Group, attempt: Attempt) -> None:
    """Add the record of an attempt that starts, with the wait before it.

    A clock that lags the last operator's or the API server's books nothing until it has caught up.
    """
    history = _book_wait(group.history, attempt.started_at, _start_up_activity(group))
    members, cause = attempt.ranks_by_member, group.state.last_cause
    record = AttemptRecord(
        number=attempt.number,
        started_at=history.booked_until,
        pods=len(members),
        world_size=attempt.world_size,
        gpus=sum(replica.role.gpus for replica, pod in group.builder.members if pod_key(pod) in members),
        cold=bool(attempt.cold_reason),
        seconds=history.wait,
        delayed_by=cause.message if cause and not cause.attempt else "",
    )
    group.update(history=replace(history, attempts=(*history.attempts, record), wait=ActivitySeconds()))


def close_record(group: Group, cause: Cause | None) -> None:
    """Complete the live attempt's record, before the attempt ends. No cause means that it has succeeded."""
    attempt, contacts = _booked_attempt(group), group.last_contacts
    if not contacts:  # No operator ran, so the time since the last booking is unknown.
        history = group.history
        history = replace(history, activity="unknown") if history.activity == "training" else history
        group.update(history=_book_wait(history, attempt.stopped_at or group.now, "restarting"))
    elif cause:
        contacts = _output_as_work(group, progress.START_UP_SECONDS)
        _book_work(group, contacts, _work_of_stopped(attempt, contacts, group.now, cause), "restarting")
    else:
        work = _work_of_success(attempt, contacts, group.now)
        _book_work(group, contacts, work, "unknown" if work.until < group.now else "training")
    record = replace(group.history.attempts[-1], ended_at=_to_milliseconds(group.now))
    if cause:
        record = replace(record, cause=replace(cause, attempt=attempt.number))
        record = excerpts.with_exits_and_logs(group, _with_stacks(group, record, cause), cause.rank)
    _store(group, group.history, record)


def amend_record(group: Group, **fields: Any) -> None:
    """Change the record of the live attempt."""
    _store(group, group.history, replace(group.history.attempts[-1], **fields))


def update(group: Group) -> None:
    """Book the time since the last plan, and compact the history. Call it after the policies.

    It causes a status write of its own only when the activity changes.
    """
    attempt, status = group.live_attempt, group.builder.status
    if attempt and status.finished:
        close_record(group, attempt.cause)
    elif attempt and group.phase is Phase.STOPPING:
        _store(group, group.history, _with_stacks(group, group.history.attempts[-1], attempt.cause))
    elif attempt:
        _follow_attempt(group, attempt)
    elif not status.finished and (activity := _waiting_activity(group)) != group.history.activity:
        group.update(history=_book_wait(group.history, group.now, activity))
    group.builder.prune_marked_pods()  # Their list counts towards the size of the status.
    if group.builder.status != group.job.status:
        group.update(history=compaction.compact(group.history, group.builder.status))


def _follow_attempt(group: Group, attempt: Attempt) -> None:
    if not all(member.report or member.had_succeeded for member in group.members):
        return
    history, contacts = group.history, _output_as_work(group)
    working = "training" if _has_begun(contacts) else _start_up_activity(group)
    activity = "hung" if attempt.stalled_since else working
    has_new_progress = group.state.step_recorded_at != group.job.status.supervision_state.step_recorded_at
    if activity != history.activity or has_new_progress:
        work = _divide(_booked_attempt(group), contacts, group.now, hung_since=attempt.stalled_since)
        _book_work(group, contacts, work, activity)


def _waiting_activity(group: Group) -> str:
    placed = sum(bool(pod.spec.node_name) for _, pod in group.builder.members)
    lacks_nodes = placed < group.job.smallest_size and not group.builder.config.local
    return "queued" if group.job.suspended or lacks_nodes else _start_up_activity(group)


def _start_up_activity(group: Group) -> str:
    """Return whether start-up time is booked as starting or restarting.

    It is fixed while an attempt is live.
    """
    attempt, cause = group.live_attempt, group.state.last_cause
    is_first = attempt.number == 1 if attempt else group.state.attempt is None
    return "starting" if is_first or (cause and cause.kind == kinds.SUSPENDED) else "restarting"


def _book_wait(history: History, until: datetime, next_activity: str) -> History:
    until = max(_to_milliseconds(until), history.booked_until)
    waited = ActivitySeconds(**{history.activity: (until - history.booked_until).total_seconds()})
    return replace(
        history, booked_until=until, wait=(history.wait + waited).rounded(), activity=next_activity
    )


def _book_work(group: Group, contacts: list[LastReport], work: _WorkTime, next_activity: str) -> None:
    """Book the live attempt's time afresh, since what looked like training may have been a hang."""
    history = group.history
    record = history.attempts[-1]
    until = _to_milliseconds(work.until)
    total = record.seconds.total + (until - history.booked_until).total_seconds()
    seconds = replace(record.seconds, redone=0, training=0, saving=0, hung=0) + work.seconds
    seconds += ActivitySeconds(**{_start_up_activity(group): total - seconds.total})
    reports = [each.report.progress for each in contacts]
    record = replace(
        record,
        seconds=seconds.rounded(),
        first_step=min((each.first_step for each in reports if each.first_step is not None), default=None),
        last_step=max((each.step for each in reports if each.step is not None), default=record.last_step),
        saved_step=max((each.saved_step for each in reports if each.saved_step is not None), default=None),
        from_snapshot=record.from_snapshot or any(each.from_snapshot for each in reports),
        optimizer_steps=_unreported_steps(contacts),
    )
    _store(group, replace(history, booked_until=until, activity=next_activity), record)


def _with_stacks(group: Group, record: AttemptRecord, cause: Cause | None) -> AttemptRecord:
    stored = group.job.status.supervision_state.attempt
    was_stopped = stored and stored.stopped_at
    return record if was_stopped else excerpts.with_stacks(group, record, cause.rank if cause else None)


def _unreported_steps(contacts: list[LastReport]) -> int:
    """Return the count of optimizer steps if the script reports no steps itself, and otherwise 0."""
    reports = [each.report.progress for each in contacts]
    reports_steps = any(each.step is not None for each in reports)
    return 0 if reports_steps else max((each.optimizer_steps for each in reports), default=0)


def _booked_attempt(group: Group) -> Attempt:
    assert group.live_attempt
    return replace(group.live_attempt, started_at=group.history.attempts[-1].started_at)


def _output_as_work(group: Group, start_up_seconds: float = 0) -> list[LastReport]:
    """Return the last contacts, with output past start-up counted as work until any attempt takes a step."""
    contacts = group.last_contacts
    reports = [each.report.progress for each in contacts]
    if group.state.step is not None or any(each.optimizer_steps for each in group.history.attempts):
        return contacts
    if _has_begun(contacts) or any(each.step is not None or each.phase for each in reports):
        return contacts
    if not any(each.has_printed and (each.printed_at or 0) >= start_up_seconds for each in reports):
        return contacts
    begun = []
    for contact, reported in zip(contacts, reports, strict=True):
        report = dataclasses.replace(contact.report, progress=dataclasses.replace(reported, began_at=0))
        begun.append(contact._replace(report=report))
    return begun


def _store(group: Group, history: History, newest: AttemptRecord) -> None:
    group.update(history=replace(history, attempts=(*history.attempts[:-1], newest)))


def _to_milliseconds(moment: datetime) -> datetime:
    """Truncate a time to milliseconds, so that rounded durations add up exactly."""
    return moment - timedelta(microseconds=moment.microsecond % 1000)


def _has_begun(contacts: list[LastReport]) -> bool:
    """Return whether any rank has begun to train. A report with no timings says only that it has stepped."""
    reports = (each.report.progress for each in contacts)
    return any(
        each.began_at is not None or (each.has_stepped and each.first_step is None) for each in reports
    )


def _work_of_success(attempt: Attempt, contacts: list[LastReport], now: datetime) -> _WorkTime:
    """Return the work of an attempt that has succeeded. If no step was seen, all of its time was work."""
    finished_at = max(_moments(contacts, "finished_at"), default=now)
    until = max(finished_at if now - finished_at > _LATE else now, attempt.started_at)
    if _has_begun(contacts):
        return _divide(attempt, contacts, until)
    return _WorkTime(ActivitySeconds(training=_seconds(attempt.started_at, until)), until)


def _work_of_stopped(attempt: Attempt, contacts: list[LastReport], now: datetime, cause: Cause) -> _WorkTime:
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
    contacts: list[LastReport],
    until: datetime,
    *,
    hung_since: datetime | None = None,
    saving_since: datetime | None = None,
) -> _WorkTime:
    """Divide the time up to `until`.

    Each part is capped, so no report can make the parts exceed the whole.
    """
    until = max(until, attempt.started_at)
    worked_until = min(until, max(hung_since or saving_since or until, attempt.started_at))
    rest = _seconds(worked_until, until)
    seconds = ActivitySeconds(hung=rest) if hung_since else ActivitySeconds()
    if _has_begun(contacts):
        began_at = max(min(_moments(contacts, "began_at"), default=attempt.started_at), attempt.started_at)
        worked = _seconds(began_at, worked_until)
        saving = min(worked, round(max(each.report.progress.saving_seconds for each in contacts), 3))
        redone = min(worked - saving, round(max(each.report.progress.redone_seconds for each in contacts), 3))
        last_save = rest if saving_since else 0
        seconds += ActivitySeconds(
            redone=redone, training=worked - saving - redone, saving=saving + last_save
        )
    return _WorkTime(seconds, until)


def _moments(contacts: list[LastReport], field: str) -> list[datetime]:
    reported = ((each, getattr(each.report.progress, field)) for each in contacts)
    return [contact.moment(seconds) for contact, seconds in reported if seconds is not None]


def _seconds(start: datetime, end: datetime) -> float:
    return max(0.0, (_to_milliseconds(end) - _to_milliseconds(start)).total_seconds())
