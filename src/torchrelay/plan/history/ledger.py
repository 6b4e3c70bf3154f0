"""Keep the job's history, in which every moment since its creation is booked to one activity."""

from datetime import datetime
from typing import Any

from msgspec.structs import replace

from torchrelay.model.history import AttemptRecord, Earlier, History, Times
from torchrelay.model.supervision import SUSPENDED, Attempt, Cause
from torchrelay.plan.builder import pod_key
from torchrelay.plan.history import accounting, compaction, excerpts
from torchrelay.plan.history.accounting import Work, to_milliseconds
from torchrelay.plan.supervised import progress
from torchrelay.plan.supervised.group import Group, Phase
from torchrelay.protocol.messages import Contact


def initialize(group: Group) -> None:
    """Start a new history if the job has none, or one that does not match its attempt.

    If an older operator ran the job, or the history was edited, the time before is booked as unknown.
    """
    if group.state.history and _is_in_step(group, group.state.history):
        return
    created_at = to_milliseconds(group.job.metadata.creation_timestamp or group.now)
    if group.state.attempt is None:
        activity = "starting" if group.builder.config.local else "queued"
        group.update(history=History(booked_until=created_at, activity=activity))
        return
    live = group.live_attempt
    known_from = max(created_at, to_milliseconds(live.started_at if live else group.now))
    earlier = Earlier(
        attempts=group.state.attempt.number - bool(live),
        seconds=Times(unknown=(known_from - created_at).total_seconds()),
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
    history = _book_wait(_history(group), attempt.started_at, _start_up_activity(group))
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
    group.update(history=replace(history, attempts=(*history.attempts, record), wait=Times()))


def close_record(group: Group, cause: Cause | None) -> None:
    """Complete the live attempt's record, before the attempt ends. No cause means that it has succeeded."""
    attempt, contacts = _booked_attempt(group), _last_contacts(group)
    if not contacts:  # What was booked stands. Nobody saw for how long it trained on, as no operator ran.
        history = _history(group)
        history = replace(history, activity="unknown") if history.activity == "training" else history
        group.update(history=_book_wait(history, attempt.stopped_at or group.now, "restarting"))
    elif cause:
        contacts = _output_as_work(group, progress.START_UP_SECONDS)
        _book_work(group, contacts, accounting.of_stopped(attempt, contacts, group.now, cause), "restarting")
    else:
        work = accounting.of_success(attempt, contacts, group.now)
        _book_work(group, contacts, work, "unknown" if work.until < group.now else "training")
    record = replace(_history(group).attempts[-1], ended_at=to_milliseconds(group.now))
    if cause:
        record = replace(record, cause=replace(cause, attempt=attempt.number))
        record = excerpts.with_exits_and_logs(group, _with_stacks(group, record, cause), cause.rank)
    _store(group, _history(group), record)


def amend_record(group: Group, **fields: Any) -> None:
    """Change the record of the live attempt."""
    _store(group, _history(group), replace(_history(group).attempts[-1], **fields))


def update(group: Group) -> None:
    """Book the time since the last plan, and compact the history. Call it after the policies.

    It causes a status write of its own only when the activity changes.
    """
    attempt, status = group.live_attempt, group.builder.status
    if attempt and status.finished:
        close_record(group, attempt.cause)
    elif attempt and group.phase is Phase.STOPPING:
        _store(group, _history(group), _with_stacks(group, _history(group).attempts[-1], attempt.cause))
    elif attempt:
        _follow_attempt(group, attempt)
    elif not status.finished and (activity := _waiting_activity(group)) != _history(group).activity:
        group.update(history=_book_wait(_history(group), group.now, activity))
    group.builder.prune_marked_pods()  # Their list counts towards the size of the status.
    if group.builder.status != group.job.status:
        group.update(history=compaction.fit(_history(group), group.builder.status))


def _is_in_step(group: Group, history: History) -> bool:
    """Return whether the live attempt, and no other, has an open record."""
    live = group.live_attempt
    still_open = [each.number for each in history.attempts[-1:] if each.ended_at is None]
    return still_open == ([live.number] if live else [])


def _follow_attempt(group: Group, attempt: Attempt) -> None:
    if not all(member.report or member.had_succeeded for member in group.members):
        return
    history, contacts = _history(group), _output_as_work(group)
    working = "training" if accounting.has_begun(contacts) else _start_up_activity(group)
    activity = "hung" if attempt.stalled_since else working
    due_at = group.now if activity != history.activity else _next_booking(group, contacts)
    group.builder.requeue_at(due_at)
    if group.builder.has_passed(due_at):
        work = accounting.of_running(_booked_attempt(group), contacts, group.now)
        _book_work(group, contacts, work, activity)


def _next_booking(group: Group, contacts: list[Contact]) -> datetime | None:
    """Return when to book work next: along with a reported step, or as seldom if the script reports none."""
    history, stored = _history(group), group.job.status.supervision
    if stored and stored.step_recorded_at != group.state.step_recorded_at:
        return group.now
    booked = history.attempts[-1].optimizer_steps
    if _unreported_steps(contacts) <= booked:
        return None
    return history.booked_until + progress.RECORD_EVERY if booked else group.now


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
    return "starting" if is_first or (cause and cause.kind == SUSPENDED) else "restarting"


def _book_wait(history: History, until: datetime, next_activity: str) -> History:
    until = max(to_milliseconds(until), history.booked_until)
    waited = Times(**{history.activity: (until - history.booked_until).total_seconds()})
    return replace(
        history, booked_until=until, wait=(history.wait + waited).rounded(), activity=next_activity
    )


def _book_work(group: Group, contacts: list[Contact], work: Work, next_activity: str) -> None:
    """Book the live attempt's time afresh, since what looked like training may have been a hang."""
    history = _history(group)
    record = history.attempts[-1]
    until = to_milliseconds(work.until)
    total = record.seconds.total + (until - history.booked_until).total_seconds()
    seconds = replace(record.seconds, redone=0, training=0, saving=0, hung=0) + work.seconds
    seconds += Times(**{_start_up_activity(group): total - seconds.total})
    reports = [each.report.progress for each in contacts]
    record = replace(
        record,
        seconds=seconds.rounded(),
        first_step=min((each.first_step for each in reports if each.first_step is not None), default=None),
        last_step=max((each.step for each in reports if each.step is not None), default=record.last_step),
        saved_step=max((each.saved_step for each in reports if each.saved_step is not None), default=None),
        optimizer_steps=_unreported_steps(contacts),
    )
    _store(group, replace(history, booked_until=until, activity=next_activity), record)


def _with_stacks(group: Group, record: AttemptRecord, cause: Cause | None) -> AttemptRecord:
    was_stopped = (stored := group.job.status.supervision) and stored.attempt and stored.attempt.stopped_at
    return record if was_stopped else excerpts.with_stacks(group, record, cause.rank if cause else None)


def _unreported_steps(contacts: list[Contact]) -> int:
    """Return the count of optimizer steps if the script reports no steps itself, and otherwise 0."""
    reports = [each.report.progress for each in contacts]
    return max((each.optimizer_steps for each in reports), default=0) * all(
        each.step is None for each in reports
    )


def _booked_attempt(group: Group) -> Attempt:
    assert group.live_attempt
    return replace(group.live_attempt, started_at=_history(group).attempts[-1].started_at)


def _last_contacts(group: Group) -> list[Contact]:
    return [member.last_contact for member in group.members if member.last_contact]


def _output_as_work(group: Group, start_up_seconds: float = 0) -> list[Contact]:
    """Return the last contacts, with output counted as work until any attempt takes a step."""
    if group.state.step is not None or any(each.optimizer_steps for each in _history(group).attempts):
        return _last_contacts(group)
    return accounting.with_output_as_work(_last_contacts(group), start_up_seconds)


def _history(group: Group) -> History:
    assert group.state.history
    return group.state.history


def _store(group: Group, history: History, newest: AttemptRecord) -> None:
    group.update(history=replace(history, attempts=(*history.attempts[:-1], newest)))
