"""What counts as progress, and how often the status records it."""

from datetime import timedelta

from torchrelay.plan.supervised.group import Group
from torchrelay.protocol.messages import Progress

RECORD_EVERY = timedelta(seconds=30)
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


def record(group: Group, *, final: bool = False) -> None:
    """Store the latest step and checkpoint in the status: at most every RECORD_EVERY, unless `final`."""
    state, step = group.state, _highest_step(group)
    saved = [each.saved_step for each in of_members(group) if each.saved_step is not None]
    latest = (None if step is None else max(step, state.step or 0), max(saved, default=state.saved_step))
    if step is None or latest == (state.step, state.saved_step):
        return
    if not final and state.step_recorded_at and group.now < state.step_recorded_at + RECORD_EVERY:
        group.builder.requeue_at(state.step_recorded_at + RECORD_EVERY)
        return
    group.update(step=latest[0], saved_step=latest[1], step_recorded_at=group.now)
    if latest[1] != state.saved_step:
        _record_save(group, latest[1])


def _record_save(group: Group, step: int | None) -> None:
    for member in group.members:
        if member.report and member.contact and (reported := member.report.progress).saved_step == step:
            saved_at = member.contact.moment(reported.saved_at or reported.elapsed)
            group.update(saved_place=reported.saved_place[:_MAX_PATH_LENGTH], saved_at=saved_at)
            if reported.saved_place:
                return


def _highest_step(group: Group) -> int | None:
    return max((each.step for each in of_members(group) if each.step is not None), default=None)
