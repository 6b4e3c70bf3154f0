"""Detect that an attempt has stalled or hangs, and find the rank that the others are waiting for.

Where a rank waits says little: under NCCL a collective returns at once, and the rank blocks at its next read
from the GPU. So the counts of collectives decide. Among the ranks that they leave, and that do not appear to
wait, the counts of steps do.
"""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta

from torchrelay.model import supervision as kinds
from torchrelay.model.status import WARNING
from torchrelay.model.supervision import Cause
from torchrelay.model.units import format_indexes
from torchrelay.plan.supervised import causes, progress
from torchrelay.plan.supervised.causes import of_rank, one_line
from torchrelay.plan.supervised.group import Group, Member
from torchrelay.protocol import failures
from torchrelay.protocol.messages import STOPPED, UNANSWERED, Progress, RankProgress, Stack, last_advance

_SLOW_FACTOR = 5
"""Start-up, and a phase that declares no limit, get this many times `--hang-after`."""

_CULPRIT_REPORT_SECONDS = 5
"""How long after its peers' errors a culprit may take to report its own, or to exit."""
_IN_TORCH_DISTRIBUTED = re.compile(r"torch/(distributed|autograd|nn/parallel)/")


def check(group: Group) -> str | None:
    """Return the symptom if the attempt hangs, and otherwise set a timer for the next check."""
    running = [member for member in group.members if member.has_ranks]
    contacts = [member.contact for member in group.members if member.contact and member.report]
    if not running or not all(member.report for member in running):
        return None
    secondary = [each.moment(at) for each in contacts if (at := each.report.progress.ended_at) is not None]
    if secondary and _check_deadline(
        group, running, min(secondary) + timedelta(seconds=_CULPRIT_REPORT_SECONDS)
    ):
        timeout = _collective_timeout(group)
        if timeout and any(ending.reason == failures.COLLECTIVE_TIMEOUT for ending in group.exits):
            return f"its peers gave up waiting, as the process group's timeout is {timeout:g} s"
        return "its peers gave up waiting"
    if hang_after := group.options.hang_after:
        last = last_advance(contacts)
        seconds = progress_timeout(progress.of_members(group), hang_after, group.job.save_grace)
        if _check_deadline(group, running, last + timedelta(seconds=seconds)):
            return f"there was no progress for {seconds:g} s"
        # A phase with a longer limit may end.
        group.builder.requeue_at(group.now + timedelta(seconds=hang_after))
    return None


def explain(group: Group, symptom: str) -> Cause | None:
    """Return the cause of a hang, or None until every pod has sent its stacks.

    Stopping one pod's ranks any sooner would change the stacks of the others.
    """
    running = [member for member in group.members if member.has_ranks]
    if any(member.report is None or member.report.stacks is None for member in running):
        return None
    found = {
        stack.rank: (stack, member.pod)
        for member in running
        for stack in (member.report and member.report.stacks) or ()
        if stack.rank in member.ranks
    }
    stacks = [stack for stack, _ in found.values()]
    if culprit := find_culprit(stacks):
        where = one_line(culprit.problem or f"is at {culprit.frames[0]}")
        traceback = "\n".join(reversed(culprit.frames))
        return of_rank(kinds.HANG, culprit.rank, found[culprit.rank][1], f"{where}, and {symptom}", traceback)
    if stacks and all(map(is_waiting, stacks)):
        for member in group.members:
            for ending in member.endings:
                if not failures.has_failed(ending):
                    return causes.explain_early_exit(ending, member.pod)
    if any(map(failures.is_secondary_failure, group.exits)):
        return Cause(kind=kinds.CONNECTION_LOST, message="the ranks lost each other")
    frames = next((stack.frames for stack in stacks if stack.frames), [])
    example = f"; one is at {one_line(frames[0])}" if frames else ""
    message = f"{symptom}, and {describe_tie(stacks)}{example}"
    return Cause(kind=kinds.HANG, message=message, traceback="\n".join(map(one_line, frames[11::-1])))


def describe_tie(stacks: list[Stack]) -> str:
    """Return the description of a hang in which no single rank is at fault."""
    if len(late := late_ranks(stacks)) > 1:
        ranks = one_line(f"ranks {format_indexes(late)}")
        return f"no rank stands out: {ranks} are missing from a collective"
    if are_all_in_one_collective(stacks):
        return "no rank stands out: all have started the same number of collectives"
    return "no rank stands out"


def timeout_warning(group: Group) -> str:
    """Return a warning if the process group would time out before a limit that the user has set."""
    timeout, attempt = _collective_timeout(group), group.live_attempt
    if not (timeout and attempt and attempt.world_size > 1):
        return ""
    limits = {
        "a phase's hang_after": max(each.phase_limit for each in progress.of_members(group)),
        "--hang-after": group.options.hang_after or 0,
    }
    name = max(limits, key=lambda each: limits[each])
    if limits[name] <= timeout:
        return ""
    return (
        f"{name} of {limits[name]:g} s exceeds the process group's timeout of {timeout:g} s, so a rank that "
        "waits in a collective fails first; pass a longer timeout to init_process_group"
    )


def progress_timeout(reports: list[Progress], hang_after: float, save_grace: float) -> float:
    """Return how many seconds the ranks may go without progress in their current phase."""
    slow = hang_after * _SLOW_FACTOR
    if phases := [each.phase_limit or max(slow, save_grace) for each in reports if each.phase]:
        return max(phases)
    has_started = any(
        each.has_stepped or (each.step is None and (each.output_at or 0) > hang_after) for each in reports
    )
    return hang_after if has_started else slow


def _check_deadline(group: Group, members: list[Member], deadline: datetime) -> bool:
    """Return whether every member has reported since the deadline, and otherwise set a timer to check again.

    Only such a report shows that nothing happened until then.
    """
    if all(member.contact and member.contact.heard_at >= deadline for member in members):
        return True
    group.builder.requeue_at(max(deadline, group.now) + timedelta(seconds=group.heartbeat_seconds))
    return False


def _collective_timeout(group: Group) -> float:
    return min(filter(None, (each.collective_timeout for each in progress.of_members(group))), default=0)


_MIN_STALL_SECONDS = 30
_TIMES_LONGEST_PAUSE = 5
"""A stall is this many times the longest pause so far, so a slow evaluation is reported only once."""
_STALL_POLL_INTERVAL = timedelta(seconds=5)


def report_stall(group: Group) -> None:
    """Warn if the attempt has made no progress for unusually long. Only `--hang-after` stops it for that."""
    attempt = group.live_attempt
    running = [member for member in group.members if member.has_ranks]
    if not (attempt and running and group.is_training) or not all(member.report for member in running):
        return
    if attempt.paused_ranks:
        group.update_attempt(stalled_since=None)
        return
    contacts = [member.contact for member in group.members if member.contact and member.report]
    reports = [each.report.progress for each in contacts]
    timeout = max(_MIN_STALL_SECONDS, _TIMES_LONGEST_PAUSE * max(each.longest_pause for each in reports))
    last, seconds = last_advance(contacts), progress_timeout(reports, timeout, group.job.save_grace)
    deadline = last + timedelta(seconds=seconds)
    if not attempt.stalled_since and _check_deadline(group, running, deadline):
        group.update_attempt(stalled_since=last)
        message = f"Attempt {attempt.number} has made no progress for {seconds:.0f} s."
        ranks = [rank for each in reports for rank in each.ranks]
        if slowest := with_fewest_steps(ranks, attempt.world_size):
            message += f" Ranks with the fewest steps: {format_indexes(slowest)}."
        group.builder.record_event(WARNING, "Stalled", message)
    elif attempt.stalled_since and last > attempt.stalled_since + _STALL_POLL_INTERVAL:
        group.update_attempt(stalled_since=None)
        report_stall(group)
    if group.state.attempt and group.state.attempt.stalled_since:
        group.builder.requeue_at(group.now + _STALL_POLL_INTERVAL)  # A step does not trigger a plan.


def find_culprit(stacks: Sequence[Stack]) -> Stack | None:
    """Return the one rank that holds up the others, or None on a tie."""
    for problem in (STOPPED, UNANSWERED):
        if stuck := next((stack for stack in stacks if stack.problem == problem), None):
            return stuck
    ahead, behind = _compare_collectives(stacks)
    if behind:
        # A rank that is behind in one group may itself be waiting in another.
        suspects = [stack for stack in stacks if stack.rank not in ahead and stack.rank in behind]
        suspects = [stack for stack in suspects if not is_waiting(stack)] or suspects
    elif are_all_in_one_collective(stacks):
        return None
    else:
        suspects = [stack for stack in stacks if not is_waiting(stack)]
    if slowest := with_fewest_steps([stack.progress for stack in suspects if stack.progress], len(suspects)):
        suspects = [stack for stack in suspects if stack.rank in slowest]
    return suspects[0] if len(suspects) == 1 and suspects[0].frames else None


def late_ranks(stacks: Sequence[Stack]) -> set[int]:
    """Return the ranks that have not joined a collective which another has started."""
    return _compare_collectives(stacks)[1]


def are_all_in_one_collective(stacks: Sequence[Stack]) -> bool:
    """Return whether a collective does not finish, though no rank is missing from it."""
    is_known = len(stacks) > 1 and all(stack.collectives for stack in stacks)
    return is_known and any(stack.in_flight is not False for stack in stacks) and not late_ranks(stacks)


def is_waiting(stack: Stack) -> bool:
    """Return whether the rank appears to wait for its peers."""
    return stack.in_flight or bool(stack.frames and _IN_TORCH_DISTRIBUTED.search(stack.frames[0]))


def with_fewest_steps(ranks: Sequence[RankProgress], expected: int) -> set[int]:
    """Return the ranks with the fewest steps, if all `expected` ones take steps and some differ."""
    reported = {each.rank: each.step for each in ranks if each.step is not None}
    counted = {each.rank: each.optimizer_steps for each in ranks if each.optimizer_steps}
    for steps in (reported, counted):
        if len(steps) == expected and len(set(steps.values())) > 1:
            fewest = min(steps.values())
            return {rank for rank, step in steps.items() if step == fewest}
    return set()


def _compare_collectives(stacks: Sequence[Stack]) -> tuple[set[int], set[int]]:
    """Return the ranks that are ahead of a peer in some process group, and those that are behind one."""
    groups: dict[str, dict[int, int]] = {}
    for stack in stacks:
        for name, count in stack.collectives.items():
            groups.setdefault(name, {})[stack.rank] = count
    ahead: set[int] = set()
    behind: set[int] = set()
    for counts in groups.values():
        fewest, most = min(counts.values()), max(counts.values())
        ahead.update(rank for rank, count in counts.items() if count > fewest)
        behind.update(rank for rank, count in counts.items() if count < most)
    return ahead, behind
