"""What counts as progress, and how often the status records it."""

from datetime import timedelta

from torchrelay.model.status import WARNING
from torchrelay.plan.supervised import metrics, slow_ranks
from torchrelay.plan.supervised.group import Group
from torchrelay.protocol.messages import Progress

_SHORTEST_INTERVAL_SECONDS, _LONGEST_INTERVAL_SECONDS = 2, 30
_WRITES_PER_SECOND, _AGENTS_PER_SECOND = 10, 250
_HEARTBEAT_JITTER = timedelta(seconds=0.05)
_MAX_PATH_LENGTH = 1000
START_UP_SECONDS = 60
"""A script that takes no steps and prints for longer than this may be doing work of another kind."""


def of_members(group: Group) -> list[Progress]:
    return [member.report.progress for member in group.members if member.report]


def seconds_of_progress(group: Group) -> float:
    """Return how long into the attempt its last step came, or its last output if it takes no steps."""
    reports = of_members(group)
    steps = [each.stepped_at for each in reports if each.has_stepped]
    output = [each.printed_at for each in reports if each.has_printed]
    return max(filter(None, steps or output), default=0)


def has_advanced(group: Group) -> bool:
    """Return whether the attempt has made progress.

    Reported steps count only beyond every earlier attempt's.
    """
    step, attempt = _highest_step(group), group.state.attempt
    to_beat = attempt.step_to_beat if attempt else None
    if step is None:
        return to_beat is None and seconds_of_progress(group) > 0
    return step > (to_beat or 0)


def has_saved(group: Group) -> bool:
    """Return whether the attempt has reported a checkpoint beyond the one that it started from."""
    attempt = group.state.attempt
    return bool(attempt and (group.state.saved_step or 0) > (attempt.saved_before or 0))


def ended_as_before(group: Group) -> bool:
    """Return whether the attempt that has just ended did so in its start-up, or at the last one's step."""
    reports, step = of_members(group), _highest_step(group)
    if not any(each.has_stepped for each in reports):
        return step is not None or not has_advanced(group) or seconds_of_progress(group) < START_UP_SECONDS
    records = group.state.history.attempts if group.state.history else ()
    return step is not None and len(records) > 1 and records[-2].last_step == step


def record_interval(jobs: int, agents: int) -> timedelta:
    """Return how often a job's progress is written, so that an operator's work on it stays bounded."""
    seconds = max(_SHORTEST_INTERVAL_SECONDS, jobs / _WRITES_PER_SECOND, agents / _AGENTS_PER_SECOND)
    return timedelta(seconds=min(seconds, _LONGEST_INTERVAL_SECONDS))


def record(group: Group, *, final: bool = False) -> None:
    """Store the latest step, checkpoint and figures in the status.

    That happens once in each interval, and at once if `final` or if a rank has become slow or recovered.
    """
    state, interval = group.state, record_interval(*group.builder.observed.load)
    if not metrics.has_figures([each.report.progress for each in group.last_contacts]):
        return
    # A heartbeat triggers no plan, so look again just after one is due.
    look_at = max(each.heard_at for each in group.last_contacts) + interval / 2 + _HEARTBEAT_JITTER
    group.builder.requeue_at(look_at if look_at > group.now else group.now + interval / 2)
    known = state.slowness
    slowness = slow_ranks.find(group, known) if group.is_training else None
    is_news = slow_ranks.is_news(slowness, known)
    if slowness and is_news:
        message = f"{slowness.message[0].upper()}{slowness.message[1:]}."
        group.builder.record_event(WARNING, slowness.kind, message)
    if state.step_recorded_at and not (final or is_news or group.now >= state.step_recorded_at + interval):
        group.builder.requeue_at(state.step_recorded_at + interval)
        return
    step, saved_step, figures = state.step, state.saved_step, metrics.combine(group, slowness)
    if (reported := _highest_step(group)) is not None:
        saved = [each.saved_step for each in of_members(group) if each.saved_step is not None]
        step, saved_step = max(reported, step or 0), max(saved, default=saved_step)
    if (step, saved_step, figures) != (state.step, state.saved_step, state.progress):
        group.update(step=step, saved_step=saved_step, progress=figures, step_recorded_at=group.now)
    if saved_step != state.saved_step:
        _record_save(group, saved_step)


def _record_save(group: Group, step: int | None) -> None:
    for member in group.members:
        if member.report and member.contact and (reported := member.report.progress).saved_step == step:
            saved_at = member.contact.moment(reported.saved_at or reported.elapsed)
            group.update(saved_place=reported.saved_place[:_MAX_PATH_LENGTH], saved_at=saved_at)
            if reported.saved_place:
                return


def _highest_step(group: Group) -> int | None:
    return max((each.step for each in of_members(group) if each.step is not None), default=None)
