"""Say that an attempt has been without progress for unusually long. Only `--hang-after` ends it for that."""

from datetime import timedelta

from torchrelay.model.indexes import format_indexes
from torchrelay.model.status import WARNING
from torchrelay.plan.supervised import hangs, stragglers
from torchrelay.plan.supervised.group import Group
from torchrelay.protocol.contact import last_advance

_LEAST_SECONDS = 30
_TIMES_LONGEST_PAUSE = 5
"""So a script whose evaluation is slow is suspected once, and not at each epoch."""
_LOOK_AGAIN = timedelta(seconds=5)


def notice(group: Group) -> None:
    attempt = group.live_attempt
    running = [member for member in group.members if not member.is_idle]
    if not (attempt and running) or attempt.stopped_at or not all(member.report for member in running):
        return
    heard = [member.contact for member in group.members if member.contact and member.report]
    reports = [each.report.progress for each in heard]
    patience = max(_LEAST_SECONDS, _TIMES_LONGEST_PAUSE * max(each.longest_pause for each in reports))
    last, limit = last_advance(heard), hangs.limit(reports, patience, group.job.save_grace)
    deadline = last + timedelta(seconds=limit)
    if not attempt.stalled_since and hangs.have_all_outlasted(group, running, deadline):
        group.update_attempt(stalled_since=last)
        message = f"Attempt {attempt.number} has made no progress for {limit:.0f} s."
        ranks = [rank for each in reports for rank in each.ranks]
        if slowest := stragglers.with_fewest_steps(ranks, attempt.world_size):
            message += f" Ranks with the fewest steps: {format_indexes(slowest)}."
        group.draft.tell(WARNING, "Stalled", message)
    elif attempt.stalled_since and last > attempt.stalled_since + _LOOK_AGAIN:
        group.update_attempt(stalled_since=None)
        notice(group)
    if group.state.attempt and group.state.attempt.stalled_since:
        group.draft.due(group.now + _LOOK_AGAIN)  # A step wakes no one.
