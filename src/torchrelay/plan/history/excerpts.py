"""Add to an attempt's record how its ranks exited, their stacks and their last output."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from torchrelay.model import supervision as kinds
from torchrelay.model.history import AttemptRecord, Excerpt
from torchrelay.model.supervision import Cause
from torchrelay.model.units import format_indexes
from torchrelay.plan.history.compaction import truncated
from torchrelay.plan.supervised import causes
from torchrelay.plan.supervised.group import Group, Member
from torchrelay.protocol import failures
from torchrelay.protocol.messages import Report

_MAX_RANKS_TEXT = 200


def with_rank(cause: Cause, member: Member) -> Cause:
    """Return a pod's disruption with a rank: the largest after an OOM kill, and otherwise the first.

    On cgroup v2 the kill takes the agent too, so the sizes are those of its last report.
    """
    main = member.pod.container(member.pod.main_name) if member.pod else None
    ending = main and main.state.terminated
    if cause.kind == kinds.OUT_OF_MEMORY and ending and ending.reason == "OOMKilled" and member.last_contact:
        last = member.last_contact.report.progress
        if last.largest_rank in member.ranks:
            size = f"{last.largest_bytes >> 20:,} MiB"
            message = (
                f"{cause.message}; its largest process was rank {last.largest_rank}'s, last seen at {size}"
            )
            return replace(cause, rank=last.largest_rank, message=message)
    return replace(cause, rank=member.ranks[0])


def with_stacks(group: Group, record: AttemptRecord, culprit: int | None) -> AttemptRecord:
    """Return the record with the ranks' stacks. Agents report those only until the attempt is stopped."""
    stacks = [
        (stack.rank, "\n".join(reversed(stack.frames)) or stack.problem)
        for ranks, report in _reports(group)
        for stack in report.stacks or ()
        if stack.rank in ranks
    ]
    return truncated(replace(record, stacks=_excerpts(stacks, culprit))) if stacks else record


def with_exits_and_logs(group: Group, record: AttemptRecord, culprit: int | None) -> AttemptRecord:
    reports = list(_reports(group))
    endings = (
        (
            ending.rank,
            "lost its peers" if failures.is_secondary_failure(ending) else causes.describe(ending)[1],
        )
        for ranks, report in reports
        for ending in report.endings
        if ending.rank in ranks
    )
    tails = (
        (tail.rank, tail.text)
        for ranks, report in reports
        for tail in report.progress.tails
        if tail.rank in ranks and tail.text
    )
    return truncated(replace(record, endings=_excerpts(endings, culprit), tails=_excerpts(tails, culprit)))


def _reports(group: Group) -> Iterator[tuple[range, Report]]:
    return ((member.ranks, member.last_contact.report) for member in group.members if member.last_contact)


def _excerpts(texts: Iterable[tuple[int, str]], culprit: int | None) -> tuple[Excerpt, ...]:
    """Group the ranks by their text, most important first, as compaction drops the last.

    The culprit's comes first, then rank 0's, then those that most ranks share.
    """
    groups: dict[str, set[int]] = {}
    for rank, text in texts:
        groups.setdefault(text, set()).add(rank)
    ranked = sorted(
        groups.items(), key=lambda each: (culprit not in each[1], 0 not in each[1], -len(each[1]))
    )
    return tuple(Excerpt(ranks=_name(ranks), text=text) for text, ranks in ranked)


def _name(ranks: set[int]) -> str:
    text = format_indexes(ranks)
    return text if len(text) <= _MAX_RANKS_TEXT else text[:_MAX_RANKS_TEXT].rpartition(",")[0] + ",..."
